"""The changes that `install()` does not make, because they must wait for another moment."""

from lazyxla._install.change import Change, MadeBy

CHANGES = (
    Change(
        what="The garbage collector is paused.",
        why="It would walk all of torch several times, which slows the import.",
        test="test_the_import_leaves_the_collector_as_it_was",
        how=MadeBy("lazyxla._requirements.import_libraries", when="while lazyxla imports torch and JAX"),
    ),
    Change(
        what="`sys.meta_path` ends with a finder for the names below `torch_xla` that have no file.",
        why="A module that lazyxla leaves out then says what to use instead.",
        test="test_every_module_is_listed_as_it_is",
        how=MadeBy("torch_xla._left_out", when="at the import of `torch_xla`"),
    ),
    Change(
        what="On the CPU platform, glibc keeps freed memory, and is trimmed when the heap grows.",
        why="Every step would otherwise fault its buffers in again.",
        test="test_glibc_keeps_freed_memory",
        how=MadeBy("lazyxla._backend.allocator.keep_freed_memory", when="at the platform's start"),
    ),
    Change(
        what="On the CPU platform, JAX's `jax_platforms` is set to the CPU alone.",
        why="Another plugin would take a TPU or most of a GPU, and can crash where there is no driver.",
        test="test_the_choice_is_told_once_and_the_cpu_starts_no_other_plugin",
        how=MadeBy("lazyxla._backend.plugins.prepare", "with the first device tensor"),
    ),
    Change(
        what="On the CUDA platform, JAX's variables for preallocation and its share of memory get defaults.",
        why="JAX would take most of the GPU's memory at once, and leave too little for `torch.cuda`.",
        test="test_a_gpus_memory_is_taken_as_it_is_needed_unless_the_user_says_otherwise",
        how=MadeBy("lazyxla._backend.plugins.prepare", "with the first device tensor"),
    ),
    Change(
        what='On the CUDA platform, `torch.autocast("cuda")` also enters a region for the xla device.',
        why="Accelerate asks for mixed precision in that way, and would get float32.",
        test="test_autocast_for_cuda_covers_the_device_on_a_gpu",
        how=MadeBy("lazyxla._install.autocast_regions.enter_both_regions", "at the first such region"),
    ),
    Change(
        what="On a TPU, each rank sets libtpu's variables, `LIBTPU_INIT_ARGS` among them.",
        why="They give the rank its chip, and let it launch other programs than its peers do.",
        test="test_each_rank_gets_a_chip_and_knows_the_others",
        how=MadeBy("lazyxla._backend.tpu.take_own_chip", "when a rank's runtime starts"),
    ),
    Change(
        what="On the CUDA platform, a thread ends the process if the ranks are stuck in different collectives.",
        why="Nothing can take a GPU out of a collective.",
        test="test_ranks_that_are_stuck_find_their_disagreement",
        how=MadeBy("lazyxla._engine.ranks.Ranks.watch_for_deadlocks", "when a rank's runtime starts"),
    ),
    Change(
        what="A filter hides JAX's warning about `os.fork()`.",
        why="A `DataLoader`'s workers never use JAX, and a child that tries is refused.",
        test="test_a_fork_gives_no_warning",
        how=MadeBy("lazyxla._backend.platform.of_this_rank", when="at the platform's start"),
    ),
    Change(
        what="On the CPU platform, JAX's `jax_num_cpu_devices` is set to `CPU_NUM_DEVICES`.",
        why="A mesh needs several devices, and JAX makes them only when it starts.",
        test="specs",
        how=MadeBy("lazyxla._backend.platform.of_this_rank", when="at the platform's start, under SPMD"),
    ),
    Change(
        what="`jax.distributed` is initialized, with `jax_enable_preemption_service` off.",
        why="The ranks' devices must know of one another. That service would swallow SIGTERM.",
        test="test_every_rank_finishes_the_save_that_a_signal_asks_for",
        how=MadeBy("lazyxla._backend.platform.of_this_rank", when="at a rank's start"),
    ),
    Change(
        what="On the CPU platform, the variable `PJRT_NPROC` gets the rank's share of the cores as its default.",
        why="XLA would give each rank a thread for every core, and the threads spin while they wait.",
        test="test_ranks_share_the_cores_and_connect_in_silence",
        how=MadeBy("lazyxla._backend.platform.of_this_rank", when="at a rank's start"),
    ),
    Change(
        what="JAX's CPU backend gets a factory that gives gloo the rank's own address.",
        why="gloo would listen on the address of the host's name, even in a job on one machine.",
        test="test_ranks_listen_on_loopback_alone_and_end_with_their_parent",
        how=MadeBy("lazyxla._jax_private.listen_for_cpu_collectives_on", when="at a rank's start"),
    ),
    Change(
        what="From jaxlib 0.12.1, JAX lowers CPU collectives over the ranks' axis to lazyxla's own transport.",
        why="XLA's own would wait for ever between ranks whose programs differ.",
        test="uneven_graphs",
        how=MadeBy("lazyxla._backend.cpu_transport.start", when="at a rank's start"),
    ),
    Change(
        what="An exit handler lets a rank meet the others, or ends it at once if it has raised.",
        why="Under `torchrun`, JAX's own ending would wait for ranks that are waiting for this one.",
        test="test_a_rank_that_raises_under_torchrun_ends_both_nodes",
        how=MadeBy("lazyxla._engine.engine.Engine.start", when="at a rank's start"),
    ),
    Change(
        what="Standard output is silenced for the length of one collective.",
        why="gloo announces its connections there, in the middle of the program's own output.",
        test="test_ranks_share_the_cores_and_connect_in_silence",
        how=MadeBy("lazyxla._backend.peers.connect", when="when a group of ranks first meets"),
    ),
    Change(
        what="The young generation's threshold follows the graph's size, and a collection runs if objects are piling "
        "up. A threshold of your own turns this off.",
        why="A step's objects die by reference count, and collecting them costs up to half the host's time.",
        test="test_cycles_that_hold_tensors_are_collected_between_steps",
        how=MadeBy("lazyxla._engine.collector.Collector.after_launch", when="after each launch"),
    ),
    Change(
        what="Kernels are put in front of thousands of PyTorch's ops on the device.",
        why="The C++ of those ops cannot take a dynamic size. The kernels slow every call, so they wait until needed.",
        test="test_an_op_without_a_rule_runs_on_the_exact_shape_with_its_gradient",
        how=MadeBy("lazyxla._frontend.sizes.interception.Interception.start", when="at the first dynamic size"),
    ),
    Change(
        what="An op on a CPU tensor reads a dynamic size that is its operand, through a spare dispatch key.",
        why="The CPU's kernels would compute with the placeholder that PyTorch passes for the size.",
        test="test_a_size_as_an_operand_of_a_cpu_tensor",
        how=MadeBy("lazyxla._frontend.sizes.cpu_operands.start", when="at the first dynamic size"),
    ),
    Change(
        what="Autograd replays views instead of using `as_strided`.",
        why="After a write to a view's base, the gradient through `as_strided` would read the sizes.",
        test="test_the_gradient_of_a_view_whose_base_was_written_reads_no_size",
        how=MadeBy("lazyxla._frontend.sizes.interception.Interception.start", when="at a thread's first dynamic size"),
    ),
    Change(
        what="The variable `XLA_USE_SPMD` is set.",
        why="The processes that `spawn` starts must use SPMD too.",
        test="test_child_processes_inherit_spmd",
        how=MadeBy("lazyxla.spmd.enable", when="at `spmd.enable()`"),
    ),
    Change(
        what="`Tensor` gets `local_shards` and its kin, which only sharded tensors show.",
        why="A subclass could not share a leaf's gradient, or pass through Dynamo.",
        test="dtensor",
        how=MadeBy("lazyxla.spmd.mark_sharding", when="at the first `mark_sharding`"),
    ),
    Change(
        what="A handler holds SIGTERM back until a save has been made, or the time for a save has passed.",
        why="A job that is preempted gets a last checkpoint.",
        test="test_a_killed_save_leaves_the_last_good_one_and_sigterm_gets_a_last_one",
        how=MadeBy("lazyxla._spmd.manager.CheckpointManager", when="when a `CheckpointManager` watches for preemption"),
    ),
)

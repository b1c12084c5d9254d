"""The rows for PyTorch's own ways to train on several processes."""

from lazyxla import _torch_private
from lazyxla._install import data_parallel, device_meshes, nn_modules, sharded_memory, storage_methods
from lazyxla._install.change import Change, MadeBy, Wrap
from lazyxla._install.import_hooks import AfterImport
from lazyxla._torch_private import distributed as private

CHANGES = (
    Change(
        what="On the device, `nn.SyncBatchNorm` runs lazyxla's own function.",
        why="PyTorch's function calls ops that only CUDA has, and reads sizes back.",
        test="sync_batch_norm",
        how=[Wrap(nn_modules.sync_batch_norm, _torch_private.SYNC_BATCH_NORM)],
    ),
    Change(
        what="`init_process_group` takes the local rank as its `device_id`, and `cpu:gloo,xla:xla` as `xla`.",
        why="PyTorch would compare the index with the number of devices, which is 1, and drop a gloo group half made.",
        test="ways_to_start",
        how=[
            Wrap(
                device_meshes.init_process_group,
                "torch.distributed.init_process_group",
                "torch.distributed.distributed_c10d.init_process_group",
            )
        ],
    ),
    Change(
        what="DDP and FSDP use `xla:0` when they are given `xla:<local rank>`.",
        why="They would look for that index among the process's devices, of which there is one.",
        test="ddp_with_device_ids",
        how=[
            Wrap(data_parallel.move_inputs, private.MOVE_INPUTS),
            AfterImport(data_parallel.name_own_device_to_fsdp, private.FSDP_SETUP),
        ],
    ),
    Change(
        what="`is_pinned` is true of what `pin_memory()` gave, and of a row of int32 in a distributed backward pass.",
        why="FSDP's offloading would train a stale copy, and DDP's C++ asserts it of its map of used parameters.",
        test="ddp_with_unused_parameters",
        how=MadeBy("lazyxla._frontend.kernels.pinning.is_pinned", when="along with the device's kernels"),
    ),
    Change(
        what="On the device, PyTorch's FSDP gathers a module's parameters only once the module's input is computed.",
        why="XLA would gather those of all modules at the start of the step, and so hold the whole model.",
        test="fsdp_holds_few_layers",
        how=[
            AfterImport(sharded_memory.pace_fsdp1, private.FSDP1),
            AfterImport(sharded_memory.pace_fsdp2, private.FSDP2),
        ],
    ),
    Change(
        what="In torch 2.11, a storage on the device that has been emptied reports no bytes.",
        why="FSDP would take it to be allocated still.",
        test="fsdp2",
        how=[Wrap(storage_methods.nbytes, "torch.UntypedStorage.nbytes")],
        is_needed=not _torch_private.STORAGES_HAVE_ADDRESSES,
    ),
    Change(
        what="In a job that does not use SPMD, a `DeviceMesh` on the device has process groups, and "
        "`distribute_tensor` and `distribute_module` give DTensors, which are pickled as on other devices.",
        why="PyTorch takes any mesh whose device is named `xla` for one of SPMD.",
        test="meshes",
        how=[device_meshes.give_meshes_groups, AfterImport(device_meshes.distribute_among_ranks, private.DTENSOR_API)],
    ),
    Change(
        what="A random op on a DTensor on the device draws from its shard's own part of the random stream.",
        why="DTensor would take the device's random state for CUDA's, with a seed and an offset.",
        test="random_dtensors",
        how=[AfterImport(device_meshes.draw_by_shard, private.DTENSOR_RANDOM)],
    ),
)

"""The rows for the process. Exit handlers run in reverse: a rank leaves, then errors are shown, then feeders stop."""

import atexit
import os
from functools import partial

from lazyxla._backend import allocator
from lazyxla._backend.platform import start_lock
from lazyxla._distributed import loader
from lazyxla._engine import interrupts
from lazyxla._engine.engine import engine
from lazyxla._install import (
    ending,
    signals,
)
from lazyxla._install.change import Change, Wrap

CHANGES = (
    Change(
        what="Every signal handler is wrapped. `signal.getsignal` still gives your own.",
        why="An exception inside the device's guard aborts the process, and one inside a launch loses data.",
        test="test_handlers_that_arrive_during_a_launch_all_run_after_it",
        # `signal` looks these two up on each call, so a name that was imported from it earlier is covered too.
        how=[
            Wrap(signals.set_handler, "_signal.signal"),
            Wrap(signals.get_handler, "_signal.getsignal"),
            signals.wrap_present_handlers,
        ],
    ),
    Change(
        what="An exit handler stops the threads of each `DeviceLoader`.",
        why="A daemon thread that is inside PyTorch when the interpreter ends aborts the process.",
        test="test_a_loaders_thread_has_ended_before_the_interpreter_does",
        how=[partial(atexit.register, loader.cancel_feeders)],
    ),
    Change(
        what="An exit handler waits for the device, and may set the exit status to 1.",
        why="The last steps' errors would vanish.",
        test="test_an_error_that_nothing_raised_is_shown_at_exit",
        how=[partial(atexit.register, ending.at_exit)],
    ),
    Change(
        what="A child of `multiprocessing` waits for the device when it ends its threads.",
        why="A forked child calls no exit handlers.",
        test="test_a_forked_process_shows_its_last_error_too",
        how=[ending.watch_children],
        touches=["threading._threading_atexits"],
    ),
    Change(
        what="A fork waits while the platform starts. The child drops the parent's lock and pending work.",
        why="The child lacks the parent's threads, so it must know to refuse the device, and must not wait for them.",
        test="test_a_fork_while_another_thread_compiles_refuses_the_device_and_trains_on_the_cpu",
        how=[
            partial(
                os.register_at_fork,
                before=start_lock.acquire,
                after_in_parent=start_lock.release,
                after_in_child=start_lock.release,
            ),
            partial(os.register_at_fork, after_in_child=interrupts.release_after_fork),
            partial(os.register_at_fork, after_in_child=engine.forget_the_parent),
        ],
    ),
    Change(
        what="The debugging modes that the environment asks for are turned on.",
        why="They then see the program's first op.",
        test="test_the_environment_turns_on_explanations_and_dumps",
        how=[engine.follow_debug_settings],
    ),
    Change(
        what="If `PJRT_DEVICE` names the CPU platform, new threads share glibc's main arena.",
        why="XLA's threads would inherit other arenas, in which every large buffer is mapped and faulted in anew.",
        test="test_glibc_keeps_freed_memory",
        how=[allocator.share_one_arena],
    ),
)

"""The hooks around every optimizer's `step`."""

import threading
from collections.abc import Mapping, Sequence

import torch

from lazyxla._backend import platform
from lazyxla._engine import transfer
from lazyxla._engine.engine import engine
from lazyxla._engine.scope import scope
from lazyxla._frontend import backward, callers, steps
from lazyxla._frontend.optimizers import history, reads
from lazyxla._spmd import marks
from lazyxla._staging.capture import watching


class _ThreadState(threading.local):
    #: The length of the tape when an optimizer with no state yet began its step.
    first_step_from: int | None = None


_thread = _ThreadState()


def after_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    if torch.compiler.is_compiling():
        return
    history.after_step(optimizer)
    _upload_initial_state()
    marks.follow_parameters(optimizer)
    if watcher := watching.current():
        watcher.after_optimizer()
    if scope.region_depth or not (engine.tape or steps.count_closures()):
        return
    if callers.optimizer_depth() == 1:
        steps.end_step()


def before_step(optimizer: torch.optim.Optimizer, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    if torch.compiler.is_compiling():
        return
    if watcher := watching.current():
        watcher.before_optimizer(optimizer, [*args[1:], *kwargs.values()])
    groups = [group["params"] for group in optimizer.param_groups if group["params"]]
    if any(parameters[0].device.type == "xla" for parameters in groups):
        reads.bring_counts_home(optimizer)
        history.before_step(optimizer)
        for parameters in groups if engine.failures.alive else ():
            backward.drop_lost_gradients(parameters)
    _thread.first_step_from = None if optimizer.state else len(engine.tape)


def _upload_initial_state() -> None:
    """Makes inputs of the zeros that an optimizer starts from, so that its first step has the graph of the others."""
    start, _thread.first_step_from = _thread.first_step_from, None
    # Under SPMD they would be whole on every device.
    if start is not None and not platform.is_spmd():
        with engine.lock:
            for node in engine.tape.since(start):
                if node.op.name in ("aten::zeros", "aten::zeros_like") and node.result is None:
                    zeros = transfer.upload(torch.zeros((), device="cpu"), node.op.leaf_op)
                    node.resolve(zeros.op, zeros.buffer)

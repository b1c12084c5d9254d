"""Runs one workload on the CPU or on whichever `torch_xla` is installed: `MODE NAME SIZE [PRECISION]`.

Prints JSON for the warm-up, and then for a timed round at each further line of input. At the size "single" a step is
one inference whose result is read. In the mode "program", a step after the warm-up only launches its program again.
"""

import functools
import itertools
import json
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from benchmarks import resident
from benchmarks.models import ARCHITECTURES, build

WARM_UP, STEPS = 4, 20
#: A step of a real architecture takes long enough for a shorter round.
FEWER_STEPS = 6
#: Untimed steps before a round, since the other contenders' turns have emptied the processor's caches.
LEAD_IN = 1


class ProgramAlone:
    """The program of a step, launched on its own results. That leaves only JAX's and XLA's share of the step."""

    def __init__(self, take_step: Callable[[], object]) -> None:
        from unittest import mock

        import jax

        from lazyxla._backend.program import Program

        def launch(program: Program, arguments: Any) -> Any:
            self._program = program
            with jax.enable_x64(True):
                self._arguments = [x.copy() for x in arguments]
            return original(program, arguments)

        original = Program.__call__
        with mock.patch.object(Program, "__call__", launch):
            take_step()

    def run(self, count: int, waits_for_each: bool) -> None:
        donated = self._program.donated
        for left in reversed(range(count)):
            results = self._program(self._arguments)
            self._arguments[2 : 2 + donated] = results[:donated]  # The numbers come first.
            if waits_for_each or not left:
                results[-1].block_until_ready()


def main(mode: str, name: str, size: str, precision: str = "float32") -> None:
    on_xla = mode not in ("eager", "inductor")
    if on_xla:
        import torch_xla
        import torch_xla.core.xla_model as xm
        import torch_xla.debug.metrics as met

    def settle() -> tuple[float, int]:
        if on_xla:
            xm.wait_device_ops()
        return time.perf_counter(), (met.metric_data("CompileTime") or [0])[0] if on_xla else 0

    device = torch_xla.device() if on_xla else torch.device("cpu")
    # The process before the step has a runtime, and the modules that any optimizer imports.
    torch.optim.SGD([torch.ones(1).to(device).add(1).cpu()])
    torch.manual_seed(0)
    model, make_optimizer, make_batch = build(name, size)
    batches = itertools.cycle([make_batch() for _ in range(WARM_UP + STEPS)])
    optimizer = make_optimizer(model.to(device).train(size != "single").parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    backend = {"inductor": "inductor", "dynamo": "openxla"}.get(mode)
    forward = torch.compile(model, backend=backend) if backend else model
    is_narrow = precision == "bfloat16"
    autocast = functools.partial(torch.autocast, device.type, torch.bfloat16) if is_narrow else nullcontext

    def train(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with autocast():
            loss = forward(x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = torch.no_grad()(forward) if size == "single" else train
    if mode == "capture":
        import lazyxla

        step = lazyxla.capture(step)

    def take_steps(count: int) -> float:
        for x, y in itertools.islice(batches, count):
            loss = step(x.to(device), y.to(device))
            if size != "single":
                schedule.step()
            if on_xla:
                torch_xla.sync()
            if size == "single":
                loss.item()
        return loss.item()

    before_mb, alone = resident.now_mb(), None
    counts = itertools.chain([WARM_UP], itertools.repeat(FEWER_STEPS if name in ARCHITECTURES else STEPS))
    for turn, (_, count) in enumerate(zip(sys.stdin, counts)):
        run = functools.partial(alone.run, waits_for_each=size == "single") if alone else take_steps
        resident.forget_peak()
        _, compiles = settle()
        if turn:
            run(LEAD_IN)
        start, _ = settle()
        value = run(count)
        end, total = settle()
        fallbacks = set(met.executed_fallback_ops()) - {"aten::_local_scalar_dense"} if on_xla else ()
        found = {"seconds": end - start, "step_ms": (end - start) / count * 1e3, "compiles": total - compiles}
        found |= {"fallbacks": len(fallbacks), "loss": value, "peak_mb": resident.peak_mb() - before_mb}
        if mode == "program" and not alone:
            alone = ProgramAlone(functools.partial(take_steps, 1))
        print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

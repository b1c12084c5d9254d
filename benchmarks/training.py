"""Runs one workload on the CPU or on whichever `torch_xla` is installed: `MODE NAME SIZE [PRECISION]`.

Prints JSON for the warm-up, and then for a timed round at each further line of input. At the size "single" a step is
one inference whose result is read.
"""

import functools
import itertools
import json
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch

from benchmarks.models import build

WARM_UP, STEPS = 4, 20


def peak_mb() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def main(mode: str, name: str, size: str, precision: str = "float32") -> None:
    on_xla = mode in ("lazy", "dynamo")
    if on_xla:
        import torch_xla
        import torch_xla.core.xla_model as xm
        import torch_xla.debug.metrics as met

    def settle() -> tuple[float, int]:
        if on_xla:
            xm.wait_device_ops()
        return time.perf_counter(), (met.metric_data("CompileTime") or [0])[0] if on_xla else 0

    device = torch_xla.device() if on_xla else torch.device("cpu")
    # The idle process has a runtime, and the modules that any optimizer imports.
    torch.optim.SGD([torch.ones(1).to(device).add(1).cpu()])
    idle = peak_mb()
    torch.manual_seed(0)
    model, make_optimizer, make_batch = build(name, size)
    batches = itertools.cycle([make_batch() for _ in range(WARM_UP + STEPS)])
    optimizer = make_optimizer(model.to(device).parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    backend = {"inductor": "inductor", "dynamo": "openxla"}.get(mode)
    forward = (
        torch.compile(model.train(size != "single"), backend=backend) if backend else model.train(size != "single")
    )

    autocast = (
        functools.partial(torch.autocast, device.type, torch.bfloat16) if precision == "bfloat16" else nullcontext
    )

    def train(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with autocast():
            loss = forward(x, y)
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss.detach()

    step = torch.no_grad()(forward) if size == "single" else train
    for _, count in zip(sys.stdin, itertools.chain([WARM_UP], itertools.repeat(STEPS))):
        start, compiles = settle()
        for x, y in itertools.islice(batches, count):
            loss = step(x.to(device), y.to(device))
            if on_xla:
                torch_xla.sync()
            if size == "single":
                loss.item()
        value, (end, total) = loss.item(), settle()
        fallbacks = set(met.executed_fallback_ops()) - {"aten::_local_scalar_dense"} if on_xla else ()
        found = {"seconds": end - start, "step_ms": (end - start) / count * 1e3, "compiles": total - compiles}
        print(json.dumps(found | {"fallbacks": len(fallbacks), "loss": value, "peak_mb": peak_mb() - idle}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

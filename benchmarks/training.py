"""Times one workload in this process, on the CPU or on whichever `torch_xla` is installed, and prints JSON."""

import json
import sys
import time
from typing import Any

import torch

from benchmarks.models import WORKLOADS

WARM_UP, STEPS = 4, 20


def measure(mode: str, name: str) -> dict[str, Any]:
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
    torch.manual_seed(0)
    model, make_optimizer, make_batch = WORKLOADS[name]()
    batches = [make_batch() for _ in range(WARM_UP + STEPS)]
    optimizer = make_optimizer(model.to(device).parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    backend = {"inductor": "inductor", "dynamo": "openxla"}.get(mode)
    forward = torch.compile(model, backend=backend) if backend else model

    marks = []
    for index, (x, y) in enumerate(batches):
        if index in (0, WARM_UP):
            marks.append(settle())
        optimizer.zero_grad()
        loss = forward(x.to(device), y.to(device))
        loss.backward()
        optimizer.step()
        loss = loss.detach()
        schedule.step()
        if on_xla:
            torch_xla.sync()
    loss = loss.item()
    (start, first), (warm, warmed), (end, last) = *marks, settle()
    return {
        "warm_up_s": warm - start,
        "step_ms": (end - warm) / STEPS * 1e3,
        "compiles": warmed - first,
        "later_compiles": last - warmed,
        "fallbacks": sorted(set(met.executed_fallback_ops()) - {"aten::_local_scalar_dense"}) if on_xla else [],
        "loss": loss,
    }


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))

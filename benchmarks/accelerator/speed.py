"""Times one model's training step under bfloat16 autocast: eager, under `torch.compile`, plain and captured."""

import copy
import functools
import gc
import importlib
import os
import statistics
import sys
import time

import torch
from torch import Tensor

from benchmarks import models
from benchmarks.accelerator.records import report

#: GPT-2's 124 million parameters, and ResNet-50.
_REAL = {
    "gpt": {"width": 768, "depth": 12, "heads": 12, "words": 50304, "length": 1024, "batch": 16},
    "resnet": {"batch": 128},
}
_SMALL = {
    "gpt": {"width": 64, "depth": 1, "words": 256, "length": 32, "batch": 4},
    "resnet": {"width": 8, "depths": (1, 1), "side": 32, "batch": 4},
}
#: A captured step is replayed from its fourth call on.
_WARM_UP_STEPS, _ROUNDS, _STEPS_IN_A_ROUND = 6, 5, 8


def measure(workload: models.Workload, batches: list[tuple[Tensor, Tensor]], device: str, how: str) -> dict[str, float]:
    """All four start from the same weights, and their batches are on the device already."""
    # Once it is imported, autograd no longer serves CUDA tensors. So PyTorch's own contenders get another process.
    lazyxla = importlib.import_module("lazyxla") if device == "xla" else None
    model = copy.deepcopy(workload.model).to(device)
    batches = [(x.to(device), y.to(device)) for x, y in batches]
    if device == "cuda" and batches[0][0].ndim == 4:  # PyTorch's own best settings for images.
        model, torch.backends.cudnn.benchmark = model.to(memory_format=torch.channels_last), True
        batches = [(x.contiguous(memory_format=torch.channels_last), y) for x, y in batches]
    optimizer = workload.optimizer(model.parameters(), lr=1e-4)
    forward = torch.compile(model) if how == "torch.compile" else model

    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = forward(x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    run = lazyxla.capture(step) if lazyxla and how == "captured" else step

    def seconds_and_loss(steps: int) -> tuple[float, float]:
        start = time.perf_counter()
        losses = [run(*batches[number % len(batches)]) for number in range(steps)]
        loss = losses[-1].item()  # Which waits for the device.
        return time.perf_counter() - start, loss

    warm_up, loss = seconds_and_loss(_WARM_UP_STEPS)
    compiles = lazyxla and lazyxla.metrics.compiles()
    rounds = [seconds_and_loss(_STEPS_IN_A_ROUND)[0] for _ in range(_ROUNDS)]
    assert not lazyxla or lazyxla.metrics.compiles() == compiles, "lazyxla was still compiling after the warm-up"
    return {"step_ms": 1e3 * statistics.median(rounds) / _STEPS_IN_A_ROUND, "warm_up_s": warm_up, "loss": loss}


def main(name: str, side: str) -> None:
    """`side` is "torch" or "lazyxla"."""
    torch.manual_seed(0)
    platform = os.environ["PJRT_DEVICE"]
    workload = {"gpt": models.gpt, "resnet": models.resnet50}[name](**(_SMALL if platform == "CPU" else _REAL)[name])
    batches = [workload.batch() for _ in range(2)]
    if side == "lazyxla":
        device, contenders = "xla", ["plain", "captured"]
    elif platform == "CPU" or (platform == "CUDA" and torch.cuda.is_available()):
        device, contenders = platform.lower(), ["eager", "torch.compile"]
    else:
        return  # Without a GPU of its own, PyTorch would take hours over the real sizes.
    for how in contenders:
        report(how, functools.partial(measure, workload, batches, device, how))
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(*sys.argv[1:])

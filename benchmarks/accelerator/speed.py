"""Times one model's training step under bfloat16 autocast: eager, under `torch.compile`, plain and captured."""

import copy
import functools
import gc
import statistics
import sys
import time

import torch
from torch import Tensor

import lazyxla
from benchmarks import models
from benchmarks.accelerator.records import report
from torch_xla import runtime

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


def measure(workload: models.Workload, batches: list[tuple[Tensor, Tensor]], how: str) -> dict[str, float]:
    """All four start from the same weights, and their batches are on the device already."""
    is_ours = how in ("plain", "captured")
    device = "xla" if is_ours else "cuda" if torch.cuda.is_available() and runtime.device_type() == "CUDA" else "cpu"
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

    run = lazyxla.capture(step) if how == "captured" else step

    def seconds_and_loss(steps: int) -> tuple[float, float]:
        start = time.perf_counter()
        losses = [run(*batches[number % len(batches)]) for number in range(steps)]
        loss = losses[-1].item()  # Which waits for the device.
        return time.perf_counter() - start, loss

    warm_up, loss = seconds_and_loss(_WARM_UP_STEPS)
    compiles = lazyxla.metrics.compiles()
    rounds = [seconds_and_loss(_STEPS_IN_A_ROUND)[0] for _ in range(_ROUNDS)]
    assert lazyxla.metrics.compiles() == compiles, "lazyxla was still compiling after the warm-up"
    return {"step_ms": 1e3 * statistics.median(rounds) / _STEPS_IN_A_ROUND, "warm_up_s": warm_up, "loss": loss}


def main(name: str) -> None:
    torch.manual_seed(0)
    platform = runtime.device_type()
    workload = {"gpt": models.gpt, "resnet": models.resnet50}[name](**(_SMALL if platform == "CPU" else _REAL)[name])
    batches = [workload.batch() for _ in range(2)]
    # Without a GPU of its own, PyTorch would take hours over the real sizes. Its compiler is last, as the slowest.
    has_peers = platform == "CPU" or (platform == "CUDA" and torch.cuda.is_available())
    for how in ["eager", "plain", "captured", "torch.compile"] if has_peers else ["plain", "captured"]:
        report(how, functools.partial(measure, workload, batches, how))
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(sys.argv[1])

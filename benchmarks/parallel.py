"""Data-parallel speed and sharded memory, beside PyTorch's DDP over gloo. Rank 0 prints JSON."""

import ctypes
import json
import os
import sys
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lazyxla
from benchmarks import resident
from benchmarks.models import Classifier, mlp
from lazyxla import distributed

WARM_UP, STEPS = 4, 30
#: 24 layers of 1536 by 1536 have 57 million parameters.
LAYERS, WIDTH = 24, 1536


def _trimmed_mb() -> float:
    ctypes.CDLL(None).malloc_trim(0)
    return resident.now_mb()


def speed(rank: int, mode: str) -> dict[str, Any]:
    torch.manual_seed(0)
    model, make_optimizer, make_batch = mlp()
    model = DistributedDataParallel(model) if mode == "gloo" else model.to("xla")
    optimizer = make_optimizer(model.parameters(), lr=1e-3)
    torch.manual_seed(rank)
    for index, batch in enumerate([make_batch() for _ in range(WARM_UP + STEPS)]):
        if index == WARM_UP:
            lazyxla.wait()
            start, compiles = time.perf_counter(), lazyxla.metrics.compiles()
        optimizer.zero_grad()
        loss = model(*(batch if mode == "gloo" else lazyxla.to_device(batch)))
        loss.backward()
        if mode == "gloo":
            optimizer.step()
        else:
            distributed.optimizer_step(optimizer)
    value = loss.item()
    step_ms = (time.perf_counter() - start) / STEPS * 1e3
    return {"step_ms": step_ms, "loss": value, "later_compiles": lazyxla.metrics.compiles() - compiles}


def memory(rank: int, mode: str) -> dict[str, Any]:
    idle = _trimmed_mb()
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(LAYERS)]
    whole_bytes = 3 * sum(p.nbytes for block in blocks for p in block.parameters())
    if mode == "gloo":
        model: nn.Module = DistributedDataParallel(Classifier(*blocks))
    else:
        model = distributed.FullyShardedDataParallel(Classifier(*map(distributed.FullyShardedDataParallel, blocks)))
    optimizer = torch.optim.Adam(model.parameters())
    for index in range(6):
        if index == 3:
            lazyxla.wait()
            _trimmed_mb()
            resident.forget_peak()
        batch = torch.randn(16, WIDTH), torch.randint(10, (16,))
        model(*(batch if mode == "gloo" else lazyxla.to_device(batch))).backward()
        optimizer.step()
        optimizer.zero_grad()
    lazyxla.sync(wait=True)
    tensors = [*model.parameters(), *(value for state in optimizer.state.values() for value in state.values())]
    held = sum(x.untyped_storage().nbytes() for x in tensors)
    return {"held_share": held / whole_bytes, "peak_mb": resident.peak_mb() - idle}


def _run(rank: int, what: str, mode: str, count: int, folder: str) -> None:
    if mode == "gloo":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // count))
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
    result = {"speed": speed, "memory": memory}[what](rank, mode)
    if rank == 0:
        print(json.dumps(result))
    if mode == "gloo":
        dist.destroy_process_group()


if __name__ == "__main__":
    what, mode = sys.argv[1:]
    count = 2 if what == "speed" else 4
    with tempfile.TemporaryDirectory() as folder:
        start: Any = torch.multiprocessing.spawn if mode == "gloo" else distributed.spawn
        start(_run, (what, mode, count, folder), count)

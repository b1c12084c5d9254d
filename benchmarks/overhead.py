"""What lazyxla costs the host: `recording`, `new_sizes`, `scaling` or `importing`. Prints JSON for each input line."""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.models import deep
from benchmarks.small_models import MODELS

OPS, REPEATS = 600, 30

#: Far enough apart that the sizes which a model derives from one are new too.
_unseen_sizes = itertools.count(300, 2)


def recording() -> dict[str, float]:
    """A chain of sums, products with a number and sines, beside a kernel that only makes a tensor."""
    import lazyxla
    from lazyxla._torch_private import create_empty_tensor

    library = torch.library.Library("benchmark", "DEF")
    library.define("bare(Tensor x) -> Tensor")
    library.impl("bare", lambda x: create_empty_tensor(x.shape, x.dtype), "PrivateUse1")
    bare, start = torch.ops.benchmark.bare.default, torch.randn(8, 8).to("xla")

    def per_op_us(three_ops: Callable[[torch.Tensor], torch.Tensor]) -> float:
        x, began = start, time.perf_counter()
        for _ in range(OPS // 3):
            x = three_ops(x)
        spent = time.perf_counter() - began
        x = x if hasattr(x.untyped_storage(), "_xla") else None
        lazyxla.sync(wait=True)
        return spent / OPS * 1e6

    forms = {"op_us": lambda x: ((x + start) * 0.9).sin(), "bare_us": lambda x: bare(bare(bare(x)))}
    rounds = [{name: per_op_us(form) for name, form in forms.items()} for _ in range(REPEATS)]
    return {name: statistics.median(each[name] for each in rounds) for name in forms}


def new_sizes() -> dict[str, list[dict[str, float]]]:
    """For each model, what recording takes at a size that is new, and at that size again."""
    import lazyxla  # noqa: F401

    def ms(call: Callable[[int], object], size: int) -> float:
        began = time.thread_time()
        call(size)
        return (time.thread_time() - began) * 1e3

    found = {}
    for name, make in MODELS.items():
        call, sizes = make(), itertools.islice(_unseen_sizes, REPEATS + 2)
        found[name] = [{"new_ms": ms(call, size), "known_ms": ms(call, size)} for size in sizes][2:]
    return found


def scaling() -> dict[str, Any]:
    """Recording, cutting and launching a training step: the calling thread's own time."""
    import lazyxla

    def timer(depth: int) -> Callable[[], float]:
        model, make_optimizer, make_batch = deep(depth=depth)
        optimizer, batch = make_optimizer(model.to("xla").parameters(), lr=1e-4), lazyxla.to_device(make_batch())

        def step_ms() -> float:
            began = time.thread_time()
            with lazyxla.step():
                optimizer.zero_grad()
                model(*batch).backward()
                optimizer.step()
            spent = time.thread_time() - began
            lazyxla.wait()
            return spent * 1e3

        return step_ms

    timers = {"usual_ms": timer(24), "deeper_ms": timer(240)}
    rounds = [{name: statistics.median(step() for _ in range(5)) for name, step in timers.items()} for _ in range(6)]
    return {"rounds": rounds[1:]}


def importing() -> dict[str, float]:
    began = time.perf_counter()
    import torch_xla  # noqa: F401

    return {"seconds": time.perf_counter() - began}


if __name__ == "__main__":
    for _ in sys.stdin:
        print(json.dumps(globals()[sys.argv[1]]()), flush=True)

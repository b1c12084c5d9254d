"""Finds the random stream that an op draws from."""

import weakref

import torch

from lazyxla import _torch_private
from lazyxla._diagnostics.registry import counters
from lazyxla._engine.engine import engine
from lazyxla._engine.random_stream import RandomStream

#: A kernel gets a new Python object for a generator, so its stream is found by the C++ object.
OF_GENERATORS: weakref.WeakValueDictionary[int, RandomStream] = weakref.WeakValueDictionary()


def is_on_host(generator: torch.Generator | None) -> bool:
    """Whether this is one of PyTorch's own generators, whose numbers only the CPU's kernels can draw."""
    return generator is not None and _torch_private.identity(generator) not in OF_GENERATORS


def draw(generator: torch.Generator | None) -> int:
    """The seed for one random op."""
    counters["RandomDraw"] += 1
    if generator is None:
        return engine.random.draw()
    stream = OF_GENERATORS.get(_torch_private.identity(generator))
    if stream is None:  # A call with dynamic sizes takes this as a refusal, and then runs on the exact shapes.
        raise RuntimeError(f"Expected a 'xla' device type for generator but found '{generator.device.type}'")
    return stream.draw()

"""Runs one function at changing sizes, with junk in the padding."""

import contextlib
import random
from unittest import mock

import pytest
import torch
from harness import counting
from torch.utils._pytree import tree_leaves, tree_map_only

import lazyxla
from lazyxla._passes.bounds import BoundChooser
from sweep import judge
from sweep.poison import poisoned_padding

#: The first compiles as it is, and the second padded. The last is new, and lies among the others.
SIZES = (5, 12, 8, 9)


@contextlib.contextmanager
def hostile_padding(is_uneven=True):
    """Junk in the padding. Uneven bounds have no relation to one another, and some leave no room at all."""
    choose = BoundChooser.generous

    def uneven(chooser, sizes, *rest):
        rng = random.Random(str(sizes))
        pairs = zip(sizes, choose(chooser, sizes, *rest))
        return tuple(bound and size + rng.choice([0, 1, 3, size + 2]) for size, bound in pairs)

    with poisoned_padding(), mock.patch.object(BoundChooser, "generous", uneven if is_uneven else choose):
        yield


def table(in_ci="", **cases):
    """Parametrizes a test's `case` by name. Only the cases that are named in `in_ci` are not `slow`."""
    assert set(in_ci.split()) <= set(cases)
    marks = {name: () if name in in_ci.split() else pytest.mark.slow for name in cases}
    return pytest.mark.parametrize("case", [pytest.param(cases[name], id=name, marks=marks[name]) for name in cases])


class Inputs:
    """Makes the same random tensors for each device, and remembers those that need a gradient."""

    def __init__(self, device, dtype, seed):
        self.device, self.dtype, self.leaves = device, dtype, []
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape):
        self.leaves.append(self.constant(*shape).requires_grad_())
        return self.leaves[-1]

    def constant(self, *shape):
        return torch.randn(shape, generator=self._generator).to(self.device, self.dtype)

    def below(self, high, *shape, low=0):
        return torch.randint(low, high, shape, generator=self._generator).to(self.device)

    def mask(self, *shape):
        return (torch.rand(shape, generator=self._generator) < 0.6).to(self.device)

    def of(self, values, dtype=None):
        return torch.tensor(values, dtype=dtype).to(self.device)

    def module(self, kind, *args, **kwargs):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            module = kind(*args, **kwargs).to(self.device, self.dtype)
        self.leaves += module.parameters()
        return module


def _with_gradients(function, size, device, dtype):
    new = Inputs(device, dtype, size)
    results = tree_leaves(function(new, size))
    outputs = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    weights = [new.constant(*x.shape).to(x.dtype) for x in outputs]
    gradients = torch.autograd.grad(outputs, new.leaves, weights, allow_unused=True) if outputs else ()
    return tree_map_only(torch.Tensor, torch.Tensor.detach, [*results, *gradients])


def matches_cpu_at_each_size(function, sizes=SIZES, is_uneven=True, compiles=0):
    """Asserts that `function(inputs, size)` has the CPU's values and gradients, and what the last size compiles.

    `compiles` may be None, for any number.
    """
    with hostile_padding(is_uneven):
        for size in sizes:
            want = _with_gradients(function, size, "cpu", torch.float32)
            with counting() as cost:
                got = lazyxla.to_cpu(_with_gradients(function, size, "xla", torch.float32))
            judge.same_types(got, want)
            judge.same_values(got, want, lambda: _with_gradients(function, size, "cpu", torch.float64))  # noqa: B023
            assert not cost.fallbacks
    assert compiles is None or (cost.compiles == compiles and cost.counters.get("PaddedLaunch")), cost

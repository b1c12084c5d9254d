"""Random chains of ops against the CPU. `CHAINS=500 pytest tests/lowering/test_chains.py` runs a longer sweep."""

import math
import os
import random

import pytest
import torch
from harness import assert_same_strides

import lazyxla

SEEDS = range(int(os.environ.get("CHAINS", "16")))
LENGTH = 24

#: IEEE 754 fixes these results to the last bit, so a whole chain of them has one right answer.
EXACT = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "divide by a row": lambda a, b: a / b[:1],
    "divide by an element": lambda a, b: a / b[1, 2],
    "scale": lambda a, b: a * 0.375,
    "scale far": lambda a, b: a * 2.0**14,
    "shift": lambda a, b: a + 1.5,
    "square": lambda a, b: a**2,
    "reciprocal": lambda a, b: a.reciprocal(),
    "negate": lambda a, b: -a,
    "above the minimum": lambda a, b: (a - a.amin(1, True)).abs(),
    "below the maximum": lambda a, b: (a - a.amax(0, True)).abs(),
    "choose": lambda a, b: torch.where(a > b, a, b),
    "mask": lambda a, b: a * (a == b),
    "through bfloat16": lambda a, b: a.bfloat16().to(a.dtype),
    "through float32": lambda a, b: a.float().to(a.dtype),
    "transpose": lambda a, b: a.t(),
    "shuffle": lambda a, b: torch.cat([a[1::2], b[::2]]),
    "expand": lambda a, b: a[:, 1:2].expand(a.shape).clone(),
}
#: They write their first operand, and so every view of it.
WRITES = {
    "multiply in place": lambda a, b: a.mul_(b.clone()),
    "add to every other row": lambda a, b: (a[::2].add_(b[1::2].clone()), a)[1],
    "copy a column": lambda a, b: (a[:, 0].copy_(b[1].clone()), a)[1],
    "scale a list": lambda a, b: (torch._foreach_mul_([a, b, a[1:]], 0.375), a)[1],
    "subtract lists": lambda a, b: (torch._foreach_sub_([a[:2], a[2:4], b[3:]], [a[2:4], a[:2], b[3:].clone()]), a)[1],
}
#: Each library rounds these in its own way.
INEXACT = {
    "exp": lambda a, b: a.exp(),
    "log": lambda a, b: a.abs().log(),
    "root": lambda a, b: a.abs().sqrt(),
    "inverse root": lambda a, b: a.abs().rsqrt(),
    "power": lambda a, b: a.abs() ** 1.75,
    "tanh": lambda a, b: a.tanh(),
    "softmax": lambda a, b: a.softmax(1),
    "logsumexp": lambda a, b: a.abs().logsumexp(0, True).expand(a.shape),
}


@pytest.fixture(autouse=True)
def denormals_flushed():
    """As XLA:CPU does."""
    if not torch.set_flush_denormal(True):
        pytest.skip("the processor cannot flush denormal numbers")
    yield
    torch.set_flush_denormal(False)


def operands(rng):
    """Real-valued, large, tiny and non-finite data."""
    size, dtype = rng.choice([6, 6, 72]), rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16])
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    pool = [torch.randn(size, size, generator=generator) * scale for scale in (1, 1, 30, 1e19, 1e-19, 1)]
    pool[-1][[0, 1, 3, 4], [2, 4, 0, 1]] = torch.tensor([math.nan, math.inf, -math.inf, 0])
    return [x.to(dtype) for x in pool]


def chain(rng, ops, first):
    """Each step's op and operands. Recent results are likelier, and any may be used several times."""

    def operand(count):
        return max(rng.randrange(count), rng.randrange(count))

    return [(rng.choice(list(ops)), operand(count), operand(count)) for count in range(first, first + LENGTH)]


def run(steps, ops, pool):
    for name, a, b in steps:
        pool.append(ops[name](pool[a], pool[b]))
    return pool


@pytest.mark.parametrize("seed", SEEDS)
def test_a_chain_of_exact_ops_gives_the_cpus_bits(seed):
    rng, ops = random.Random(seed), EXACT | WRITES
    pool = operands(rng)
    steps = chain(rng, ops, len(pool))
    # Only some results are held, so that the others can be fused away.
    ours = run(steps, ops, [x.to("xla") for x in pool])[::-3]
    theirs = run(steps, ops, pool)[::-3]
    torch.testing.assert_close(lazyxla.to_cpu(ours), theirs, rtol=0, atol=0, equal_nan=True)
    assert_same_strides(ours, theirs)


@pytest.mark.parametrize("seed", SEEDS)
def test_each_op_of_a_chain_is_right_for_the_values_that_the_user_sees(seed):
    rng, ops = random.Random(seed), EXACT | INEXACT
    pool = operands(rng)
    steps = chain(rng, ops, len(pool))
    ours = run(steps, ops, [x.to("xla") for x in pool])
    assert_same_strides(ours, run(steps, ops, list(pool)))
    seen = lazyxla.to_cpu(ours)
    for result, (name, a, b) in zip(seen[len(pool) :], steps):
        tolerance = {"rtol": 0, "atol": 0} if name in EXACT else {}
        expected = ops[name](seen[a], seen[b])
        torch.testing.assert_close(result, expected, equal_nan=True, **tolerance, msg=f"{name}: {{}}".format)

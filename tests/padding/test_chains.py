"""Random chains of ops and views at changing sizes. `CHAINS=500 pytest tests/padding/test_chains.py` runs more."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from padding.helpers import matches_cpu_at_each_size

SEEDS = range(int(os.environ.get("CHAINS", "8")))
LENGTH = 8
#: Both dimensions reach their largest early. The rest gives sizes that were equal by chance the time to part.
SHAPES = [(7, 10), (16, 21), (12, 17), (9, 14), (13, 11), (10, 19), (11, 13)]


def rows(a):
    """Indices of rows, which depend on no rounding."""
    return (torch.arange(len(a), device=a.device) * 3 + 1) % len(a)


#: Each maps two matrices of one shape to a third. None is so steep that rounding would grow along a chain.
OPS = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b.tanh(),
    "by a row": lambda a, b: a - b[-1],
    "by a column": lambda a, b: a * b[:, 2:3].sigmoid(),
    "by an element": lambda a, b: a + b[-2, -3],
    "centre": lambda a, b: a - b.mean(0),
    "sum": lambda a, b: a + b.sum() / b.numel(),
    "spread": lambda a, b: a / (1 + b.var(1, keepdim=True)),
    "peak": lambda a, b: a - b.logsumexp(1, True),
    "softmax": lambda a, b: a.softmax(0) + b,
    "running sum": lambda a, b: a.cumsum(1) / 4,
    "layer norm": lambda a, b: F.layer_norm(a, a.shape[1:], b[0], b[1], eps=0.5),
    "products": lambda a, b: (a @ b.t()).tanh() @ a / len(a),
    "attend": lambda a, b: F.scaled_dot_product_attention(a[None, None], b[None, None, 1:], a[None, None, 1:])[0, 0],
    "convolve": lambda a, b: F.conv2d(a[None], b[None, None, :3, :3].tanh() / 3, padding=1)[0],
    "pool": lambda a, b: F.avg_pool2d(a[None], 3, 1, 1)[0],
    "resize": lambda a, b: F.interpolate(a[None, None, 1:, ::2], a.shape, mode="bilinear")[0, 0],
    "flip": lambda a, b: a.flip(0, 1),
    "roll": lambda a, b: a.roll(len(a) - 2),
    "triangle": lambda a, b: a.tril(1) + b.triu(2),
    "shuffle": lambda a, b: torch.cat([a[1::2], b[::2]]),
    "join columns": lambda a, b: torch.cat([a[:, 3:], b[:, :2], a[:, -1:]], 1),
    "interleave": lambda a, b: torch.stack([a, b], 2).flatten(1)[:, 1 : a.shape[1] + 1],
    "refold": lambda a, b: a.t().reshape(a.shape),
    "other strides": lambda a, b: a.t().contiguous().t(),
    "border": lambda a, b: F.pad(a[None, 2:, 1:], (1, 0, 1, 1), "reflect")[0],
    "shift": lambda a, b: F.pad(a, (2, -2), value=0.5),
    "tile": lambda a, b: a[:-2].repeat(2, 1)[: len(a)],
    "windows": lambda a, b: F.pad(a.unfold(1, 3, 1).mean(2), (1, 1)),
    "expand": lambda a, b: a[:, 1:2].expand(a.shape),
    "gather": lambda a, b: a[rows(a)],
    "scatter": lambda a, b: a.index_add(0, rows(a), b),
}
#: They write a copy of their first operand, through views.
WRITES = {
    "scale every other row": lambda a, b: a[::2].mul_(b[::2].tanh()),
    "copy a column": lambda a, b: a[:, -2].copy_(b[:, 0]),
    "add to a corner": lambda a, b: a[2:, :-3].add_(b[:-2, 3:]),
    "add to the transpose": lambda a, b: a.t()[1::3].add_(b.t()[1::3]),
    "clear a column's end": lambda a, b: a[3:, 1].zero_(),
    "add to a run": lambda a, b: a.view(-1)[4:-5].add_(b.flatten()[9:]),
    "put": lambda a, b: a[:, 1:].index_put_((rows(a),), b[:, :-1], accumulate=True),
}


def apply(name, a, b):
    if name in OPS:
        return OPS[name](a, b)
    WRITES[name](written := a.clone(memory_format=torch.contiguous_format), b)
    return written


@pytest.mark.parametrize("seed", SEEDS)
def test_a_chain_matches_the_cpu_at_each_size_and_stops_compiling(seed):
    rng = random.Random(seed)
    names = [*OPS, *WRITES, *WRITES]
    steps = [
        (rng.choice(names), max(rng.choices(range(count), k=2)), rng.randrange(count)) for count in range(2, 2 + LENGTH)
    ]
    fixed = rng.choice([None, None, 0, 1])

    def chain(new, turn):
        shape = [6 if dim == fixed else size for dim, size in enumerate(SHAPES[turn])]
        pool = [new(*shape), new(*shape)]
        for name, a, b in steps:
            pool.append(apply(name, pool[a], pool[b]))
        return pool[:1:-3]

    matches_cpu_at_each_size(chain, range(len(SHAPES)), is_uneven=seed % 2)

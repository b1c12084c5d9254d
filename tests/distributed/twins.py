"""Runs a job on gloo's CPU ranks and then on the device's, in the same processes, and compares what the two return."""

import contextlib
import functools
import itertools

import torch
import torch.distributed as dist
from harness import counting
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

import lazyxla
from lazyxla._backend import topology

_gloo_groups = itertools.count()


@contextlib.contextmanager
def process_group(device, **options):
    if dist.is_initialized():
        dist.destroy_process_group()
    if device == "xla":
        dist.init_process_group("xla", init_method="xla://", **options)
    else:
        place = topology.current()
        store = dist.PrefixStore(f"gloo/{next(_gloo_groups)}", place.store)
        dist.init_process_group("gloo", store=store, rank=place.rank, world_size=place.world_size)
    yield
    dist.barrier()
    dist.destroy_process_group()


def on_the_host(data):
    """Copies, with this rank's shard for each DTensor."""
    return tree_map_only(torch.Tensor, lambda x: (x.to_local() if isinstance(x, DTensor) else x).detach().cpu(), data)


def like_gloo(job=None, **tolerance):
    """Makes a case out of `job(device, rank, world)`. No op may fall back."""
    if job is None:
        return functools.partial(like_gloo, **tolerance)

    def run(device, rank, world):
        torch.manual_seed(0)
        with process_group(device):
            return on_the_host(job(device, rank, world))

    @functools.wraps(job)
    def case(rank, world):
        want = run("cpu", rank, world)
        with counting() as cost:
            got = run("xla", rank, world)
        torch.testing.assert_close(got, want, **tolerance)
        assert cost.fallbacks == {}

    return case


def steadily(step, device, steps=4, warm_up=2, programs=1):
    """The results of `step(index)`. After the warm-up, a step is this many programs, and compiles none."""
    results = []
    lazyxla.sync()
    for index in range(steps):
        with counting() as cost:
            results.append(step(index))
            lazyxla.sync()
        if device == "xla" and index >= warm_up:
            assert (cost.compiles, cost.executions) == (0, programs), f"step {index}: {cost}"
    return results


def noise(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def network(width=5, hidden=7):
    """The default sizes divide among no number of ranks."""
    return nn.Sequential(Block(width, hidden), Block(width, hidden), nn.Linear(width, 3))


def train(model, optimizer, device, seed, shape=(4, 5), before_step=lambda: None, **counts):
    """The losses of a few steps, each with what `before_step` gave."""

    def step(index):
        optimizer.zero_grad()
        loss = model(noise(*shape, seed=10 * index + seed).to(device)).float().square().mean()
        loss.backward()
        extra = before_step()
        optimizer.step()
        return loss.detach(), extra

    return steadily(step, device, **counts)

"""Splits tensors evenly among ranks, as FSDP and ZeRO both do."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lazyxla._distributed import buckets, collectives
from lazyxla._distributed.groups import Group, Groups


def header(version: int, group: Group) -> dict[str, int]:
    """What a rank stores with its part of a state, so that a reader can refuse a wrong part."""
    return {"format_version": version, "rank": group.position, "world_size": group.size}


def as_rows(tensors: Sequence[Tensor], count: int, length: int) -> Tensor:
    """The tensors end to end, padded with zeros, in `count` rows of `length`."""
    flat = torch.cat([x.reshape(-1) for x in tensors])
    return torch.nn.functional.pad(flat, (0, count * length - len(flat))).view(count, length)


def share_of(numel: int, count: int) -> int:
    """The length of each of `count` equal parts, rounded up: 3 for 10 elements among 4 ranks."""
    return -(-numel // count)


def own_row(tensors: Sequence[Tensor], group: Group, length: int) -> Tensor:
    """This rank's row of `as_rows`, on a storage of its own."""
    return as_rows([x.detach() for x in tensors], group.size, length)[group.position].clone()


def from_rows(rows: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """The inverse of `as_rows`."""
    counts = list(map(math.prod, shapes))
    return [part.view(shape) for part, shape in zip(rows.reshape(-1)[: sum(counts)].split(counts), shapes)]


def gather_rows(
    shards: Sequence[Tensor], group: Group, after: Sequence[Tensor] = (), cap_mb: float = 0
) -> list[Tensor]:
    """For each shard, a tensor with a row for each rank's shard."""
    rows = [shard.reshape(1, shard.numel()) for shard in shards]
    return buckets.side_by_side(rows, lambda row: collectives.all_gather(row, 0, group, after=after), cap_mb)


def average_rows(rows: Sequence[Tensor], group: Group, cap_mb: float = 0) -> list[Tensor]:
    """For each tensor of rows, the ranks' mean of this rank's row."""
    means = buckets.side_by_side(rows, lambda x: collectives.reduce_scatter(x, "sum", 1 / group.size, 0, group), cap_mb)
    return [mean[0] for mean in means]


@torch.no_grad()
def clip_shards_(shards: Iterable[Tensor], max_norm: float, norm_type: float, groups: Groups) -> Tensor:
    """`clip_grad_norm_` for gradients of which each rank has a part. Returns the whole norm."""
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive, since shards are padded with zeros, but got {norm_type}")
    shards = list(shards)
    own = torch.nn.utils.get_total_norm([shard.grad for shard in shards if shard.grad is not None], norm_type)
    total: Tensor = torch.linalg.vector_norm(collectives.all_gather(own.to("xla"), 0, groups), norm_type)
    torch.nn.utils.clip_grads_with_norm_(shards, max_norm, total)
    return total

"""Collectives on device tensors. They are recorded like any op, and are not differentiable."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch
from torch import Tensor

from lazyxla._distributed import chain, host
from lazyxla._distributed.groups import Groups, describe, resolve
from lazyxla._frontend import storage
from lazyxla._frontend.sizes import padded
from lazyxla._frontend.sizes.exact import alias as exact_alias
from lazyxla._lowering.rank_groups import REDUCTIONS
from lazyxla._torch_private.sparse import coo, parts_of


def exact(x: Tensor) -> Tensor:
    """The tensor outside autograd. Ranks must agree on its shape, so a dynamic size is read."""
    if not isinstance(x, Tensor) or not storage.is_xla(x):
        found = f"a tensor on {x.device}" if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"A collective takes tensors on the xla device, but got {found}")
    return exact_alias(x.detach()) if padded.is_symbolic(x) else x.detach()


def _run(
    kind: str,
    flat: Tensor,
    shape: Sequence[int],
    groups: Groups,
    about: Sequence[Tensor],
    options: tuple[object, ...] = (),
    note: str = "",
) -> Tensor:
    """Records a collective on `flat`, whose result has this shape.

    The ranks compare a description, such as "all_reduce(sum) of float32[4]". It is made of the options, the note, and
    the user's own tensors, `about`.
    """
    group = resolve(groups)
    flat = flat.clone() if padded.is_dynamic(flat) else flat
    if len(group.callers) == 1:
        return flat.reshape(shape).clone()
    tensors = ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in about)
    settings = ", ".join([*map(str, options), *filter(None, [note])])
    description = f"{kind}{f'({settings})' if settings else ''} of {tensors}{describe(groups)}"
    host.connect(group)
    return chain.record(kind, flat, shape, group, description, options)


def in_batches(
    tensors: Sequence[Tensor], keys: Iterable[Hashable], run: Callable[[list[Tensor]], Iterable[Tensor]]
) -> list[Tensor]:
    """Calls `run` once for each set of tensors with equal keys, and returns its results in the tensors' order."""
    batches: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        batches.setdefault(key, []).append(index)
    results: dict[int, Tensor] = {}
    for batch in batches.values():
        results |= zip(batch, run([tensors[index] for index in batch]))
    return [results[index] for index in range(len(tensors))]


def _end_to_end(kind: str, tensors: Sequence[Tensor], option: object, groups: Groups, scale: float = 1) -> list[Tensor]:
    """Runs a collective that keeps shapes, once for each dtype, on the tensors laid end to end."""

    def run(batch: list[Tensor]) -> list[Tensor]:
        flat = torch.cat([x.reshape(-1) for x in batch])
        flat = _scaled(_run(kind, flat, flat.shape, groups, batch, (option,)), scale)
        return [part.view(x.shape) for x, part in zip(batch, flat.split([x.numel() for x in batch]))]

    return in_batches(list(map(exact, tensors)), [x.dtype for x in tensors], run)


def _check_reduction(kind: str, tensors: Sequence[Tensor]) -> None:
    if kind not in REDUCTIONS:
        raise ValueError(f"Unknown reduction {kind!r}. The choices are {', '.join(REDUCTIONS)}.")
    for x in map(exact, tensors):
        is_bitwise = kind in ("and", "or", "xor")
        if (is_bitwise and x.is_floating_point()) or (x.is_complex() and kind not in ("sum", "mul")):
            raise TypeError(f"The reduction {kind!r} is not defined for {x.dtype}")


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else (x * scale).to(x.dtype)


def _assign(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values):
        tensor.detach().copy_(value)


def all_reduce(x: Tensor, kind: str = "sum", scale: float = 1.0, groups: Groups = None) -> Tensor:
    """The reduction of `x` over the ranks, times `scale`. `kind` is sum, mul, min, max, and, or, or xor."""
    _check_reduction(kind, [x])
    return _end_to_end("all_reduce", [x], kind, groups, scale)[0].clone()


def all_reduce_(tensors: Sequence[Tensor], kind: str = "sum", scale: float = 1.0, groups: Groups = None) -> None:
    """`all_reduce` in place, with one collective for each dtype."""
    _check_reduction(kind, tensors)
    for sparse in (x for x in tensors if x.is_sparse):
        sparse.copy_(_sparse_sum(sparse, kind, scale, groups))
    tensors = [x for x in tensors if not x.is_sparse]
    _assign(tensors, _end_to_end("all_reduce", tensors, kind, groups, scale))


def _sparse_sum(x: Tensor, kind: str, scale: float, groups: Groups) -> Tensor:
    """Has each entry that any rank has. Ranks must agree on a shape, so the tensor travels dense."""
    if kind != "sum":
        raise ValueError(f"Sparse tensors can only be summed, but the reduction is {kind!r}")
    indices = parts_of(x)[0]
    uses = coo(indices, indices.new_ones(indices.shape[1]), x.shape[: len(indices)], is_coalesced=False)
    total, all_uses = _end_to_end("all_reduce", [x.to_dense(), uses.to_dense()], kind, groups)
    used = parts_of(all_uses.to_sparse())[0]
    return coo(used, _scaled(total[tuple(used)], scale), x.shape, is_coalesced=True)


def broadcast_(tensors: Sequence[Tensor], root: int = 0, groups: Groups = None) -> None:
    """Gives the tensors the values that they have on one rank. `root` is its position in each group."""
    size = resolve(groups).size
    if not 0 <= root < size:
        raise ValueError(f"The root must be one of the group's {size} ranks, but got {root}")
    _assign(tensors, _end_to_end("broadcast", tensors, root, groups))


def axis(x: Tensor, dim: int) -> int:
    if not -x.dim() <= dim < x.dim():
        raise IndexError(f"Dimension {dim} is out of range for a tensor of shape {list(x.shape)}")
    return dim % x.dim()


def joined(rows: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    """Rows, each a tensor of this shape, joined along `dim`."""
    whole = [len(rows) * size if index == dim else size for index, size in enumerate(shape)]
    return rows.view(len(rows), *shape).movedim(0, dim).reshape(whole).contiguous()


def as_rows(x: Tensor, dim: int, count: int) -> tuple[Tensor, list[int]]:
    """`x` cut along `dim` into a row for each rank, and the shape of each part."""
    if x.shape[dim] % count:
        raise ValueError(f"Dimension {dim} of shape {list(x.shape)} does not divide among {count} ranks")
    parts = x.unflatten(dim, (count, x.shape[dim] // count)).movedim(dim, 0)
    return parts.reshape(count, math.prod(parts.shape[1:])), list(parts.shape[1:])


def all_gather(x: Tensor, dim: int = 0, groups: Groups = None, *, after: Sequence[Tensor] = ()) -> Tensor:
    """The ranks' tensors joined along `dim`. It does not start before the tensors in `after` are computed."""
    x = torch.atleast_1d(exact(x))
    dim, shape = axis(x, dim), (resolve(groups).size, x.numel())
    with chain.after(after):
        return joined(_run("all_gather", x.reshape(-1), shape, groups, [x], note=f"dim={dim}"), x.shape, dim)


def reduce_scatter(x: Tensor, kind: str = "sum", scale: float = 1.0, dim: int = 0, groups: Groups = None) -> Tensor:
    """This rank's part, along `dim`, of the reduction of `x` over the ranks, times `scale`."""
    _check_reduction(kind, [x])
    x = exact(x)
    dim = axis(x, dim)
    rows, shape = as_rows(x, dim, resolve(groups).size)
    return _scaled(_run("reduce_scatter", rows, rows.shape[1:], groups, [x], (kind,), f"dim={dim}"), scale).view(shape)


def all_to_all(x: Tensor, split_dim: int = 0, concat_dim: int = 0, groups: Groups = None) -> Tensor:
    """Sends each rank its part of `x` along `split_dim`, and joins the parts received along `concat_dim`."""
    x = exact(x)
    split_dim, concat_dim = axis(x, split_dim), axis(x, concat_dim)
    rows, shape = as_rows(x, split_dim, resolve(groups).size)
    received = _run("all_to_all", rows, rows.shape, groups, [x], note=f"dims={split_dim},{concat_dim}")
    return joined(received, shape, concat_dim)


def permute(x: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """Sends `x` along each `(source, target)` pair. A rank that is no target gets zeros."""
    x, group = exact(x), resolve(None)
    moves = tuple((int(source), int(target)) for source, target in pairs)
    is_one_to_one = all(len(set(side)) == len(moves) for side in zip(*moves))
    if not is_one_to_one or not set(itertools.chain(*moves)) <= set(group.members):
        raise ValueError(f"pairs must name each of the {group.size} ranks at most once on each side, but got {pairs}")
    if not moves:
        return torch.zeros_like(x)
    return _run("permute", x.reshape(-1), (x.numel(),), None, [x], (moves,)).view(x.shape)

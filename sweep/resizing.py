"""Makes one sample into the same call at several sizes."""

import copy
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only


class Mode(NamedTuple):
    #: The mode in which each size is called.
    call: str
    is_leading: bool


MODES = {
    "leading": Mode("values", is_leading=True),
    "leading_gradients": Mode("gradients", is_leading=True),
    "inner": Mode("values", is_leading=False),
    "inner_gradients": Mode("gradients", is_leading=False),
}

#: The entries whose matrices must stay invertible, triangular or positive definite.
_MATRIX_ALGEBRA = re.compile(r"linalg\..*|cholesky.*|lu.*|triangular_solve|logdet|pinverse|matrix_exp")


class _Change(NamedTuple):
    """What takes the new size."""

    old: int
    #: Only this dimension of each tensor, or else all that have the old size.
    dim: int | None
    #: Also the integer arguments that equal the old size.
    with_integers: bool


def _sizes_to_try(size: int) -> list[list[int]]:
    """The last of each series is new, and lies among the others. Multiples are for an op that needs a divisor."""
    return [[size + step for step in (1, 8, 4, 5)], [size * factor for factor in (2, 5, 3, 4)]]


def _changes(sample: Any, is_leading: bool) -> list[_Change]:
    """From the most thorough down. The size is that of the first tensor, or else the one that a factory is given."""
    leaves = tree_leaves(tree_map_only(torch.Size, tuple, (sample.input, sample.args)))
    first = next((leaf for leaf in leaves if isinstance(leaf, torch.Tensor)), None)
    shape = [leaf for leaf in leaves if type(leaf) is int] if first is None else first.shape
    if len(shape) < (1 if is_leading else 2) or 0 in shape:
        return []
    dim = 0 if is_leading else -1
    if (size := shape[dim]) < 2:
        return []
    if first is None:
        return [_Change(size, None, True)]
    return [_Change(size, only, with_integers) for only in (None, dim) for with_integers in (False, True)]


def _grown(x: torch.Tensor, dims: list[int], size: int, is_algebra: bool) -> torch.Tensor:
    """`x` in a corner of a larger tensor, whose other values are as valid as its own."""
    grown = x
    for dim in dims:
        grown = grown.index_select(dim, torch.arange(size) % x.shape[dim])
    if not (dims and x.numel() and (x.is_floating_point() or x.is_complex())):
        return grown.clone()
    # Copies would make ties, which ops may break as they like, and singular matrices.
    if not is_algebra or dims[-1] < x.dim() - 2:
        values = grown if is_algebra else x.flatten()[torch.randint(x.numel(), grown.shape)]
        return _with_corner(values * _shrinking(grown.shape[: -2 if is_algebra else None], grown), x)
    if dims[-2:] != [x.dim() - 2, x.dim() - 1]:
        return _with_corner(torch.randn_like(grown), x)
    block = grown[..., : x.shape[-2], : x.shape[-1]]
    return _with_corner(torch.diag_embed(2 * _shrinking(grown.shape[:-1], grown[..., 0])), block)


def _shrinking(shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    """Factors somewhat below 1, which broadcast against `like` from its first dimension."""
    return (1 - torch.rand(shape) / 4).reshape(*shape, *[1] * (like.dim() - len(shape))).to(like.dtype)


def _with_corner(whole: torch.Tensor, corner: torch.Tensor) -> torch.Tensor:
    whole[tuple(map(slice, corner.shape))] = corner
    return whole


def _resized(sample: Any, change: _Change, size: int, is_algebra: bool) -> Any:
    def resize(arg: Any) -> Any:
        if isinstance(arg, torch.Size):
            return torch.Size(map(resize, arg))
        if not isinstance(arg, torch.Tensor):
            return size if change.with_integers and type(arg) is int and arg == change.old else arg
        dims = [dim for dim in range(arg.dim()) if arg.shape[dim] == change.old]
        dims = [dim for dim in dims if change.dim in (None, dim, dim - arg.dim())]
        return _grown(arg.detach(), dims, size, is_algebra).requires_grad_(arg.requires_grad)

    new = copy.copy(sample)
    arguments = sample.input, sample.args, sample.kwargs
    new.input, new.args, new.kwargs = tree_map(resize, arguments, is_leaf=lambda arg: isinstance(arg, torch.Size))
    return new


def series(entry: Any, sample: Any, is_leading: bool) -> Iterator[Iterator[Any]]:
    """Ways to resize a sample, each of which gives it at four sizes. The CPU may refuse any of them."""
    is_algebra = bool(_MATRIX_ALGEBRA.fullmatch(entry.name))
    for change in _changes(sample, is_leading):
        for sizes in _sizes_to_try(change.old):
            yield (_resized(sample, change, size, is_algebra) for size in sizes)

"""Decides whether the device's result for a sample is the CPU's."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

#: PyTorch's own default tolerances, as (relative, absolute).
TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.complex64: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
    torch.complex128: (1e-7, 1e-7),
}
#: Where rounding differs, the device may be this many times as far from a float64 result as the CPU is.
ERROR_RATIO = 4


def _from_svd(u: torch.Tensor, s: torch.Tensor, vh: torch.Tensor) -> list[torch.Tensor]:
    rank = s.shape[-1]
    return [s, (u[..., :rank] * s.unsqueeze(-2)) @ vh[..., :rank, :]] if u.numel() and u.any() else [s]


#: Factorisations that are not unique are judged by what they determine.
INVARIANTS: dict[str, Callable[..., Any]] = {
    "linalg.svd": _from_svd,
    "svd": lambda u, s, v: _from_svd(u, s, v.mH),
    "linalg.eigh": lambda w, v: [w, (v * w.unsqueeze(-2)) @ v.mH],
    "linalg.eig": lambda w, v: [w.abs().sort().values, (v * w.unsqueeze(-2)) @ v.inverse()],
    "linalg.eigvals": lambda w: [w.abs().sort().values, w.sum(-1)],
}


#: Ops that do not say which of several equal elements they pick: where `dim` is among their other arguments.
TIES = {"topk": 1, "kthvalue": 1, "mode": 0, "sort": 0}


def pointed_at(name: str, sample: Any, values: torch.Tensor, indices: torch.Tensor) -> list[torch.Tensor]:
    """The values, the elements that the indices select, and whether any index is repeated."""
    position, x = TIES[name], sample.input
    options = dict(zip(["dim", "largest", "sorted"], sample.args[position:])) | sample.kwargs
    if options.get("stable") or x.dim() == 0 or indices.numel() == 0:
        return [values, indices]
    dim = options.get("dim", -1)
    if indices.dim() < x.dim():
        values, indices = values.unsqueeze(dim), indices.unsqueeze(dim)
    if name == "topk" and not options.get("sorted", True):
        values, order = values.sort(dim)
        indices = indices.gather(dim, order)
    return [values, x.gather(dim, indices), (indices.sort(dim).values.diff(dim=dim) == 0).any()]


def widened(tree: Any) -> Any:
    def widen(x: torch.Tensor) -> torch.Tensor:
        return x.to(torch.complex128) if x.is_complex() else x.double() if x.is_floating_point() else x

    return tree_map_only(torch.Tensor, widen, tree)


def same_types(got: Any, want: Any) -> None:
    def describe(tree: Any) -> list[Any]:
        return [(tuple(x.shape), x.dtype) if isinstance(x, torch.Tensor) else type(x) for x in tree_leaves(tree)]

    assert describe(got) == describe(want), f"gave {describe(got)}, not {describe(want)}"


def same_values(got: Any, want: Any, in_float64: Callable[[], Any]) -> None:
    for position, (ours, theirs) in enumerate(zip(tree_leaves(got), tree_leaves(want), strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs), f"gave {ours}, not {theirs}"
            continue
        ours, theirs = ours.detach(), theirs.detach()
        relative, absolute = TOLERANCES.get(theirs.dtype, (0, 0))
        if relative and theirs.numel():
            # A sum is only as exact as its largest terms.
            absolute = max(absolute, relative * _largest(theirs))
        try:
            torch.testing.assert_close(ours, theirs, rtol=relative, atol=absolute, equal_nan=True)
        except AssertionError:
            if not relative or not _as_accurate(ours, theirs, lambda: tree_leaves(in_float64())[position]):  # noqa: B023
                raise


def _largest(x: torch.Tensor) -> float:
    return float(widened(x).abs().nan_to_num(0, 0, 0).max())


def _as_accurate(ours: torch.Tensor, theirs: torch.Tensor, reference: Callable[[], torch.Tensor]) -> bool:
    try:
        exact = reference().detach()
    except Exception:
        return False
    ours, theirs = widened(ours), widened(theirs)
    special = ~(ours.isfinite() & theirs.isfinite())
    if exact.shape != ours.shape or not torch.allclose(ours[special], theirs[special], equal_nan=True):
        return False
    return _largest(ours - exact) <= ERROR_RATIO * _largest(theirs - exact)

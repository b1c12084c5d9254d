"""Runs each op on the CPU as well, from the device's own inputs, and stops at the first that differs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._diagnostics import places
from lazyxla._engine.engine import engine
from lazyxla._engine.modes import CompareWithCpu
from lazyxla._engine.scope import scope
from lazyxla._errors import MismatchError
from lazyxla._frontend import host, storage
from lazyxla._frontend.kernels import own_attention
from lazyxla._frontend.kernels.recurrent import Loop
from lazyxla._ir.nested import flatten
from lazyxla._lowering import schemas
from lazyxla._torch_private import OpOverload, tree_map_only

Result = TypeVar("Result")

#: These have many right answers, such as an eigenvector's sign or the index of a tie. Their unique results, by place.
_UNIQUE_RESULTS = {
    "aten::_linalg_svd": [1],
    "aten::_linalg_eigh": [0],
    "aten::linalg_eig": [],
    "aten::_linalg_eigvals": [],
    "aten::linalg_qr": [],
    **{f"aten::{name}": [0] for name in ("topk", "sort", "kthvalue", "median", "nanmedian", "mode", "_ctc_loss")},
    "aten::_embedding_bag": [0],
    "aten::_embedding_bag_forward_only": [0],
}


def _linear_backward(x: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]) -> tuple[Tensor | None, ...]:
    rows = grad.flatten(0, -2)
    results = grad @ weight, rows.T @ x.flatten(0, -2), rows.sum(0)
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted))


def _recurrence(
    cell: str, gates: Tensor, initial: list[Tensor], weights: list[Tensor], active: Tensor | None, reverse: bool
) -> tuple[list[Tensor]]:
    return (Loop(cell, active, reverse).unrolled([gates, *initial, *weights]),)


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any) -> tuple[Tensor]:
    return (own_attention.Call(*options).unfused(query, key, value, mask),)


#: The device's fused ops have no kernel on the CPU, which does the same work in these steps.
_REFERENCES: dict[str, Callable[..., Any]] = {
    "aten::linear_backward": _linear_backward,
    "lazyxla::attention": _attention,
    "lazyxla::recurrence": _recurrence,
}


@contextlib.contextmanager
def check_ops(tolerance: float | None = None) -> Iterator[None]:
    """Raises `MismatchError`, with the line, at the first op in the block whose result is not the CPU's.

    Every op becomes a program of its own, so this is slow. Random ops, traced functions and the gradients of
    recurrent layers and of an accelerator's attention are not compared.

    Args:
        tolerance: the error allowed, relative to the result's largest finite element. By default it is the square
            root of the dtype's epsilon. Integers must be equal.
    """
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"The tolerance cannot be {tolerance}")
    mode = CompareWithCpu(tolerance)
    engine.modes.turn(mode, True)
    try:
        yield
    finally:
        engine.modes.turn(mode, False)


def compare(
    tolerance: float | None,
    op: OpOverload,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    record: Callable[[], Result],
) -> Result:
    """Records a call, and raises unless its results and what it writes are those of the CPU."""
    bound = schemas.bind(op, args, kwargs)
    if scope.launch_bans or _is_random(op, bound):
        return record()
    with _torch_private.plain_dispatch():
        copies = tree_map_only(Tensor, lambda x: host.download(x) if storage.is_xla(x) else x, bound)
    result = record()
    with _torch_private.plain_dispatch():
        try:
            expected = schemas.call_on("cpu", op, copies, instead=_REFERENCES.get(op.name()))
        except (RuntimeError, IndexError):
            return result  # The CPU has no such kernel, or the values are bad, which the device reports itself.
        written = schemas.written_by(op)
        pairs = [*zip(_listed(result), _listed(expected)), *((bound[name], copies[name]) for name in written)]
        for at in _UNIQUE_RESULTS.get(_torch_private.schema(op).name, range(len(pairs))):
            for ours, theirs in zip(flatten(pairs[at][:1]), flatten(pairs[at][1:])):
                if isinstance(ours, Tensor) and (error := _difference(ours.cpu(), theirs, tolerance)):
                    raise MismatchError(_message(op, bound, at, error))
    return result


def _is_random(op: OpOverload, bound: dict[str, object]) -> bool:
    return bool(bound.get("dropout_p", torch.Tag.nondeterministic_seeded in op.tags))


def _listed(result: object) -> tuple[object, ...]:
    return result if isinstance(result, tuple) else (result,)


def _difference(ours: Tensor, theirs: Tensor, tolerance: float | None) -> str | None:
    allowed = 0.0
    if theirs.numel() and (theirs.is_floating_point() or theirs.is_complex()):
        tolerance = torch.finfo(theirs.dtype).eps ** 0.5 if tolerance is None else tolerance
        # Sums that cancel leave rounding errors far larger than themselves, hence the floor.
        largest = theirs.to(torch.complex128).abs().nan_to_num(0, 0, 0).max().item()
        allowed = tolerance * max(largest, tolerance)
    try:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=allowed, equal_nan=True)
    except AssertionError as error:
        return str(error)
    return None


def _message(op: OpOverload, bound: dict[str, object], at: int, error: str) -> str:
    place = places.current()
    described = tree_map_only(Tensor, lambda x: f"{x.dtype}{list(x.shape)}", bound)
    node = _torch_private.running_backward()
    return (
        f"Result {at} of {op.name()}{f', in {node},' if node else ''} differs from the CPU's, at {place}\n"
        f"    > {place.source if place else ''}\nArguments: {described}\n{error}"
    )

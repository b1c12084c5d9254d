"""What a function takes from outside, for telling whether an earlier trace of it still holds."""

import contextlib
import functools
import types
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch

SCALARS = (bool, int, float, complex, str, bytes, type(None))


def values_of(function: Any) -> Iterator[Any]:
    """Its bound arguments, or its closure, its defaults and the globals that it names."""
    if isinstance(function, functools.partial):
        yield from (function.func, *function.args, *function.keywords.items())
    elif isinstance(function, types.MethodType):
        yield from (function.__func__, function.__self__)
    elif isinstance(function, types.FunctionType):
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It has not been assigned yet.
                yield cell.cell_contents
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        yield from (function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, types.CodeType) else ()


def state_of(function: Any, arguments: Iterable[Any] = ()) -> tuple[Hashable, ...]:
    """Changes if a module in reach changes its mode, or if one of its tensors or a number is replaced by another."""
    state: list[Hashable] = []
    for value in function, *values_of(function), *arguments:
        if isinstance(value, torch.nn.Module):
            state += [*(part.training for part in value.modules()), *map(id, [*value.parameters(), *value.buffers()])]
        elif isinstance(value, torch.Tensor):
            state.append(id(value))
        elif type(value) in SCALARS:
            state.append(repr(value))
    return tuple(state)

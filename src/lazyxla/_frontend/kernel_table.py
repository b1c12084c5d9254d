"""Registers kernels with PyTorch's dispatcher."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lazyxla import _torch_private
from lazyxla._frontend.layout import Symbolic
from lazyxla._lowering.registry import qualify
from lazyxla._torch_private import OpOverload

Function = TypeVar("Function", bound=Callable[..., Any])

DEVICE_KEY, AUTOGRAD_KEY = "PrivateUse1", "AutogradPrivateUse1"

#: The kernel of each op at the device's key.
REGISTERED: dict[str, Callable[..., Any]] = {}

replaceable: dict[tuple[str, str], Callable[..., Any]] = {}

_libraries: dict[str, torch.library.Library] = {}


def _foreign_size(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    raise RuntimeError(f"{op} got a symbolic size that did not come from the xla device")


#: Takes over a call in which a kernel met a dynamic size. `_dynamic` sets it before it makes the first one.
on_symbolic: Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], Any] = _foreign_size


def library(namespace: str) -> torch.library.Library:
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    return _libraries[namespace]


def register(name: str, function: Callable[..., Any], key: str = DEVICE_KEY) -> None:
    name = qualify(name)
    if not _torch_private.is_op(name):
        return  # This version of PyTorch lacks it.
    library(name.partition("::")[0]).impl(name, _torch_private.hide_from_dynamo(function), key)
    if key == DEVICE_KEY:
        REGISTERED[name] = function


def register_replaceable(name: str, function: Callable[..., Any], key: str = DEVICE_KEY) -> None:
    """Registers a kernel that a later call may replace, which the dispatcher itself would warn about."""
    slot = (qualify(name), key)
    if slot not in replaceable:
        register(name, lambda *args, **kwargs: replaceable[slot](*args, **kwargs), key)
    replaceable[slot] = function


def decomposition(*names: str) -> Callable[[Function], Function]:
    """Makes a function the device's kernel for these overloads. It runs below autograd, on every call."""

    def add(function: Function) -> Function:
        for name in names:
            register(name, _for_fixed_sizes(qualify(name), function))
        return function

    return add


def composite(*names: str) -> Callable[[Function], Function]:
    """Replaces PyTorch's decomposition of these CompositeImplicit ops. Autograd sees the ops that it calls."""

    def add(function: Function) -> Function:
        for name in names:
            register_replaceable(name, function, AUTOGRAD_KEY)
            register_replaceable(name, function)
        return function

    return add


def _for_fixed_sizes(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if _torch_private.jit_trace_in_progress():
            # The trace stays on inside `copy_`, `item` and a few more. It would make every size here a tensor.
            with _torch_private.without_jit_trace():
                return kernel(*args, **kwargs)
        try:
            with _torch_private.without_subclass_overrides():
                return function(*args, **kwargs)
        except Symbolic:
            pass
        return on_symbolic(_torch_private.find_op(name), args, kwargs)

    return kernel

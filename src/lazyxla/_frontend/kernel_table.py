"""Declares kernels in the ops' rules, and hands them to PyTorch's dispatcher."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from lazyxla import _torch_private
from lazyxla._frontend.layout import Symbolic
from lazyxla._frontend.op_rules import AUTOGRAD_KEY, DEVICE_KEY, Kernel, rule_of
from lazyxla._frontend.sizes import dispatch
from lazyxla._lowering.registry import qualify

Function = TypeVar("Function", bound=Callable[..., Any])


def declare(name: str, function: Callable[..., Any], key: str = DEVICE_KEY, *, needs_fixed_sizes: bool = False) -> None:
    """Makes `function` the op's kernel under this dispatch key. It takes effect through `register_kernels`."""
    rule = rule_of(name)
    if key in rule.kernels:
        raise ValueError(f"{rule.name} already has a kernel for {key}")
    rule.kernels[key] = Kernel(function, needs_fixed_sizes)


def decomposition(*names: str) -> Callable[[Function], Function]:
    """Makes a function the device's kernel for these overloads. It runs below autograd, on every call."""

    def add(function: Function) -> Function:
        for name in names:
            declare(name, handing_over_dynamic_sizes(name, function))
        return function

    return add


def composite(*names: str) -> Callable[[Function], Function]:
    """Replaces PyTorch's decomposition of these CompositeImplicit ops. Autograd sees the ops that it calls."""

    def add(function: Function) -> Function:
        for name in names:
            for key in AUTOGRAD_KEY, DEVICE_KEY:
                declare(name, function, key, needs_fixed_sizes=True)
        return function

    return add


def handing_over_dynamic_sizes(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as a kernel for the op. If it raises `Symbolic`, the op's forms for dynamic sizes take the call."""
    name = qualify(name)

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
        return dispatch.run(_torch_private.find_op(name), args, kwargs)

    return kernel


@functools.cache
def library(namespace: str) -> torch.library.Library:
    """The owner of lazyxla's kernels for a namespace. PyTorch removes a library's kernels when it dies."""
    return torch.library.Library(namespace, "IMPL")


def register_kernels(names: Iterable[str], owner: torch.library.Library | None = None) -> None:
    """Hands the kernels of these ops to the dispatcher, but for the ops that this version of PyTorch lacks."""
    for name in filter(_torch_private.is_op, names):
        for key, kernel in rule_of(name).kernels.items():
            function = _behind_its_guard(kernel) if kernel.needs_fixed_sizes else kernel.function
            (owner or library(name.partition("::")[0])).impl(name, _torch_private.hide_from_dynamo(function), key)


def register_as_defaults(names: Iterable[str]) -> None:
    """`register_kernels`, for another library's ops, which a user may yet give lowerings of their own."""
    for name in names:
        owner = rule_of(name).owner_of_defaults = torch.library.Library(name.partition("::")[0], "IMPL")
        register_kernels([name], owner)


def _behind_its_guard(kernel: Kernel) -> Callable[..., Any]:
    return lambda *args, **kwargs: (kernel.guard or kernel.function)(*args, **kwargs)

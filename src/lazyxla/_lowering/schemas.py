"""What an op's schema says about its arguments, and which overloads are forms of one another."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from lazyxla import _torch_private
from lazyxla._lowering.registry import LOWERINGS
from lazyxla._torch_private import Argument, OpOverload, Schema, full_name, overload_schemas

#: A schema gives a default dtype by its number, and only ever an integer one.
_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def is_written(argument: Argument) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


@functools.cache
def written_by(op: OpOverload) -> list[str]:
    """The arguments that the op writes, with those that its schema does not admit to."""
    schema = _torch_private.schema(op)
    lowering = LOWERINGS.get(full_name(schema))
    return [argument.name for argument in schema.arguments if is_written(argument)] + [
        *(lowering.mutates if lowering else ())
    ]


def holds_tensors(argument: Argument) -> bool:
    return "Tensor" in str(argument.type)


def holds_numbers(argument: Argument) -> bool:
    """Whether the argument is a `Scalar` or a `float`, or a list of Scalars."""
    return "number" in str(argument.type) or str(argument.type) in ("float", "Optional[float]", "complex")


def default_of(argument: Argument) -> object:
    value = argument.default_value
    if value is not None and "ScalarType" in str(argument.real_type):
        return _DTYPES[value]
    if value is not None and "MemoryFormat" in str(argument.real_type):
        return torch.contiguous_format
    return value


@functools.cache
def _parameters(op: OpOverload) -> tuple[dict[str, object], list[str], list[str]]:
    """Each argument's default, and the names of those passed by position and by keyword."""
    arguments = _torch_private.schema(op).arguments
    names = [[argument.name for argument in arguments if argument.kwarg_only == flag] for flag in (False, True)]
    return {argument.name: default_of(argument) for argument in arguments}, names[0], names[1]


def bind(op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, Any]:
    """Every argument by name, in the schema's order, with the defaults filled in."""
    bound = _parameters(op)[0] | kwargs
    bound.update(zip(bound, args))
    return bound


def call(op: OpOverload, bound: Mapping[str, object], instead: Callable[..., Any] | None = None) -> Any:
    """Calls the op, or a function with its parameters, with the arguments that `bind` gave."""
    _, positional, keywords = _parameters(op)
    return (instead or op)(*[bound[name] for name in positional], **{name: bound[name] for name in keywords})


def call_on(device: str, op: OpOverload, bound: Mapping[str, object], instead: Callable[..., Any] | None = None) -> Any:
    """`call`, for tensors that stand in for the xla device's on "cpu" or "meta". A factory makes its result there."""
    if "device" in bound:
        bound = {**bound, "device": torch.device(device)}
    return call(op, bound, instead)


def decomposes_above_autograd(name: str) -> bool:
    """Whether a device kernel for this op would cost it its gradient."""
    return _torch_private.has_kernel(name, "CompositeImplicitAutograd") and not _torch_private.has_kernel(name, "CPU")


def other_forms(functional: Schema) -> Iterator[str]:
    """The in-place and `out=` overloads of an op that writes none of its arguments."""
    if any(map(is_written, functional.arguments)):
        return
    wanted = _signature(functional.arguments)
    base = functional.name.removesuffix("_functional")
    in_place = base.replace("::__", "::__i") if base.endswith("__") else f"{base}_"
    for form in overload_schemas(in_place):
        if _signature(form.arguments) == wanted and sum(map(is_written, form.arguments)) == len(functional.returns):
            yield full_name(form)
    for form in overload_schemas(functional.name):
        inputs = [argument for argument in form.arguments if not argument.is_out]
        if _signature(inputs) == wanted and len(form.arguments) - len(inputs) == len(functional.returns) > 0:
            yield full_name(form)


def with_generator(op: OpOverload) -> OpOverload | None:
    """The overload of a random op that takes a generator, which may be the op itself."""
    own = _torch_private.schema(op)
    wanted = _signature([argument for argument in own.arguments if argument.name != "generator"])
    for form in overload_schemas(own.name):
        others = [argument for argument in form.arguments if argument.name != "generator"]
        if len(others) < len(form.arguments) and _signature(others) == wanted:
            return _torch_private.find_op(full_name(form))
    return None


def _signature(arguments: list[Argument]) -> list[tuple[str, bool]]:
    return [(str(argument.type), argument.kwarg_only) for argument in arguments]

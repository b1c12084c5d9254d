"""Lets users give their own ops a lowering."""

from collections.abc import Callable
from typing import Any, TypeVar

from lazyxla import _torch_private
from lazyxla._frontend import kernel_table, recorder, size_rules
from lazyxla._frontend.op_rules import DEVICE_KEY, OpRule, rule_of
from lazyxla._lowering import schemas
from lazyxla._lowering.context import Context
from lazyxla._lowering.padding.table import forget_rule
from lazyxla._lowering.registry import LOWERINGS, lowering

Function = TypeVar("Function", bound=Callable[..., object])


def register_lowering(name: str, *, static: tuple[str, ...] = ()) -> Callable[[Function], Function]:
    """Makes a JAX function the xla device's kernel for an op that was defined with `torch.library`.

    The function gets the op's arguments in order, with arrays for tensors, and returns an array or a tuple of
    them. Floats arrive as 0-d arrays, so that a new value compiles nothing, unless `static` names them. The op's
    gradient is whatever was registered with `torch.library.register_autograd`. It replaces lazyxla's own
    lowering of one of torchvision's ops, if it is registered before that op is used.

    Args:
        name: "namespace::op", or "namespace::op.overload".
    """
    if "::" not in name or not _torch_private.is_op(name):
        raise ValueError(f"There is no op {name!r}. Define it with torch.library first, and name it 'namespace::op'.")
    arguments = _torch_private.schema(_torch_private.find_op(name)).arguments
    if unknown := set(static) - {argument.name for argument in arguments}:
        raise ValueError(f"{name} has no argument {', '.join(sorted(unknown))}")
    if any(map(schemas.is_written, arguments)):
        raise ValueError(f"{name} writes to an argument. Give the lowering to a form that returns the new value.")
    rule = rule_of(name)
    if (DEVICE_KEY in rule.kernels and not rule.owner_of_defaults) or schemas.decomposes_above_autograd(name):
        raise ValueError(f"{name} already has a kernel for the xla device, or is written in other ops")

    def register(function: Function) -> Function:
        def lower(ctx: Context, *args: Any) -> Any:
            return function(*args)

        _withdraw_defaults(rule)
        lowering(name, static=static, traced_shapes=True)(lower)
        kernel_table.register_kernels(recorder.declare_recording_kernels(name))
        return function

    return register


def _withdraw_defaults(rule: OpRule) -> None:
    """Takes back lazyxla's lowering of another library's op, and the rules that rest on that lowering."""
    if rule.owner_of_defaults:
        _torch_private.remove_kernels(rule.owner_of_defaults)
        rule.owner_of_defaults = None
        del rule.kernels[DEVICE_KEY]
        LOWERINGS.pop(rule.name, None)
        size_rules.DECLARATIONS.pop(rule.name, None)
        forget_rule(rule.name)

"""The table of lowerings, and the decorator that adds to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Unsupported(Exception):
    """Raised by a lowering for arguments that it cannot get right. The op then runs on the CPU."""


@dataclass(frozen=True)
class Lowering:
    """How one op becomes JAX. The docstring of `lowering` explains the options."""

    function: Callable[..., Any]
    static: tuple[str, ...] = ()
    checked: tuple[str, ...] = ()
    specialized: tuple[str, ...] = ()
    like: tuple[str, ...] = ()
    mutates: tuple[str, ...] = ()
    random: bool = False
    traced_shapes: bool = False
    stoppable: bool = False
    skips_itself: bool = False


LOWERINGS: dict[str, Lowering] = {}


def qualify(name: str) -> str:
    """The name with its namespace, which is "aten" unless it has one."""
    return name if "::" in name else f"aten::{name}"


def lowering(
    *names: str,
    static: tuple[str, ...] = (),
    checked: tuple[str, ...] = (),
    specialized: tuple[str, ...] = (),
    like: tuple[str, ...] = (),
    mutates: tuple[str, ...] = (),
    random: bool = False,
    traced_shapes: bool = False,
    stoppable: bool = False,
    skips_itself: bool = False,
) -> Callable[[Function], Function]:
    """Registers a function as the lowering of these overloads, such as "add.Tensor" or "mm".

    The function gets a `Context` and then every argument of the schema, positionally, defaults filled
    in. Tensors are arrays. `Scalar` and `float` arguments, and Python numbers given for tensors, are
    weakly typed 0-d arrays, so a new value never recompiles. Dtypes are NumPy's; `device`, `layout`,
    `pin_memory`, `memory_format` and `generator` are None; the rest are Python constants.

    It returns one entry for each new tensor that the schema returns, followed by one for each argument
    that it writes. An entry is an array, a list of arrays, or None for "undefined" or "unchanged".
    Results are broadcast and cast to what PyTorch gives. In-place and `out=` overloads of a functional
    op are derived from the schema.

    The options name arguments as the schema does:

    Args:
        static: numbers that arrive as Python constants. Each value has its own program.
        checked: numbers, integers included, that PyTorch must see for each new value, because they can be
            invalid or shape the result. They arrive as 0-d arrays. An integer is compiled in as a constant
            until it is seen to change.
        specialized: numbers such as exponents. They arrive as 0-d arrays, but a small multiple of one half
            is compiled in as a constant until it is seen to change, so that XLA can simplify the op.
        like: tensors that give only their shape and dtype. They arrive as `jax.ShapeDtypeStruct`.
        mutates: tensors that the op writes although its schema does not say so.
        random: the op draws from the device's generator, through `Context.seed`.
        traced_shapes: PyTorch has neither a CPU nor a meta kernel for the op, so its results are
            contiguous tensors of whatever shapes the lowering gives, and `Context.outs` is empty.
        stoppable: the op must know, through `Context.stop`, that a failed check has made its inputs junk.
        skips_itself: if `Context.stop` is set, the op gives back its first argument, or the lists that it writes,
            unchanged whenever `Context.has_failed()`. It is for an op that XLA runs in place, such as a scatter.
            Choosing between the old and the new value after such an op would cost a copy of the old.
    """

    def register(function: Function) -> Function:
        for name in map(qualify, names):
            if name in LOWERINGS:
                raise ValueError(f"{name} already has a lowering")
            LOWERINGS[name] = Lowering(
                function, static, checked, specialized, like, mutates, random, traced_shapes, stoppable, skips_itself
            )
        return function

    return register

"""A call of an op, in the form that a `buffer_rule` takes."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from lazyxla._frontend.sizes import padded
from lazyxla._frontend.sizes.expr import Dim
from lazyxla._frontend.sizes.padded import NoRule, Padded
from lazyxla._frontend.sizes.rule_table import rule_name
from lazyxla._ir.nested import map_to_lists
from lazyxla._lowering import schemas
from lazyxla._torch_private import OpOverload

#: What a rule returns. A result of fixed size may be a plain tensor.
Result: TypeAlias = "Padded | Tensor | tuple[Result, ...] | None"


class PaddedCall(dict[str, Any]):
    """An op's arguments by name, with a `Padded` for each tensor: `call["self"].shape`, or `call["dim"]`."""

    def __init__(self, op: OpOverload, bound: dict[str, object]) -> None:
        self.op, self.name = op, rule_name(op)
        super().__init__(zip(bound, map_to_lists(_as_padded, bound.values())))

    def tensors(self) -> dict[str, Padded]:
        return {name: value for name, value in self.items() if type(value) is Padded}

    def run(self, /, **changes: object) -> Any:
        """Runs the op on the whole buffers, with `changes` in place of its own arguments, and returns its buffers."""
        bound = self | changes
        return schemas.call(self.op, dict(zip(bound, map_to_lists(_as_buffer, bound.values()))))

    def run_as(self, shape: Sequence[Dim], /, **changes: object) -> Result:
        """`run`, for an op whose results all have the real sizes `shape`."""
        results = self.run(**changes)
        if isinstance(results, Tensor):
            return padded.from_buffer(results, shape)
        return tuple(padded.from_buffer(result, shape) for result in results)


def _as_padded(value: object) -> object:
    if not isinstance(value, Tensor) or (value.is_cpu and value.dim() == 0):
        return value
    found = padded.read(value)
    if found.layout.numel == 0 and 0 not in found.shape:
        raise NoRule
    return found


def _as_buffer(value: object) -> object:
    return value.to_buffer() if type(value) is Padded else value

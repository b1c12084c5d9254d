"""XLA's optimization barrier, on tensors of fixed or dynamic size."""

from collections.abc import Sequence

from torch import Tensor

from lazyxla._frontend.sizes import padded
from lazyxla._ir import tape
from lazyxla._ir.node import intern


def optimization_barrier_(tensors: Sequence[Tensor]) -> None:
    """Keeps XLA from moving work across this point, or merging work on its two sides, for these tensors."""
    values = list(map(padded.read, tensors))
    specs = tuple(value.layout.spec for value in values)
    op = intern("xla::optimization_barrier", (specs,), specs)
    for tensor, value, node in zip(tensors, values, tape.record_all(op, [x.node for x in values]) if values else ()):
        padded.write(tensor, value._replace(node=node))

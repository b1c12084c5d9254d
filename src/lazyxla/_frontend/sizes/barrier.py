"""XLA's optimization barrier, on tensors of fixed or dynamic size."""

from collections.abc import Sequence

from torch import Tensor

from lazyxla._engine import calls
from lazyxla._frontend.sizes import padded


def optimization_barrier_(tensors: Sequence[Tensor]) -> None:
    """Keeps XLA from moving work across this point, or merging work on its two sides, for these tensors."""
    values = list(map(padded.read, tensors))
    args, results = [[value.node for value in values]], [value.layout.leaf_op for value in values]
    nodes = calls.record_call("xla::optimization_barrier", args, results) if values else []
    for tensor, value, node in zip(tensors, values, nodes):
        padded.write(tensor, value._replace(node=node))

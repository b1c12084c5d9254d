"""Looks at the graph behind tensors, without running it."""

from collections.abc import Sequence

import torch

from lazyxla._backend.program import Program
from lazyxla._engine import executor
from lazyxla._frontend import storage
from lazyxla._frontend.sizes import padded
from lazyxla._ir import tape, text
from lazyxla._ir.cut import Cut
from lazyxla._ir.subgraph import needed_by


def is_pending(tensor: torch.Tensor) -> bool:
    node = storage.contents(tensor)[0] if storage.is_xla(tensor) else None
    return node is not None and node.value is None


def graph_text(tensors: Sequence[torch.Tensor]) -> str:
    roots = [padded.read(tensor).node for tensor in tensors]
    with executor.lock:
        return text.render(roots, {node: tensor.shape for node, tensor in zip(roots, tensors)})


def program_of(tensors: Sequence[torch.Tensor] | None) -> Program:
    """The program that would compute these tensors, or everything pending."""
    with executor.lock:
        if tensors is None:
            cut = Cut(tape.pending())
            return Program(cut, {}, cut.outputs)
        values = [padded.read(tensor) for tensor in tensors]
        # An op for each, so that a tensor which is already computed is a result too.
        roots = [storage.convert(value.node, value.layout) for value in values]
        cut = Cut(needed_by(roots, tape.pending(), to_run=True))
        return Program(cut, {}, list(map(cut.nodes.index, roots)))

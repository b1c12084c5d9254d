"""Looks at the graph behind tensors, without running it."""

from collections.abc import Sequence

import torch

from lazyxla._backend.program import Program
from lazyxla._engine.engine import engine
from lazyxla._frontend import storage
from lazyxla._frontend.sizes import padded
from lazyxla._frontend.slot import slot_of
from lazyxla._ir import text


def is_pending(tensor: torch.Tensor) -> bool:
    """Whether reading the tensor would launch a program."""
    node = slot_of(tensor).node if storage.is_xla(tensor) else None
    return node is not None and node.result is None


def graph_text(tensors: Sequence[torch.Tensor]) -> str:
    """The pending ops behind these tensors, one to a line."""
    roots = [padded.read(tensor).node for tensor in tensors]
    with engine.lock:
        cut = engine.look_at(roots)
    return text.render(cut.graph, cut.numbers, {at: x.shape for at, x in zip(cut.graph.outputs, tensors)})


def program_of(tensors: Sequence[torch.Tensor] | None) -> Program:
    """The program that would compute these tensors, or everything pending."""
    with engine.lock:
        values = None if tensors is None else list(map(padded.read, tensors))
        # An op for each, so that a tensor which is already computed is a result too.
        roots = None if values is None else [storage.convert(value.node, value.layout) for value in values]
        graph = engine.look_at(roots).graph
    return Program(graph, engine.options(), constants={}, donors={})

"""Looks at the graph behind tensors, without running it."""

from collections.abc import Sequence

import torch

from lazyxla._device import storage
from lazyxla._dynamic import padded
from lazyxla._graph import text
from lazyxla._runtime import executor


def is_pending(tensor: torch.Tensor) -> bool:
    node = storage.contents(tensor)[0] if storage.is_xla(tensor) else None
    return node is not None and node.value is None


def graph_text(tensors: Sequence[torch.Tensor]) -> str:
    roots = [padded.read(tensor).node for tensor in tensors]
    with executor.lock:
        return text.render(roots, {node: tensor.shape for node, tensor in zip(roots, tensors)})

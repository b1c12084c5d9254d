"""What PyTorch's "openxla" backend for `torch.compile` calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazyxla._staging import regions


def extract_compiled_graph(graph: torch.fx.GraphModule, args: Sequence[Any]) -> Callable[..., Any]:
    """The graph as a function that joins the pending step. It is traced when called, so `args` cannot matter."""
    return regions.compile_graph(graph)

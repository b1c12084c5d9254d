"""What PyTorch's "openxla" backend for `torch.compile` calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def extract_compiled_graph(graph: torch.fx.GraphModule, args: Sequence[Any]) -> Callable[..., Any]:
    """The graph itself, whose ops join the pending step like any others. So the example `args` cannot matter."""
    return graph

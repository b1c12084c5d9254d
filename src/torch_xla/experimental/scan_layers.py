"""A stack of equal layers, compiled once."""

from collections.abc import Iterable
from typing import Any

import torch

import lazyxla


def scan_layers(
    layers: Iterable[torch.nn.Module], input_data: Any, partition_fn: object = None, is_layer_pure: bool = False
) -> Any:
    """`lazyxla.scan_layers`. `partition_fn` cannot matter, because the gradient always computes each layer again."""
    return lazyxla.scan_layers(layers, input_data, pure=is_layer_pure)

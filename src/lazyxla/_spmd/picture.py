"""Draws which devices hold which part of a tensor."""

import math
import re

import numpy as np
from torch import Tensor

from lazyxla._backend import platform
from lazyxla._spmd import mesh, tensors

_TILED = re.compile(r"\{devices=\[([\d,]+)\]([\d,]+)( last_tile_dim_replicate)?\}")


def visualize_sharding(sharding: str) -> str:
    """Prints and returns a table for XLA's text of a sharding. Its columns are the last dimension's tiles."""
    if found := _TILED.fullmatch(sharding):
        shape, devices = (list(map(int, found[group].split(","))) for group in (1, 2))
        tiles = shape[:-1] if found[3] else shape
    elif sharding in ("", "{replicated}"):
        tiles, devices = [1], list(range(mesh.device_count()))
    else:
        raise ValueError(f"Expected a sharding such as '{{devices=[2,2]0,1,2,3}}', but got {sharding!r}")
    grid = np.reshape(devices, (math.prod(tiles[:-1]), tiles[-1], -1)).tolist()
    cells = [[f"{platform.name().upper()} {', '.join(map(str, held))}" for held in row] for row in grid]
    width = max(len(cell) for row in cells for cell in row) + 2
    rule = "+" + ("-" * width + "+") * tiles[-1]
    table = rule + "".join(f"\n|{'|'.join(cell.center(width) for cell in row)}|\n{rule}" for row in cells)
    print(table)
    return table


def visualize_tensor_sharding(t: Tensor) -> str:
    """Prints and returns a table of the devices that hold each part of the tensor."""
    return visualize_sharding(tensors.sharding_text(t))

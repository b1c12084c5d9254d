"""Foreach ops whose weights come in a CPU tensor, which is a list of numbers in all but name."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lazyxla._frontend.kernel_table import decomposition


def with_listed_weights(op: Any, x: list[Tensor], y: list[Tensor], z: list[Tensor], weights: Tensor) -> Any:
    return op.ScalarList(x, y, z, weights.tolist())


for name in ("_foreach_addcdiv", "_foreach_addcdiv_", "_foreach_addcmul", "_foreach_addcmul_"):
    decomposition(f"{name}.Tensor")(partial(with_listed_weights, getattr(torch.ops.aten, name)))

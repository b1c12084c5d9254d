"""The private names of `torch.func`, and of the older `vmap` that `is_grads_batched` and `vectorize` use."""

from collections.abc import Callable

import torch

#: A kernel under one of these dispatch keys is called only under a transform, and ahead of that transform.
KEYS = ("FuncTorchDynamicLayerFrontMode", "Batched")

is_batched_by_autograd: Callable[[torch.Tensor], bool] = torch._C._functorch.is_legacy_batchedtensor

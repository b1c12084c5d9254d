"""Keeps a step of PyTorch's FSDP from holding all the whole parameters at once.

FSDP counts on its ops running in the order of the calls. XLA runs them as soon as their operands are ready, and a
shard is ready from the start of the step.
"""

from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._containers import tensors_in
from lazyxla._distributed import chain
from lazyxla._frontend import kernel_table, storage
from lazyxla._frontend.op_rules import AUTOGRAD_KEY
from lazyxla._install.change import Wrap
from lazyxla._torch_private import distributed as private


@_torch_private.hide_from_dynamo
def _gather_after_the_input(original: Callable[..., object], *args: object) -> object:
    """For what FSDP does before a module's `forward`. The module's `args` and `kwargs` come last."""
    inputs = (x for x in tensors_in(args[-2:]) if type(x) in storage.PLAIN_TYPES and storage.is_xla(x) and x.numel())
    first = next(inputs, None)
    # One element has the same shape whatever the batch's is.
    with chain.after([] if first is None else [first.detach()[(0,) * first.dim()]]):
        return original(*args)


def _shards_end_to_end(shards: Sequence[Tensor], whole: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    """PyTorch's kernel writes them into `whole`, which XLA would do for every layer at once."""
    return torch.cat([shard.to(whole.device, whole.dtype) for shard in shards]), whole


def pace_fsdp1(_: ModuleType) -> None:
    Wrap(_gather_after_the_input, private.BEFORE_FORWARD_OF_FSDP1)()


def pace_fsdp2(_: ModuleType) -> None:
    Wrap(_gather_after_the_input, private.BEFORE_FORWARD_OF_FSDP2)()
    kernel_table.library("fsdp").impl("all_gather_copy_in", _shards_end_to_end, AUTOGRAD_KEY)

"""The private names of `flex_attention`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward

FORWARD, BACKWARD = flex_attention, flex_attention_backward
#: The function of `torch.nn.attention.flex_attention` that has a list of the devices which it serves.
VALIDATE_DEVICE = "_validate_device"


class Blocks(NamedTuple):
    """For each row of blocks, how many are listed, and their columns."""

    counts: Tensor
    columns: Tensor


class BlockMask(NamedTuple):
    #: The blocks in which `mask_mod` decides.
    partial: Blocks
    #: The blocks that are attended to throughout.
    full: Blocks | None
    height: int
    width: int
    mask_mod: Callable[..., Tensor]


def block_mask_from(fields: tuple[Any, ...]) -> BlockMask:
    """From `BlockMask.as_tuple()`, in whose middle each release has other fields."""
    full = None if fields[4] is None else Blocks(*fields[4:6])
    return BlockMask(Blocks(*fields[2:4]), full, *fields[-3:])


def indexing_under_vmap() -> AbstractContextManager[object]:
    """Lets a function of single positions write `table[i]`, which would read `i`."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def safe_softmax(scores: Tensor) -> Tensor:
    """Along the last dimension, with zeros for a row that is masked throughout."""
    return torch._safe_softmax(scores, -1)


def implement_autocast(kernel: Callable[..., object]) -> None:
    """Newer releases have a kernel of their own."""
    if (key := torch._C._dispatch_key_parse("AutocastPrivateUse1")) not in FORWARD.py_kernels:
        FORWARD.py_impl(key)(kernel)

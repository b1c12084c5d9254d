"""The programs that `make h100` previews. Each of the cases named on the command line launches one program."""

import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazyxla

BF16 = torch.bfloat16


def given(*shape, dtype=BF16, requires_grad=True):
    """An input of the program. `empty` takes no memory on the host either."""
    return torch.empty(shape, dtype=dtype).to("xla").requires_grad_(requires_grad)


def both_passes(output, inputs):
    gradients = torch.autograd.grad(output, inputs, given(*output.shape, dtype=output.dtype, requires_grad=False))
    return output, gradients


def attention(length=2048, dtype=BF16, key_heads=16, mask=None, **options):
    inputs = [given(8, heads, length, 64, dtype=dtype) for heads in (16, key_heads, key_heads)]
    if mask:
        options["attn_mask"] = given(*mask, dtype=torch.bool, requires_grad=False)
    output = F.scaled_dot_product_attention(*inputs, is_causal=not mask, enable_gqa=key_heads != 16, **options)
    return both_passes(output, inputs)


def blocks(call=lambda block, x: block(x)):
    with torch.device("meta"):
        model = nn.Sequential(
            *(nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)) for _ in range(8))
        )
    model = model.to(BF16).to_empty(device="cpu").to("xla")
    x = first = given(32768, 1024)
    for block in model:
        x = x + call(block, x)
    x.float().square().mean().backward()
    return first, model


def convolution():
    inputs = given(64, 128, 56, 56), given(128, 128, 3, 3), given(128)
    return both_passes(F.conv2d(*inputs, padding=1), inputs)


def all_reduces():
    return [lazyxla.distributed.all_reduce(given(1024, 1024 + more, requires_grad=False)) for more in range(4)]


def attention_cases(length):
    variants = {
        "dropout": {"dropout_p": 0.1},
        "full mask": {"mask": (8, 1, length, length)},
        "key mask": {"mask": (8, 1, 1, length)},
        "4 key heads": {"key_heads": 4},
        "float32": {"dtype": torch.float32},
    }
    suffix = "" if length == 2048 else f", length {length:,}"
    return {f"attention, {name}{suffix}": partial(attention, length, **options) for name, options in variants.items()}


_VARIANTS = attention_cases(2048) | attention_cases(8192)
CASES = {
    "attention": attention,
    "attention, length 8,192": partial(attention, 8192),
    **_VARIANTS,
    "blocks": blocks,
    "blocks, checkpoint": partial(blocks, partial(checkpoint, use_reentrant=False)),
    "blocks, reentrant checkpoint": partial(blocks, partial(checkpoint, use_reentrant=True)),
    "convolution": convolution,
    "all-reduces": all_reduces,
}
#: The most temporary memory that a case may take, in MiB.
LIMITS = {
    "attention": 256,
    "attention, length 8,192": 256,
    **dict.fromkeys(_VARIANTS, 1024),
    "blocks": 4700,
    "blocks, checkpoint": 1900,
    "blocks, reentrant checkpoint": 1900,
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        results = CASES[name]()
        lazyxla.sync()
        del results

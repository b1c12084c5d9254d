"""The three transforms that all of `torch.fft` and `torch.stft` come down to."""

from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.axes import is_symbolic
from lazyxla._lowering.context import Context
from lazyxla._lowering.registry import Unsupported, lowering

#: PyTorch's `normalization` divides by 1, by the root of the size or by the size, whatever the direction.
_FORWARD_NORMS: tuple[Literal["backward", "ortho", "forward"], ...] = ("backward", "ortho", "forward")
_INVERSE_NORMS = _FORWARD_NORMS[::-1]
#: The most axes that XLA transforms at once.
_MAX_AXES = 3


def _check_lengths(*lengths: int) -> None:
    if is_symbolic(*lengths):
        raise Unsupported("the length of a transform must be fixed")


@lowering("_fft_c2c")
def complex_to_complex(ctx: Context, x: Array, dims: Sequence[int], normalization: int, forward: bool) -> Array:
    transform, norms = (jnp.fft.fftn, _FORWARD_NORMS) if forward else (jnp.fft.ifftn, _INVERSE_NORMS)
    axes = sorted(dim % x.ndim for dim in dims)
    _check_lengths(*(x.shape[axis] for axis in axes))
    for first in range(0, len(axes), _MAX_AXES):
        x = transform(x, axes=axes[first : first + _MAX_AXES], norm=norms[normalization])
    return x


@lowering("_fft_r2c")
def real_to_complex(ctx: Context, x: Array, dims: Sequence[int], normalization: int, onesided: bool) -> Array:
    _check_lengths(x.shape[dims[-1]])
    if onesided:
        x, dims = jnp.fft.rfft(x, axis=dims[-1], norm=_FORWARD_NORMS[normalization]), dims[:-1]
    return complex_to_complex(ctx, x, dims, normalization, True)


@lowering("_fft_c2r")
def complex_to_real(ctx: Context, x: Array, dims: Sequence[int], normalization: int, last_size: int) -> Array:
    _check_lengths(last_size)
    x = complex_to_complex(ctx, x, dims[:-1], normalization, False)
    return jnp.fft.irfft(x, last_size, dims[-1], _INVERSE_NORMS[normalization])

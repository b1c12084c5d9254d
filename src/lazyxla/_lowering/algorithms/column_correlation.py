"""Convolutions whose weights outweigh their images, as in the last layers of a network."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms import sliding
from lazyxla._lowering.algorithms.correlation import Correlation, as_kernel, as_weight
from lazyxla._lowering.algorithms.products import product
from lazyxla._lowering.axes import Ints, as_rows
from lazyxla._lowering.context import Context
from lazyxla._lowering.fusion import unfused

#: Up to this many windows for each output channel, moving the images costs less than transposing the weights.
_WINDOWS_AN_OUTPUT = 4


@dataclass(frozen=True)
class ColumnCorrelation(Correlation):
    """The weights are multiplied as PyTorch stores them, and the channels and the batch of the images change places.

    Operands may be bfloat16. The results are in the dtype that PyTorch accumulates in.
    """

    ctx: Context

    @staticmethod
    def suits(ctx: Context, weight: Ints, output: Ints) -> bool:
        """For a convolution of one group, with PyTorch's shapes of the weight and the output."""
        (outputs, inputs, *taps), (batch, _, *space) = weight, output
        # A batch that is divided among devices must stay the leading axis.
        if ctx.options.is_partitioned or inputs < sliding.FEW_CHANNELS or not 1 < math.prod(taps) <= sliding.MAX_TERMS:
            return False
        # The loops run along the batch, so they are slower for a smaller one.
        return batch * math.prod(space) <= outputs * min(batch, _WINDOWS_AN_OUTPUT)

    def output(self, x: Array, kernel: Array) -> Array:
        slides = self.slides(x.shape[1:-1])
        y = product(self.ctx, "oi,ir->or", lax.collapse(as_weight(kernel), 1), sliding.columns(self.ctx, x, slides))
        return self._swapped(y.reshape(len(y), *(slide.windows for slide in slides), len(x)))

    def input(self, y: Array, kernel: Array, space: Ints) -> Array:
        rows = product(self.ctx, "ro,oi->ri", as_rows(jnp.moveaxis(y, 0, -2)), lax.collapse(as_weight(kernel), 1))
        return self._swapped(sliding.added_columns(self.ctx, self._swapped(rows), self.slides(space, y.shape[1:-1])))

    def kernel(self, x: Array, y: Array) -> Array:
        columns = sliding.columns(self.ctx, x, self.slides(x.shape[1:-1], y.shape[1:-1]))
        filters = product(self.ctx, "or,ir->oi", lax.collapse(self._swapped(y), 1), columns)
        return as_kernel(filters.reshape(len(filters), -1, *self.taps))

    def _swapped(self, x: Array) -> Array:
        return unfused(self.ctx, lambda x: x.swapaxes(0, -1), x, sliding.COST * x.size)

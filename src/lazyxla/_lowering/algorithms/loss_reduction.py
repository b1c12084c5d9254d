"""The `reduction` argument that every loss takes."""

from jax import Array

from lazyxla._lowering.dtypes import widen

#: ATen's numbers for "none", "mean" and "sum".
NONE, MEAN, SUM = range(3)


def reduce_losses(losses: Array, reduction: int) -> Array:
    if reduction == NONE:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()


def grad_per_loss(grad: Array, count: int | Array, reduction: int) -> Array:
    """The gradient of each of `count` losses, given that of their reduction."""
    return widen(grad) / count if reduction == MEAN else widen(grad)

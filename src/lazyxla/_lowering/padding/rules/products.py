"""Products, which zero the padding of both operands along what they sum, since NaN times zero is NaN."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.ops import grouped_products
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import real


def _summing(left: list[int], right: list[int], factors: tuple[str, str]) -> Callable[[PaddedCall], Array]:
    """The rule of a product that sums these axes of the arguments that are named in `factors`."""

    def rule(call: PaddedCall) -> Array:
        return call.masked(0, factors[0], along=left).masked(0, factors[1], along=right).run()

    return rule


padding_rule("mm", "bmm", "_int_mm", "_foreach_mm")(_summing([-1], [-2], ("self", "mat2")))
padding_rule("addmm", "_addmm_activation")(_summing([-1], [-2], ("mat1", "mat2")))
padding_rule("baddbmm")(_summing([-1], [-2], ("batch1", "batch2")))
padding_rule("addbmm")(_summing([0, 2], [0, 1], ("batch1", "batch2")))
padding_rule("mv")(_summing([-1], [0], ("self", "vec")))
padding_rule("addmv")(_summing([-1], [0], ("mat", "vec")))
padding_rule("dot")(_summing([0], [0], ("self", "tensor")))
padding_rule("vdot")(_summing([0], [0], ("self", "other")))
padding_rule("addr")(_summing([], [], ("vec1", "vec2")))
padding_rule("linear")(_summing([-1], [-1], ("input", "weight")))


@padding_rule("linear_backward", "_trilinear", "_weight_norm_interface", "_weight_norm_interface_backward")
def on_zeroed_padding(call: PaddedCall) -> Any:
    return call.masked(0).run()


@padding_rule("_grouped_mm")
def grouped_mm(call: PaddedCall) -> Array:
    """No group reaches into the padding of the dimension that the offsets divide, so that needs no mask."""
    a, b, offsets = call["self"], call["mat2"], call["offs"]
    if 3 in (a.ndim, b.ndim):
        call = call.masked(0, "self", along=[-1]).masked(0, "mat2", along=[-2])
    if offsets is None:
        return call.run()
    ends = offsets.masked(0).array  # A group that ends before it starts is empty.
    rows = real(a.shape[0] if b.ndim == 3 else b.shape[1] if a.ndim == 3 else b.shape[0])
    if a.shape[-1] != b.shape[-2]:
        rows = jnp.minimum(real(a.shape[1]), rows)
        grouped_products.check_depth(call.ctx, ends, rows)
    return call.run(offs=grouped_products.group_ends(ends, cast(rows, ends.dtype)))

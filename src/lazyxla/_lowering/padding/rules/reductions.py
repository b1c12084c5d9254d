"""Reductions, which fill the padding with their identity, and softmax."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from lazyxla._lowering.axes import reduced_axes
from lazyxla._lowering.dtypes import cast, is_float, is_inexact
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.moving import among_real
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Padded, highest, lowest
from lazyxla._lowering.registry import Unsupported


def _axes(call: PaddedCall) -> tuple[int, ...]:
    # Unlike the other reductions, `any` and `all` reduce nothing over an empty list.
    if call.name in ("any", "all") and call.get("dim") == []:
        return ()
    return reduced_axes(call.args[0].array, call.get("dim"))


def _filling_with(fill: Callable[[np.dtype], ArrayLike]) -> Callable[[PaddedCall], Any]:
    def rule(call: PaddedCall) -> Any:
        x, axes = call["self"], _axes(call)
        return call.run(self=x.masked(fill(x.dtype), axes) if x.dynamic_axes(axes) else x)

    return rule


padding_rule("sum", "nansum", "any", "count_nonzero", "_is_any_true", "hash_tensor")(_filling_with(lambda dtype: 0))
padding_rule("prod", "all", "_is_all_true")(_filling_with(lambda dtype: 1))
# Among equals the first wins, and the padding comes last.
padding_rule("amax", "max")(_filling_with(lowest))
padding_rule("amin", "min")(_filling_with(highest))


@padding_rule("argmax", "argmin")
def position_of_extreme(call: PaddedCall) -> Array:
    x, position = call["self"], _filling_with(lowest if call.name == "argmax" else highest)(call)
    return among_real(position, x.shape, x.array.shape) if call["dim"] is None else position


@padding_rule("aminmax", "_aminmax")
def both_extremes(call: PaddedCall) -> Any:
    return call.run(self=call["self"].repeating_first(_axes(call)))


@padding_rule("trace", "renorm")
def on_zeroed_padding(call: PaddedCall) -> Array:
    return call.masked(0).run()


@padding_rule("logsumexp")
def logsumexp(call: PaddedCall) -> Array:
    x = call["self"]
    x = x if is_inexact(x.dtype) else Padded(cast(x.array, call.out.dtype), x.shape)
    return call.run(self=x.masked(-math.inf, _axes(call)))


@padding_rule("mean", "var", "std", "var_mean", "std_mean")
def moments(call: PaddedCall) -> Any:
    return call.with_context(counted=call["self"].counted(_axes(call))).run()


def _neutral_in_norm(call: PaddedCall) -> float:
    order = call["ord" if "ord" in call else "p"]
    if order == 0 and call.name.endswith("powsum"):
        raise Unsupported("every number's power of 0 adds to the sum")
    return math.inf if order is not None and order < 0 else 0


@padding_rule("linalg_vector_norm", "linalg__powsum", "norm")
def norm(call: PaddedCall) -> Array:
    return call.masked(_neutral_in_norm(call), along=_axes(call)).run()


@padding_rule("_foreach_norm", "_foreach_powsum")
def norms_of_list(call: PaddedCall) -> Any:
    return call.masked(_neutral_in_norm(call)).run()


@padding_rule("_foreach_max")
def maxima_of_list(call: PaddedCall) -> Any:
    return call.with_each(lambda x: x.masked(lowest(x.dtype))).run()


@padding_rule("_softmax", "_log_softmax", "_safe_softmax")
def softmax(call: PaddedCall) -> Array:
    x = call["self"]
    x = x if is_float(x.dtype) else Padded(cast(x.array, call.out.dtype), x.shape)
    return call.run(self=x.masked(-math.inf, [call["dim"]]))


@padding_rule("_softmax_backward_data", "_log_softmax_backward_data")
def softmax_backward(call: PaddedCall) -> Array:
    return call.masked(0, along=[call["dim"]]).run()

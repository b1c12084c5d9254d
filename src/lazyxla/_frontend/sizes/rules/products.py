"""Matrix products, and ops that treat each entry of a batch alone."""

import functools
from collections.abc import Callable

from torch import Tensor

from lazyxla._frontend.sizes import padded
from lazyxla._frontend.sizes.expr import Dim, bound
from lazyxla._frontend.sizes.padded import NoRule, Padded
from lazyxla._frontend.sizes.padded_call import PaddedCall, Result
from lazyxla._frontend.sizes.rule_table import buffer_rule
from lazyxla._frontend.sizes.shape_checks import aligned_with, require_fixed, unify, unify_shapes, with_size, wrap_dim
from lazyxla._frontend.sizes.sym_node import dims

_EQUATIONS = {
    ("mm", "addmm"): "ij,jk->ik",
    ("bmm", "baddbmm"): "bij,bjk->bik",
    ("addbmm",): "bij,bjk->ik",
    ("mv", "addmv"): "ij,j->i",
    ("dot", "vdot"): "i,i->",
    ("addr",): "i,j->ij",
}


def _contraction(equation: str) -> Callable[[PaddedCall], Result]:
    inputs, output = equation.split("->")

    def contract(call: PaddedCall) -> Result:
        operands = call.tensors()
        factors = dict(zip(list(operands)[-2:], inputs.split(",")))
        sizes: dict[str, Dim] = {}
        for name, letters in factors.items():
            if operands[name].rank != len(letters):
                raise NoRule
            for letter, size in zip(letters, operands[name].shape):
                sizes[letter] = unify(sizes.get(letter, size), size)
        shape = [sizes[letter] for letter in output]
        for name, x in operands.items():
            if name in factors:
                # Both sides, because NaN times zero is NaN.
                summed = [dim for dim, letter in enumerate(factors[name]) if letter not in output]
                operands[name] = x.resized([sizes[letter] for letter in factors[name]]).masked(0, summed)
            else:
                operands[name] = aligned_with(x, shape)
        return call.run_as(shape, **operands)

    return contract


for _names, _equation in _EQUATIONS.items():
    buffer_rule(*_names)(_contraction(_equation))


def _for_each_entry(call: PaddedCall, names: tuple[str, ...], leading: int, sums_batch: bool = False) -> Result:
    """Runs an op whose arguments `names` share their `leading` dimensions as a batch. Nothing else may be dynamic.

    A gradient `sums_batch` for its weights. Its padding is then zeroed, and only its first result has a batch.
    """
    operands = call.tensors()
    for name, x in operands.items():
        require_fixed(x.shape[leading if name in names else 0 :])
    batch = functools.reduce(unify_shapes, [x.shape[:leading] for name, x in operands.items() if name in names])
    for name in names:
        if name in operands:
            x = operands[name].resized((*batch, *operands[name].shape[leading:]))
            operands[name] = x.masked(0) if sums_batch or name == "indices" else x
    # Group norm is told the size of its batch.
    results = call.run(**operands, N=bound(batch[0])) if "N" in call else call.run(**operands)

    def with_batch(x: Tensor | None) -> Padded | None:
        return None if x is None else padded.from_buffer(x, (*batch, *x.shape[len(batch) :]))

    if not isinstance(results, tuple):
        return with_batch(results)
    return (with_batch(results[0]), *results[1:]) if sums_batch else tuple(map(with_batch, results))


@buffer_rule("linear")
def linear(call: PaddedCall) -> Result:
    return _for_each_entry(call, ("input",), call["input"].rank - 1)


@buffer_rule("linear_backward")
def linear_backward(call: PaddedCall) -> Result:
    return _for_each_entry(call, ("grad_output", "self"), call["self"].rank - 1, sums_batch=True)


@buffer_rule("convolution", "_convolution", "convolution_backward")
def convolution(call: PaddedCall) -> Result:
    return _for_each_entry(call, ("grad_output", "input"), 1, sums_batch="grad_output" in call)


def _on_images(spatial: int) -> Callable[[PaddedCall], Result]:
    return lambda call: _for_each_entry(call, ("grad_output", "self", "indices"), call["self"].rank - spatial)


for _n in (2, 3):
    _pools = (f"max_pool{_n}d_with_indices", f"avg_pool{_n}d", f"_adaptive_avg_pool{_n}d", f"adaptive_max_pool{_n}d")
    buffer_rule(*_pools, *(f"{name}_backward" for name in _pools))(_on_images(_n))
for _n in (1, 2, 3):
    _pads = (f"reflection_pad{_n}d", f"replication_pad{_n}d")
    buffer_rule(*_pads, *(f"{name}_backward" for name in _pads))(_on_images(_n))


@buffer_rule("native_layer_norm", "native_layer_norm_backward")
def layer_norm(call: PaddedCall) -> Result:
    leading = call["input"].rank - len(call["normalized_shape"])
    return _for_each_entry(call, ("grad_out", "input", "mean", "rstd"), leading, sums_batch="grad_out" in call)


@buffer_rule("native_group_norm", "native_group_norm_backward")
def group_norm(call: PaddedCall) -> Result:
    require_fixed(dims([call["C"], call["HxW"]]))
    return _for_each_entry(call, ("grad_out", "input", "mean", "rstd"), 1, sums_batch="grad_out" in call)


@buffer_rule("glu", "glu_backward")
def glu(call: PaddedCall) -> Result:
    x = call["self"]
    dim = wrap_dim(call["dim"], x.rank)
    require_fixed(x.shape[dim : dim + 1])
    half = with_size(x.shape, dim, x.shape[dim] // 2)
    if "grad_output" not in call:
        return call.run_as(half)
    return call.run_as(x.shape, grad_output=aligned_with(call["grad_output"], half))

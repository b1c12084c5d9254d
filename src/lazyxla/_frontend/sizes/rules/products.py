"""Matrix products, and ops that treat each entry of a batch alone."""

from collections.abc import Callable
from typing import Any

from lazyxla._frontend.sizes import padded, shapes
from lazyxla._frontend.sizes.expr import Dim, bound
from lazyxla._frontend.sizes.padded import NoRule, Padded
from lazyxla._frontend.sizes.registry import Call, rule
from lazyxla._frontend.sizes.sym_node import dims

_EQUATIONS = {
    ("mm", "addmm"): "ij,jk->ik",
    ("bmm", "baddbmm"): "bij,bjk->bik",
    ("addbmm",): "bij,bjk->ik",
    ("mv", "addmv"): "ij,j->i",
    ("dot", "vdot"): "i,i->",
    ("addr",): "i,j->ij",
}


def _contraction(equation: str) -> Callable[[Call], Padded]:
    inputs, output = equation.split("->")

    def contract(call: Call) -> Padded:
        operands = call.tensors()
        factors = dict(zip(list(operands)[-2:], inputs.split(",")))
        sizes: dict[str, Dim] = {}
        for name, letters in factors.items():
            if operands[name].rank != len(letters):
                raise NoRule
            for letter, size in zip(letters, operands[name].shape):
                sizes[letter] = shapes.unify(sizes.get(letter, size), size)
        shape = [sizes[letter] for letter in output]
        for name, x in operands.items():
            if name in factors:
                # Both sides, because NaN times zero is NaN.
                summed = [dim for dim, letter in enumerate(factors[name]) if letter not in output]
                operands[name] = x.resized([sizes[letter] for letter in factors[name]]).masked(0, summed)
            else:
                operands[name] = shapes.aligned_with(x, shape)
        return call.run_as(shape, **operands)

    return contract


for _names, _equation in _EQUATIONS.items():
    rule(*_names)(_contraction(_equation))


def _batched(call: Call, names: tuple[str, ...], leading: int, masked: bool) -> tuple[list[Dim], dict[str, Padded]]:
    """The batch's sizes, and the named arguments brought to them. Nothing else may be dynamic."""
    operands = call.tensors()
    batch: Any = None
    for name, x in operands.items():
        shapes.fixed(x.shape[leading if name in names else 0 :])
        if name in names:
            batch = shapes.unify_shapes(x.shape[:leading] if batch is None else batch, x.shape[:leading])
    for name in names:
        if name in operands:
            x = operands[name].resized([*batch, *operands[name].shape[leading:]])
            operands[name] = x.masked(0) if masked else x
    return list(batch), operands


def _with_batch(results: Any, batch: list[Dim], count: int | None = None) -> Any:
    """Gives the batch's sizes to all of the results, or to the first `count`."""
    if not isinstance(results, tuple):
        return _with_batch((results,), batch)[0]
    return tuple(
        x if x is None or (count is not None and at >= count) else padded.of_buffer(x, [*batch, *x.shape[len(batch) :]])
        for at, x in enumerate(results)
    )


@rule("linear")
def linear(call: Call) -> Padded:
    batch, operands = _batched(call, ("input",), call["input"].rank - 1, masked=False)
    return _with_batch(call.run(**operands), batch)


@rule("linear_backward")
def linear_backward(call: Call) -> Any:
    batch, operands = _batched(call, ("grad_output", "self"), call["self"].rank - 1, masked=True)
    return _with_batch(call.run(**operands), batch, count=1)


@rule("convolution", "_convolution")
def convolution(call: Call) -> Padded:
    batch, operands = _batched(call, ("input",), 1, masked=False)
    return _with_batch(call.run(**operands), batch)


@rule("convolution_backward")
def convolution_backward(call: Call) -> Any:
    batch, operands = _batched(call, ("grad_output", "input"), 1, masked=True)
    return _with_batch(call.run(**operands), batch, count=1)


def _on_images(spatial: int) -> Callable[[Call], Any]:
    def apply(call: Call) -> Any:
        names = ("grad_output", "self", "indices")
        batch, operands = _batched(call, names, call["self"].rank - spatial, masked=False)
        if "indices" in operands:
            operands["indices"] = operands["indices"].masked(0)
        return _with_batch(call.run(**operands), batch)

    return apply


for _n in (2, 3):
    _pools = (f"max_pool{_n}d_with_indices", f"avg_pool{_n}d", f"_adaptive_avg_pool{_n}d", f"adaptive_max_pool{_n}d")
    rule(*_pools, *(f"{name}_backward" for name in _pools))(_on_images(_n))
for _n in (1, 2, 3):
    _pads = (f"reflection_pad{_n}d", f"replication_pad{_n}d")
    rule(*_pads, *(f"{name}_backward" for name in _pads))(_on_images(_n))


@rule("native_layer_norm")
def layer_norm(call: Call) -> Any:
    batch, operands = _batched(call, ("input",), call["input"].rank - len(call["normalized_shape"]), masked=False)
    return _with_batch(call.run(**operands), batch)


@rule("native_layer_norm_backward")
def layer_norm_backward(call: Call) -> Any:
    leading = call["input"].rank - len(call["normalized_shape"])
    batch, operands = _batched(call, ("grad_out", "input", "mean", "rstd"), leading, masked=True)
    return _with_batch(call.run(**operands), batch, count=1)


@rule("native_group_norm", "native_group_norm_backward")
def group_norm(call: Call) -> Any:
    is_backward = "grad_out" in call
    batch, operands = _batched(call, ("grad_out", "input", "mean", "rstd"), 1, masked=is_backward)
    shapes.fixed(dims([call["C"], call["HxW"]]))
    return _with_batch(call.run(**operands, N=bound(batch[0])), batch, count=1 if is_backward else None)


@rule("glu", "glu_backward")
def glu(call: Call) -> Padded:
    x = call["self"]
    dim = shapes.axis(call["dim"], x.rank)
    shapes.fixed(x.shape[dim : dim + 1])
    half = shapes.with_size(x.shape, dim, x.shape[dim] // 2)
    if "grad_output" not in call:
        return call.run_as(half)
    return call.run_as(x.shape, grad_output=shapes.aligned_with(call["grad_output"], half))

"""Keeps images channels-last between the convolutions of a graph.

Convolutions, batch norms and pools move the channels to the end and back, and XLA cancels two such moves that meet. It
does not cancel them across a select, a pad or a value with two readers, and XLA:CPU then transposes every activation
twice. So the ops in between make the same two moves, which then all meet.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import torch
from jax import Array
from jax.typing import DTypeLike

from lazyxla import _torch_private
from lazyxla._ir.graph import Graph
from lazyxla._ir.nested import map_to_lists
from lazyxla._ir.op import CONVERT, PICK, Op, intern
from lazyxla._ir.padding import Padding
from lazyxla._lowering.axes import channels_last, is_symbolic
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.fusion import not_repeated
from lazyxla._lowering.options import CompileOptions
from lazyxla._lowering.registry import LOWERINGS, lowering
from lazyxla._lowering.rounding import open_results, settle
from lazyxla._lowering.trace import lowered

Results = TypeVar("Results")

_CHANNELS_LAST = "xla::channels_last"
_ADD, _PAD, _CAT = "aten::add.Tensor", "aten::constant_pad_nd", "aten::cat"
#: Parts of the names of the ops whose first result is computed channels-last.
_SOURCES = ("convolution", "batch_norm", "max_pool", "aten::avg_pool")
#: Elementwise ops that PyTorch does not tag as pointwise.
_UNTAGGED = ("hardtanh", "hardswish", "hardsigmoid", "leaky_relu", "elu", "mish", "softplus", "threshold", "_to_copy")
#: A loop along fewer channels than this does not fill a vector.
_LEAST_CHANNELS = 8


def keep_channels_last(graph: Graph, options: CompileOptions) -> Graph:
    """`graph`, in which each op that can, and that reads a channels-last image, works channels-last too."""
    if options.platform != "cpu":
        return graph
    ops, images = list(graph.ops), set[int]()
    for position, (op, inputs, *_) in enumerate(graph.instructions):
        if not _gives_image(op):
            continue
        if _is_source(op, graph.ops[graph.call_behind(position)]):
            images.add(position)
        elif _can_follow(op) and any(at in images and len(ops[at].spec.shape) == len(op.spec.shape) for at in inputs):
            images.add(position)
            ops[position] = intern(_CHANNELS_LAST, (op.name, lowered(op, options).is_open[0], *op.args), op.outs)
    return Graph(tuple(ops), graph.edges, graph.outputs, graph.writes) if images else graph


def channels_first(ctx: Context, x: Array, dtype: DTypeLike, channel_axis: int = 1) -> Array:
    """An op's result, from its arithmetic in channels-last order. Settling it later would part the two moves."""
    return jnp.moveaxis(settle(x) if x.dtype == dtype else settled(ctx, lambda: cast(x, dtype)), -1, channel_axis)


def settled(ctx: Context, compute: Callable[[], Results]) -> Results:
    """`compute()`, with `settle` on the results that need it. On a product it would cost a pass over memory."""
    jitted = jax.jit(compute, inline=True)
    is_open = open_results(jitted.trace().jaxpr.jaxpr, ctx.platform)
    results, structure = jax.tree.flatten(jitted())
    return jax.tree.unflatten(structure, [settle(x) if needs else x for x, needs in zip(results, is_open)])


def _gives_image(op: Op) -> bool:
    shape = op.spec.shape if op.has_one_result else ()
    return len(shape) > 2 and not is_symbolic(*shape) and shape[1] >= _LEAST_CHANNELS and 0 not in shape


def _is_source(op: Op, call: Op) -> bool:
    """Whether `op`, which is `call` or a pick from it, gives an image that is computed channels-last."""
    is_first = call.outs[0] is not None and (op.name != PICK or op.index == 0)
    return is_first and any(part in call.name for part in _SOURCES)


def _can_follow(op: Op) -> bool:
    return _is_order_free(op.name) and not isinstance(op.args[-1], Padding) and len(op.outs) == 1


@functools.cache
def _is_order_free(name: str) -> bool:
    """Whether the op's lowering can take its axes in any order."""
    if name in (CONVERT, _PAD, _CAT):
        return True
    if name not in LOWERINGS or LOWERINGS[name].random or not _torch_private.is_op(name):
        return False
    is_untagged = name.removeprefix("aten::").removesuffix("_backward") in _UNTAGGED
    return is_untagged or torch.Tag.pointwise in _torch_private.find_op(name).tags


@lowering(_CHANNELS_LAST)
def in_channels_last_order(ctx: Context, name: str, is_open: bool, *args: Any) -> Array:
    """The op `name` with these arguments, between a move of the channels to the end and the move back."""
    rank = ctx.out.ndim

    def moved(x: object) -> object:
        if not isinstance(x, Array | jax.ShapeDtypeStruct) or x.ndim == 0:
            return x
        batch, channels, *space = shape = (1,) * (rank - x.ndim) + x.shape
        return channels_last(x.reshape(shape)) if isinstance(x, Array) else x.update(shape=(batch, *space, channels))

    arguments = map_to_lists(moved, args)
    order = [0, *range(2, rank), 1]
    if name == _PAD:
        arguments[1] = _reordered_widths(arguments[1], order)
    elif name == _CAT:
        # `cat` skips an empty vector, whatever the other shapes are.
        arguments = [[x for x in arguments[0] if x.size], order.index(arguments[1] % rank)]
    inner = replace(ctx, name=name, outs=(moved(ctx.out),))
    result = jnp.broadcast_to(cast(LOWERINGS[name].function(inner, *arguments), ctx.out.dtype), inner.out.shape)
    if name == _ADD and result.dtype == jnp.float32 and all(x.shape == result.shape for x in arguments[:2]):
        # Each kernel that read a residual sum would add up all the earlier blocks again, and be compiled apart.
        result = not_repeated(result)
    return jnp.moveaxis(settle(result) if is_open else result, -1, 1)


def _reordered_widths(widths: Sequence[int], order: Sequence[int]) -> list[int]:
    """PyTorch's list of a pad's widths, which starts at the last axis, for the axes in this order."""
    pairs = [*zip(widths[::2], widths[1::2]), *[(0, 0)] * (len(order) - len(widths) // 2)][::-1]
    return [width for axis in reversed(order) for width in pairs[axis]]

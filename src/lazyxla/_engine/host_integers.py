"""Keeps a growing list of tokens from compiling the whole model again for each new one.

A generation loop appends to its ids, positions and mask, so each step's graph has new shapes. But only a few small
integer ops see them, at the graph's two ends. Once a graph comes back with nothing else changed, the host works those
out, and the rest is one program for every length.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._backend import platform
from lazyxla._diagnostics.registry import counters
from lazyxla._ir.cut import Cut
from lazyxla._ir.node import NUMBER, Constant, DefaultFloat, Like, Node, Op, Spec, flatten
from lazyxla._lowering.registry import OP_RULES

_MOST_ELEMENTS = 1 << 16
_DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64)
_ENGINE_OPS = ("xla::view", "xla::update_view", "xla::convert", "xla::zeros")
_FORMS_REMEMBERED = 256

_forms: dict[Any, None] = {}


class Ends(NamedTuple):
    #: The small ops that need no other pending op, and those that no other needs.
    head: list[Node]
    tail: list[Node]


def _is_small(op: Op) -> bool:
    if op.spec is None or not (op.name in _ENGINE_OPS or op.name.startswith("aten::")):
        return False
    specs = [op.spec, *(arg for arg in flatten(op.args) if isinstance(arg, Spec) and not arg.weak)]
    return (
        all(spec.dtype in _DTYPES and math.prod(spec.shape) <= _MOST_ELEMENTS for spec in specs)
        and not OP_RULES[op.name].random
        and DefaultFloat not in map(type, op.args)
        and (op.name in _ENGINE_OPS or not _torch_private.schema(_torch_private.find_op(op.name)).is_mutable)
    )


def ends_of(cut: Cut) -> Ends | None:
    """For a graph that has no program: its ends, if an earlier graph differed from it only there."""
    nodes = [node for node in cut.nodes if node.value is None]
    if platform.is_spmd() or not any(node.op.name == "aten::cat" and _is_small(node.op) for node in nodes):
        return None
    small = {op for op in {node.op for node in nodes} if _is_small(op)}
    head: dict[Node, None] = {}
    for node in nodes:
        if node.op in small and all(source.value is not None or source in head for source in node.inputs):
            head[node] = None
    tail, middle, needed = [], [], set[Node]()
    for node in reversed(nodes):
        if node not in head and node.op in small and node not in needed:
            tail.append(node)
        elif node not in head:
            middle.append(node.op)
            needed.update(node.sources)
    names = frozenset(node.op.name for node in (*head, *tail) if not node.op.name.startswith("xla::"))
    form = tuple(middle), names
    if "aten::cat" in names and form in _forms:
        return Ends(list(head), tail[::-1])
    if len(_forms) >= _FORMS_REMEMBERED:
        _forms.clear()
    _forms[form] = None
    return None


def work_out(nodes: Sequence[Node]) -> None:
    """Computes nodes whose other inputs have finished. If one has a bad value, all stay pending, for XLA to report."""
    values: dict[Node, Any] = {}
    try:
        with _torch_private.plain_dispatch():
            for node in nodes:
                inputs = [values[source] if source in values else _on_host(source) for source in node.inputs]
                spec = node.op.spec
                values[node] = torch.empty(spec.shape, dtype=spec.dtype, device="cpu").copy_(_apply(node.op, inputs))
    except (RuntimeError, IndexError, TypeError):
        return
    counters["HostIntegerOp"] += len(nodes)
    for node, value in values.items():
        node.resolve(node.op.data, platform.current().put(value.numpy()))


def _on_host(node: Node) -> Any:
    return node.value if node.op.name == NUMBER else torch.from_numpy(np.array(node.value))


def _apply(op: Op, inputs: list[Any]) -> Tensor:
    remaining = iter(inputs)

    def fill(arg: Any) -> Any:
        if isinstance(arg, Spec):
            return next(remaining)
        if isinstance(arg, Like):
            return torch.empty(arg.spec.shape, dtype=arg.spec.dtype, device="cpu")
        return list(map(fill, arg)) if type(arg) is tuple else arg.value if isinstance(arg, Constant) else arg

    args = list(map(fill, op.args))
    if op.name in ("xla::zeros", "xla::convert"):
        return torch.as_tensor(args[0] if args else 0, device="cpu")
    if op.name in _ENGINE_OPS:
        base, stride, window, offset, *new = args
        memory = torch.empty_strided(base.shape, stride, dtype=base.dtype, device="cpu").copy_(base)
        view = memory.as_strided(window.shape, window.stride, int(offset))
        return (view.copy_(*new), memory)[1] if new else view
    function = _torch_private.find_op(op.name)
    named = {argument.name: arg for argument, arg in zip(_torch_private.schema(function).arguments, args)}
    if "device" in named:
        named["device"] = torch.device("cpu")
    return function(**named)

"""Keeps a growing list of tokens from compiling the whole model again for each new token.

A generation loop appends to its ids, positions and mask, so each step's graph has new shapes. But only a few small
integer ops see those shapes, at the graph's two ends. Once a graph comes back with nothing else changed, the host works
those ops out, and the rest is one program for every length.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._backend import platform
from lazyxla._diagnostics.registry import counters
from lazyxla._engine.node import Buffer, Node
from lazyxla._ir.op import CONVERT, DefaultFloat, Number, Op, Spec, fill_template, input_specs
from lazyxla._lowering import schemas
from lazyxla._lowering.registry import LOWERINGS
from lazyxla._tables import remember

_MOST_ELEMENTS = 1 << 16
_DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64)
_ENGINE_OPS = ("xla::view", "xla::update_view", CONVERT, "xla::zeros")
_MIDDLES_REMEMBERED = 256


class Ends(NamedTuple):
    """The small integer ops of a graph that need no other pending op, and those that no other op needs."""

    head: list[Node]
    tail: list[Node]


class EndFinder:
    """Remembers the middles of the graphs that had no program."""

    def __init__(self) -> None:
        self._seen: dict[tuple[tuple[Op, ...], frozenset[str]], None] = {}

    def ends_of(self, nodes: Sequence[Node]) -> Ends | None:
        """The ends of these pending nodes, if an earlier graph differed from theirs only there."""
        if not any(node.op.name == "aten::cat" and _is_small(node.op) for node in nodes):
            return None
        small = {op for op in {node.op for node in nodes} if _is_small(op)}
        head: dict[Node, None] = {}
        for node in nodes:
            if node.op in small and all(source.result is not None or source in head for source in node.inputs):
                head[node] = None
        tail, middle, needed = [], [], set[Node]()
        for node in reversed(nodes):
            if node not in head and node.op in small and node not in needed:
                tail.append(node)
            elif node not in head:
                middle.append(node.op)
                needed.update(node.sources)
        names = frozenset(node.op.name for node in (*head, *tail) if not node.op.name.startswith("xla::"))
        if "aten::cat" in names and (tuple(middle), names) in self._seen:
            return Ends(list(head), tail[::-1])
        remember(self._seen, (tuple(middle), names), None, _MIDDLES_REMEMBERED)
        return None


def _is_small(op: Op) -> bool:
    if not op.has_one_result or not (op.name in _ENGINE_OPS or op.name.startswith("aten::")):
        return False
    specs = [op.spec, *(spec for spec in input_specs(op.args) if not spec.weak)]
    return (
        all(spec.dtype in _DTYPES and math.prod(spec.shape) <= _MOST_ELEMENTS for spec in specs)
        and not LOWERINGS[op.name].random
        and DefaultFloat not in map(type, op.args)
        and (op.name in _ENGINE_OPS or not _torch_private.schema(_torch_private.find_op(op.name)).is_mutable)
    )


def work_out(nodes: Sequence[Node]) -> None:
    """Computes nodes whose other inputs have finished. If one has a bad value, all stay pending, for XLA to report."""
    values: dict[Node, Tensor] = {}
    try:
        with _torch_private.plain_dispatch():
            for node in nodes:
                inputs = [values[source] if source in values else _on_host(source) for source in node.inputs]
                values[node] = _empty(node.op.spec).copy_(_apply(node.op, inputs))
    except (RuntimeError, IndexError, TypeError):
        return
    counters["HostIntegerOp"] += len(nodes)
    for node, value in values.items():
        node.resolve(node.op.leaf_op, Buffer(platform.current().put(value.numpy())))


def _empty(spec: Spec) -> Tensor:
    return torch.empty(spec.shape, dtype=spec.dtype, device="cpu")


def _on_host(node: Node) -> Tensor | Number:
    return torch.from_numpy(np.array(node.result.get())) if isinstance(node.result, Buffer) else node.number


def _apply(op: Op, inputs: list[Tensor | Number]) -> Tensor:
    remaining = iter(inputs)
    args = fill_template(op.args, next_input=lambda _: next(remaining), like=_empty, constant=lambda number: number)
    if op.name in ("xla::zeros", CONVERT):
        return torch.as_tensor(args[0] if args else 0, device="cpu")
    if op.name in _ENGINE_OPS:
        base, stride, window, offset, *new = args
        memory = torch.empty_strided(base.shape, stride, dtype=base.dtype, device="cpu").copy_(base)
        view = memory.as_strided(window.shape, window.stride, int(offset))
        if op.name == "xla::view":
            return view
        view.copy_(*new)
        return memory
    function = _torch_private.find_op(op.name)
    result: Tensor = schemas.call_on("cpu", function, schemas.bind(function, tuple(args), {}))
    return result

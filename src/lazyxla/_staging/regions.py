"""The backend for `torch.compile`. A region is traced once for each signature, and then costs one node to record."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.passes.split_module import split_module

from lazyxla import _torch_private
from lazyxla._diagnostics.registry import counters
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._frontend import storage
from lazyxla._frontend.layout import Layout, Symbolic
from lazyxla._frontend.op_rules import DEVICE_KEY, rule_of
from lazyxla._frontend.storage import PLAIN_TYPES
from lazyxla._ir.op import Op
from lazyxla._lowering.registry import LOWERINGS
from lazyxla._staging import python_state, tracer
from lazyxla._tables import remember
from lazyxla._torch_private import OpOverload


class _View(NamedTuple):
    """A result that shares the storage of an argument or, counting on from those, of a new tensor."""

    base: int
    layout: Layout
    offset: int


@dataclass(frozen=True)
class _Replay:
    op: Op
    free: list[Node]
    draws: int
    #: The layout of each new storage.
    storages: list[Layout]
    #: For each result: the position of an argument or new tensor, a view of one, or a constant in a tuple.
    results: list[Any]
    is_single: bool

    def __call__(self, args: Sequence[Any], inputs: list[Node]) -> Any:
        counters["xla::call"] += 1
        nodes = engine.record_all(self.op, [*self.free, *inputs, tracer.random_state()]) if self.storages else ()
        engine.random.skip(self.draws)
        made = [*args, *map(storage.new_tensor, self.storages, nodes)]
        results = [made[entry] if type(entry) is int else _rebuild(entry, made) for entry in self.results]
        return results[0] if self.is_single else results


def _rebuild(entry: Any, made: list[Any]) -> Any:
    if type(entry) is not _View:
        return entry[0]
    base = made[entry.base]
    return base.as_strided(entry.layout.shape, entry.layout.stride, base.storage_offset() + entry.offset)


class _Segment(torch.nn.Module):
    """Consecutive ops without effects, all on the device."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__()
        self._run = graph.forward
        self._replays: dict[Any, _Replay | None] = {}

    def forward(self, *args: Any) -> Any:
        key: list[Any] = []
        inputs: list[Node] = []
        try:
            for arg in args:
                if type(arg) in PLAIN_TYPES:
                    layout, node = storage.read(arg)
                    key.append(layout)
                    inputs.append(node)
                elif type(arg) in (int, bool, float):
                    key.append(repr(arg))
                else:
                    raise Symbolic
        except Symbolic:
            replay = None
        else:
            replay = self._replays.get(signature := (*key, python_state.modes()))
            if replay is None and signature not in self._replays:
                replay = remember(self._replays, signature, self._try_to_trace(args, signature))
        if replay is not None:
            return replay(args, inputs)
        inputs.clear()
        counters["RegionOpByOp"] += 1
        return self._run(*args)

    def _try_to_trace(self, args: Sequence[Any], signature: Sequence[Any]) -> _Replay | None:
        try:
            return tracer.trace(functools.partial(self._trace, args, signature))
        except Exception:
            return None  # If the arguments are at fault, running op by op raises the error again.

    def _trace(self, args: Sequence[Any], signature: Sequence[Any], trace: tracer.Tracer) -> _Replay:
        pairs = [trace.parameter(key) if type(key) is Layout else (arg, None) for arg, key in zip(args, signature)]
        made = [arg for arg, _ in pairs]
        returned = self._run(*made)
        is_single = not isinstance(returned, tuple | list)
        places = {id(x.untyped_storage()): at for at, x in enumerate(made) if isinstance(x, Tensor)}
        results = [_describe(result, made, places) for result in ([returned] if is_single else returned)]
        new = [storage.read(tensor) for tensor in made[len(args) :]]
        parameters = [node for _, node in pairs if node is not None]
        closure = trace.extract(parameters, [node for _, node in new], trace.take_checks())
        if not new and len(closure.graph.steps) > len(parameters):
            raise tracer.Untraceable("it only checks values")
        op, _ = tracer.prepare("xla::call", (closure, parameters, tracer.random_state()), closure.graph.results)
        return _Replay(op, list(closure.free), trace.draws, [layout for layout, _ in new], results, is_single)


def _describe(result: Any, made: list[Any], places: dict[int, int]) -> Any:
    """An entry of `_Replay.results`. Adds to `made` a tensor over each new storage."""
    if result is None or type(result) in (int, bool, float):
        return (result,)
    _, whole, layout, offset = storage.locate(result)
    memory = result.untyped_storage()
    if id(memory) not in places:
        places[id(memory)] = len(made)
        made.append(result.as_strided(whole.shape, whole.stride, 0))
    base = places[id(memory)]
    if result.is_conj() or result.is_neg() or result.dtype != whole.dtype:
        raise tracer.Untraceable("it returns a view that reinterprets its values")
    return base if storage.locate(made[base])[2:] == (layout, offset) else _View(base, layout, offset)


def _can_trace(node: fx.Node) -> bool:
    op = node.target
    if node.op != "call_function" or any("val" not in each.meta for each in (node, *node.all_input_nodes)):
        return False
    if op is operator.getitem:
        return _can_trace(node.all_input_nodes[0])
    values = _torch_private.tree_leaves([each.meta["val"] for each in (node, *node.all_input_nodes)])
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not isinstance(op, OpOverload):
        return not tensors and getattr(op, "__module__", "") in ("_operator", "math", "torch")
    name = op.name()
    # An op of the user's may keep state in Python, and `as_strided` may reach outside its argument.
    is_known = name in LOWERINGS or (op.namespace in ("aten", "prims") and "as_strided" not in name)
    return (
        is_known
        and not _torch_private.schema(op).is_mutable
        and torch.Tag.data_dependent_output not in op.tags
        and all(tensor.device.type == "xla" for tensor in tensors)
        and (DEVICE_KEY in rule_of(name).kernels or not _torch_private.has_kernel(name, "CPU"))
    )


def compile_graph(graph: fx.GraphModule) -> Callable[..., Any]:
    """Takes a graph of ATen ops. Collectives, fallbacks and work on the CPU stay between its segments."""
    counters["DynamoExtractCompiledGraph"] += 1
    calls = [node for node in graph.graph.nodes if node.op.startswith("call")]
    flags = list(map(_can_trace, calls))
    if all(flags) and not graph.graph.find_nodes(op="get_attr"):
        return _Segment(graph).forward
    numbers: dict[fx.Node, int] = {}
    traceable: list[bool] = []
    for node, flag in zip(calls, flags):
        if node.target is operator.getitem and node.all_input_nodes[0] in numbers:
            numbers[node] = numbers[node.all_input_nodes[0]]
            continue
        if traceable[-1:] != [flag]:
            traceable.append(flag)
        numbers[node] = len(traceable) - 1
    whole = split_module(graph, graph, lambda node: numbers.get(node, 0), keep_original_order=True)
    for number, flag in enumerate(traceable):
        if flag:
            setattr(whole, f"submod_{number}", _Segment(getattr(whole, f"submod_{number}")))
    return whole.forward


def backend(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """`torch.compile(backend="lazyxla")`, found through an entry point. PyTorch's "openxla" does the same."""
    return _torch_private.through_aot_autograd(graph, example_inputs, compile_graph)

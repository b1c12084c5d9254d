"""The backend for `torch.compile`. A region is traced once for each signature, and then costs one node to record."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.passes.split_module import split_module

from lazyxla import _torch_private
from lazyxla._diagnostics.registry import counters
from lazyxla._engine.call_ops import split_call
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._frontend import recomputing, storage
from lazyxla._frontend.layout import Layout, Symbolic
from lazyxla._frontend.op_rules import DEVICE_KEY, rule_of
from lazyxla._frontend.storage import PLAIN_TYPES
from lazyxla._ir.op import Op
from lazyxla._lowering.registry import LOWERINGS
from lazyxla._staging import recomputed_draws
from lazyxla._staging.python_state import torch_modes
from lazyxla._staging.trace_cache import TraceCache
from lazyxla._staging.tracer import Tracer, Untraceable, take_random_state, trace
from lazyxla._torch_private import OpOverload, dynamo

#: A segment is traced for this many signatures at once. Any other must first come several times running.
_FREE_TRACES, _FIRST_PATIENCE = 2, 3


class _View(NamedTuple):
    """A result that shares the storage of the value at position `base`."""

    base: int
    layout: Layout
    offset: int


class _Constant(NamedTuple):
    value: int | float | None


@dataclass(frozen=True)
class _Replay:
    """A traced segment. Positions count its values: its arguments, and then a tensor for each new storage."""

    op: Op
    outer_values: tuple[Node, ...]
    draws: int
    new_storages: list[Layout]
    #: An integer is the position of a value that is returned as it is.
    results: list[int | _View | _Constant]
    returns_sequence: bool

    def __call__(self, args: Sequence[object], inputs: list[Node]) -> object:
        counters["xla::call"] += 1
        state = take_random_state(self.draws)
        nodes = engine.record_all(self.op, [*self.outer_values, *inputs, state]) if self.new_storages else ()
        values = [*args, *map(storage.new_tensor, self.new_storages, nodes)]
        results = [values[entry] if isinstance(entry, int) else _rebuild(entry, values) for entry in self.results]
        return results if self.returns_sequence else results[0]


def _rebuild(entry: _View | _Constant, values: Sequence[Any]) -> object:
    if isinstance(entry, _Constant):
        return entry.value
    base = values[entry.base]
    return base.as_strided(entry.layout.shape, entry.layout.stride, base.storage_offset() + entry.offset)


class _Steadiness:
    """Keeps a segment from being traced for every new shape. Recorded op by op, all shapes share a padded program."""

    def __init__(self) -> None:
        self._free_traces, self._patience = _FREE_TRACES, _FIRST_PATIENCE
        self._latest: Hashable = None
        self._run_length = 0

    def deserves_a_trace(self, signature: Hashable, is_known: bool) -> bool:
        self._latest, self._run_length = signature, self._run_length + 1 if signature == self._latest else 1
        if is_known:
            return True
        if self._free_traces:
            self._free_traces -= 1
            return True
        if self._run_length < self._patience:
            return False
        self._patience *= 4
        return True


class _Segment(torch.nn.Module):
    """Consecutive ops of a region that have no effects and are all on the device, and so can be one node."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__()
        self._run = graph.forward
        #: None for the signatures that must run op by op.
        self._replays: TraceCache[_Replay | None] = TraceCache()
        self._steadiness = _Steadiness()

    def forward(self, *args: Any) -> object:
        key: list[Hashable] = []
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
            signature = (*key, torch_modes())
            is_traced = self._steadiness.deserves_a_trace(signature, is_known=signature in self._replays)
            replay = self._replays.get(signature, lambda: self._try_to_trace(args, key)) if is_traced else None
        if replay is not None:
            return replay(args, inputs)
        inputs.clear()
        counters["RegionOpByOp"] += 1
        return self._run(*args)

    def _try_to_trace(self, args: Sequence[object], key: list[Hashable]) -> _Replay | None:
        try:
            return trace(lambda tracer: self._trace(args, key, tracer))
        except Exception:
            return None  # If the arguments are at fault, running op by op raises the error again.

    def _trace(self, args: Sequence[object], key: list[Hashable], tracer: Tracer) -> _Replay:
        pairs = [tracer.parameter(part) if isinstance(part, Layout) else (arg, None) for arg, part in zip(args, key)]
        values: list[Any] = [value for value, _ in pairs]
        parameters = [node for _, node in pairs if node is not None]
        returned = self._run(*values)
        is_sequence = isinstance(returned, tuple | list)
        owners = {id(x.untyped_storage()): position for position, x in enumerate(values) if isinstance(x, Tensor)}
        results = [_describe(result, values, owners) for result in (returned if is_sequence else [returned])]
        new = [storage.read(tensor) for tensor in values[len(args) :]]
        closure = tracer.extract(parameters, [node for _, node in new], tracer.take_assertions())
        if not new and len(closure.graph.instructions) > len(parameters):
            raise Untraceable("it only checks values")
        call_args = closure.as_argument(), parameters, take_random_state(0)
        op, _ = split_call("xla::call", call_args, closure.result_types())
        return _Replay(op, closure.outer_values, tracer.draws, [layout for layout, _ in new], results, is_sequence)


def _describe(result: Any, values: list[Any], owners: dict[int, int]) -> int | _View | _Constant:
    """An entry of `_Replay.results`. A new storage is added to `values`, and to `owners` by its `id`."""
    if result is None or type(result) in (int, bool, float):
        return _Constant(result)
    _, whole, layout, offset = storage.locate(result)
    memory = result.untyped_storage()
    if id(memory) not in owners:
        owners[id(memory)] = len(values)
        values.append(result.as_strided(whole.shape, whole.stride, 0))
    base = owners[id(memory)]
    if result.is_conj() or result.is_neg() or result.dtype != whole.dtype:
        raise Untraceable("it returns a view that reinterprets its values")
    return base if storage.locate(values[base])[2:] == (layout, offset) else _View(base, layout, offset)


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
    recomputes = dynamo.recomputes(graph)
    recomputed_draws.spell_out(graph)
    function = _in_segments(graph)
    return recomputing.behind_a_barrier(function) if recomputes else function


def _in_segments(graph: fx.GraphModule) -> Callable[..., Any]:
    can_trace = {node: _can_trace(node) for node in graph.graph.nodes if node.op.startswith("call")}
    if all(can_trace.values()) and not graph.graph.find_nodes(op="get_attr"):
        return _Segment(graph).forward
    part_of: dict[fx.Node, int] = {}
    parts_are_traced: list[bool] = []
    for node, is_traced in can_trace.items():
        if node.target is operator.getitem and node.all_input_nodes[0] in part_of:
            part_of[node] = part_of[node.all_input_nodes[0]]
            continue
        if not parts_are_traced or parts_are_traced[-1] != is_traced:
            parts_are_traced.append(is_traced)
        part_of[node] = len(parts_are_traced) - 1
    whole = split_module(graph, graph, lambda node: part_of.get(node, 0), keep_original_order=True)
    for part, is_traced in enumerate(parts_are_traced):
        if is_traced:
            setattr(whole, f"submod_{part}", _Segment(getattr(whole, f"submod_{part}")))
    return whole.forward


def backend(graph: fx.GraphModule, example_inputs: Sequence[object]) -> Callable[..., Any]:
    """`torch.compile(backend="lazyxla")`, found through an entry point. PyTorch's "openxla" does the same."""
    dynamo.forget_streams(graph)
    return dynamo.through_aot_autograd(graph, example_inputs, compile_graph)

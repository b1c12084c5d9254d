"""Traces functions on lists of tensors, with their gradients, for the ops that call them.

The gradient's subgraph computes the forward pass again from the inputs, so only those are saved for it.
"""

import contextlib
import functools
import random
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lazyxla import _torch_private
from lazyxla._diagnostics import events
from lazyxla._diagnostics.registry import counters
from lazyxla._engine.node import Node
from lazyxla._frontend import storage
from lazyxla._frontend.layout import Layout, contiguous, layout_of, like
from lazyxla._frontend.slot import slot_of
from lazyxla._staging import python_state, tracer
from lazyxla._staging.tracer import Closure, Tracer, Untraceable
from lazyxla._tables import remember

Tensors = list[Tensor]
#: Gives its result's tensors, and whatever else the caller needs to know about that result.
Function = Callable[[Tensors], tuple[Tensors, Any]]

_GRAD: Any = Tensor.grad
_ON_GRADIENTS = (Tensor.backward, torch.autograd.backward, _GRAD.__get__, _GRAD.__set__)
_WRITES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__")
_TRACES_KEPT = 64


@dataclass(frozen=True)
class Traced:
    """Functions with the same inputs: their arguments, and then the tensors that they took from outside."""

    forwards: list[Closure]
    #: Each takes the inputs and a gradient for each inexact output, and gives one for each input in `has_gradient`.
    backwards: list[Closure]
    notes: list[Any]
    captured: Tensors
    captured_types: list[tuple[Layout, bool]]
    has_gradient: list[bool]
    #: The inputs whose gradient is zero in every function, and so is None to autograd.
    unused: frozenset[int]
    draws: int
    #: The CPU tensors that the functions read, with the values that went into the trace.
    cpu_tensors: list[tuple[weakref.ref[Tensor], Hashable]]

    def still_holds(self) -> bool:
        """Whether the tensors from outside have their types of then, and those on the CPU their values too."""
        return list(map(type_of, self.captured)) == self.captured_types and all(
            (tensor := reference()) is None or python_state.contents_of(tensor) == contents
            for reference, contents in self.cpu_tensors
        )

    def spread(self, gradients: Sequence[Tensor]) -> list[Tensor | None]:
        """An entry for each input."""
        remaining = iter(gradients)
        each = [next(remaining) if wanted else None for wanted in self.has_gradient]
        return [None if at in self.unused else gradient for at, gradient in enumerate(each)]


def is_inexact(x: Any) -> bool:
    return bool(x.dtype.is_floating_point or x.dtype.is_complex)


def nodes_of(tensors: Sequence[Tensor]) -> list[Node]:
    return [storage.read(tensor)[1] for tensor in tensors]


def type_of(tensor: Tensor) -> tuple[Layout, bool]:
    if type(tensor) not in storage.PLAIN_TYPES or not storage.is_xla(tensor):
        raise Untraceable("an argument is not a plain tensor on the xla device")
    if storage.is_padded(tensor):
        raise Untraceable("a tensor has a dynamic size")
    return like(layout_of(tensor), tensor.dtype), tensor.requires_grad and torch.is_grad_enabled()


class _Inputs(TorchFunctionMode):
    """Makes the inputs, and puts one in place of each tensor that the function takes from outside."""

    def __init__(self, trace: Tracer) -> None:
        super().__init__()
        self._trace, self._stand_ins = trace, dict[int, Tensor]()
        self._is_differentiated = torch.is_grad_enabled()
        self.tensors: Tensors = []
        self.nodes: list[Node] = []
        self.captured: Tensors = []
        self.cpu_tensors: dict[python_state.Same, tuple[weakref.ref[Tensor], Hashable]] = {}
        #: The storages that the function has made without a value.
        self._unwritten: weakref.WeakSet[Any] = weakref.WeakSet()

    def add(self, layout: Layout, requires_grad: bool) -> Tensor:
        tensor, node = self._trace.parameter(layout)
        self.tensors.append(tensor.requires_grad_(requires_grad and self._is_differentiated))
        self.nodes.append(node)
        return tensor

    def lift(self, x: Tensor) -> Tensor:
        if id(x) not in self._stand_ins:
            if x.is_cpu:
                self._note_cpu_tensor(x)
            if not storage.is_xla(x):
                return x
            node = slot_of(x).node
            if x.untyped_storage() in self._unwritten if node is None else self._trace.is_inner(node):
                return x
            self._stand_ins[id(x)] = self.add(type_of(x)[0], x.requires_grad)
            self.captured.append(x)
        return self._stand_ins[id(x)]

    def _note_cpu_tensor(self, x: Tensor) -> None:
        # The `checkpoint` of torch 2.11 makes an empty one for its own bookkeeping.
        if x.requires_grad and x.numel() and torch.is_grad_enabled():
            raise Untraceable("it uses a tensor on the CPU that requires a gradient")
        if python_state.Same(x) not in self.cpu_tensors:
            self.cpu_tensors[python_state.Same(x)] = weakref.ref(x), python_state.contents_of(x)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if function in _ON_GRADIENTS:
            raise Untraceable("it calls backward() or uses .grad")
        is_write = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        if is_write and args and isinstance(args[0], Tensor) and args[0].is_cpu:
            raise Untraceable("it writes to a tensor on the CPU")
        if (generator := (kwargs or {}).get("generator")) is not None and generator.device.type == "cpu":
            raise Untraceable("it draws random numbers on the CPU")
        args, kwargs = _torch_private.tree_map_only(Tensor, self.lift, (args, kwargs or {}))
        result = function(*args, **kwargs)
        if isinstance(result, Tensor) and storage.is_xla(result) and slot_of(result).node is None:
            self._unwritten.add(result.untyped_storage())
        return result


def _trace(functions: Sequence[Function], types: Sequence[tuple[Layout, bool]], carried: int, trace: Tracer) -> Traced:
    inputs = _Inputs(trace)
    arguments = [inputs.add(x, wanted or (at < carried and is_inexact(x))) for at, (x, wanted) in enumerate(types)]
    results, notes, checks = [], [], []
    for function in functions:
        # An enclosing checkpoint must not take these saved tensors for its own.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved), inputs:
            outputs, note = function(arguments)
        results.append(list(map(inputs.lift, outputs)))
        notes.append(note)
        checks.append(trace.take_checks())
    if nodes_of(inputs.tensors) != inputs.nodes:
        raise Untraceable("it writes to an argument or to a tensor from outside")
    for output in (output for outputs in results for output in outputs):
        type_of(output)
    forwards = [trace.extract(inputs.nodes, nodes_of(outputs), found) for outputs, found in zip(results, checks)]

    captured_types = list(map(type_of, inputs.captured))
    is_needed = any(wanted for _, wanted in (*types, *captured_types))
    has_gradient = [is_needed and x.requires_grad for x in inputs.tensors]
    backwards, unused = [], set(range(carried, len(has_gradient)))
    for outputs in results if is_needed else ():
        backward, used = _trace_gradient(trace, inputs, outputs)
        backwards.append(backward)
        unused -= used
    # Those that the functions made themselves are gone by now.
    cpu_tensors = [(reference, value) for reference, value in inputs.cpu_tensors.values() if reference() is not None]
    captured, draws = inputs.captured, trace.draws
    return Traced(
        forwards, backwards, notes, captured, captured_types, has_gradient, frozenset(unused), draws, cpu_tensors
    )


def _trace_gradient(trace: Tracer, inputs: _Inputs, outputs: Tensors) -> tuple[Closure, set[int]]:
    wanted = {at: x for at, x in enumerate(inputs.tensors) if x.requires_grad}
    given = [(y, *trace.parameter(contiguous(y.shape, y.dtype))) for y in outputs if is_inexact(y)]
    ends = [(y, grad) for y, grad, _ in given if y.requires_grad]
    if not _leaves([y for y, _ in ends]) <= set(map(id, inputs.tensors)):
        raise Untraceable("an autograd.Function in it takes a tensor from outside that requires a gradient")
    grads: Sequence[Tensor | None] = [None] * len(wanted)
    if ends:
        with torch.autocast("xla", enabled=False):
            grads = torch.autograd.grad(
                [y for y, _ in ends], [*wanted.values()], [g for _, g in ends], retain_graph=True, allow_unused=True
            )
    filled = [torch.zeros_like(x) if grad is None else grad for x, grad in zip(wanted.values(), grads)]
    closure = trace.extract([*inputs.nodes, *(node for *_, node in given)], nodes_of(filled), trace.take_checks())
    return closure, {at for at, grad in zip(wanted, grads) if grad is not None}


def _leaves(tensors: Tensors) -> set[int]:
    """The ids of the leaves that these tensors' gradients reach."""
    seen, stack = set(), [tensor.grad_fn for tensor in tensors]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


class Pure(NamedTuple):
    """The user's promise that a function may be traced once for many calls."""

    #: The traces are kept for as long as this object lives.
    owner: object
    #: What a trace depends on, beside the types of its tensors and the state in `reads`.
    signature: Hashable = ()
    #: The function and its other arguments, from which it can reach Python state.
    reads: tuple[object, ...] = ()


class _Traces:
    """The traces of one pure function."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, Traced] = {}
        #: The state that the function changes itself, such as a count of its calls. It is no reason to trace again.
        self.effects: set[str] = set()

    def state(self, pure: Pure) -> python_state.State:
        with _torch_private.without_function_modes():
            return python_state.State({"reads": pure.reads}, ignored=self.effects, only_named=True)


_pure: weakref.WeakKeyDictionary[object, _Traces] = weakref.WeakKeyDictionary()


def traced(
    functions: Sequence[Function],
    types: Sequence[tuple[Layout, bool]],
    carried: int = 0,
    pure: Pure | None = None,
    clean_up: contextlib.ExitStack | None = None,
) -> Traced:
    """Raises if the functions cannot be traced.

    Args:
        carried: how many of the arguments need a gradient whenever anything does.
        pure: keep the trace for later calls, and use an earlier one that still holds.
        clean_up: what the functions leave in place for the trace of their gradient. It is closed after that.
    """
    if pure is None:
        return _trace_anew(functions, types, carried, clean_up)
    traces = _pure.setdefault(pure.owner, _Traces())
    signature, before = (pure.signature, *types, python_state.modes(), torch.get_default_device()), traces.state(pure)
    known = traces.by_key.get((signature, before.key()))
    if known is not None and known.still_holds():
        return known
    result = _trace_anew(functions, types, carried, clean_up)
    # A tensor that reached the trace without a stand-in, as in a checkpoint's second pass, would go stale.
    if all(node.op.spec.weak for closure in result.forwards + result.backwards for node in closure.free):
        traces.effects |= traces.state(pure).changes_since(before)
        remember(traces.by_key, (signature, traces.state(pure).key()), result, _TRACES_KEPT)
    return result


def _trace_anew(
    functions: Sequence[Function],
    types: Sequence[tuple[Layout, bool]],
    carried: int,
    clean_up: contextlib.ExitStack | None,
) -> Traced:
    torch_state, random_state, numpy_state = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        with clean_up or contextlib.nullcontext():
            result = tracer.trace(functools.partial(_trace, functions, types, carried))
        if (
            not torch.equal(torch.get_rng_state(), torch_state)
            or random.getstate() != random_state
            or not all(map(np.array_equal, np.random.get_state(), numpy_state))
        ):
            raise Untraceable("it draws random numbers on the CPU")
    except Exception:
        torch.set_rng_state(torch_state)
        random.setstate(random_state)
        np.random.set_state(numpy_state)
        raise
    return result


def note_op_by_op(name: str, error: Exception) -> None:
    counters["ControlFlowOpByOp"] += 1
    remedy = "Keep reads, fallbacks, collectives, dynamic sizes and writes to outer tensors out of the function."
    events.note(events.FALLBACK, f"{name} ran as Python, op by op, because {error}", remedy)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = forward(list(inputs))
        ctx.run, ctx.inexact = backward, list(map(is_inexact, outputs))
        ctx.save_for_backward(*inputs, *saved)
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.run(list(ctx.saved_tensors), [grad for grad, is_on in zip(grads, ctx.inexact) if is_on])


def apply(
    forward: Callable[[Tensors], tuple[Tensors, Tensors]],
    backward: Callable[[Tensors, Tensors], Sequence[Tensor | None]],
    inputs: Sequence[Tensor],
) -> Tensors:
    """`forward` gives the outputs and more to save. `backward` gets the inputs, those, and the gradients."""
    # Inside another trace, this op is where a tensor from outside that one gets its stand-in.
    lifted = _torch_private.through_function_modes(inputs)
    with _torch_private.without_function_modes():
        return list(_WithGradient.apply(forward, backward, *lifted))

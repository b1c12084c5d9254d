"""Traces a user's function, such as the body of a loop, and its gradient.

The gradient's subgraph computes the forward pass again from the inputs, so only those are saved for it.
"""

import contextlib
import functools
import itertools
import random
import weakref
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lazyxla import _torch_private
from lazyxla._engine.node import Node
from lazyxla._frontend import storage
from lazyxla._frontend.backward import leaves_behind
from lazyxla._frontend.layout import Layout, contiguous, layout_of, like
from lazyxla._frontend.slot import slot_of
from lazyxla._staging.python_state import contents_of
from lazyxla._staging.recording import Tensors, is_inexact, nodes_of
from lazyxla._staging.tracer import Closure, Tracer, Untraceable, trace
from lazyxla._staging.trees import TreeTemplate, split_tree

_GRAD: Any = Tensor.grad
_ON_GRADIENTS = (Tensor.backward, torch.autograd.backward, _GRAD.__get__, _GRAD.__set__)
_WRITES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__")


class InputType(NamedTuple):
    """All that a trace knows about one of its tensors."""

    layout: Layout
    requires_grad: bool


def type_of(tensor: Tensor) -> InputType:
    """Raises `Untraceable` for a tensor that a subgraph can neither take nor give."""
    if type(tensor) not in storage.PLAIN_TYPES or not storage.is_xla(tensor):
        raise Untraceable("an argument is not a plain tensor on the xla device")
    if storage.is_padded(tensor):
        raise Untraceable("a tensor has a dynamic size")
    return InputType(like(layout_of(tensor), tensor.dtype), tensor.requires_grad and torch.is_grad_enabled())


class Signature(NamedTuple):
    """The positional arguments that a function is traced for."""

    template: TreeTemplate
    types: tuple[InputType, ...]
    #: How many of the tensors a loop carries from pass to pass. They need a gradient whenever anything does.
    carried: int = 0


@dataclass(frozen=True)
class Traced:
    """Functions with the same inputs, such as two branches. The inputs are the arguments' tensors, then `captured`."""

    forwards: list[Closure]
    #: Each takes the inputs and a gradient for each inexact output, and gives one for each input in `has_gradient`.
    backwards: list[Closure]
    #: For each function, how its outputs nest.
    results: list[TreeTemplate]
    #: The tensors that the functions took from outside, such as a module's parameters.
    captured: Tensors
    captured_types: list[InputType]
    has_gradient: list[bool]
    #: The positions of the inputs whose gradient is zero in every function, and so is None to autograd.
    unused: set[int]
    draws: int
    #: The CPU tensors that the functions read and that still live, with the values that went into the trace.
    cpu_values: Mapping[Tensor, Hashable]

    def still_holds(self) -> bool:
        """Whether the tensors from outside still have their types, and those on the CPU their values too."""
        return list(map(type_of, self.captured)) == self.captured_types and all(
            contents_of(tensor) == contents for tensor, contents in self.cpu_values.items()
        )

    def gradient_of_each_input(self, gradients: Tensors) -> list[Tensor | None]:
        """The results of one of `backwards`, as autograd wants them."""
        remaining = iter(gradients)
        each = [next(remaining) if wanted else None for wanted in self.has_gradient]
        return [None if position in self.unused else gradient for position, gradient in enumerate(each)]


class _Inputs(TorchFunctionMode):
    """Makes a trace's inputs. As a mode, it puts a new input in place of each tensor that comes from outside."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer
        self._is_grad_enabled = torch.is_grad_enabled()
        self._stand_ins: dict[int, Tensor] = {}
        #: The storages that the function has made without a value, as by `torch.empty`.
        self._unwritten: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.tensors: Tensors = []
        self.nodes: list[Node] = []
        self.captured: Tensors = []
        self.cpu_values: MutableMapping[Tensor, Hashable] = WeakIdKeyDictionary()

    def add(self, layout: Layout, requires_grad: bool) -> Tensor:
        tensor, node = self._tracer.parameter(layout)
        self.tensors.append(tensor.requires_grad_(requires_grad and self._is_grad_enabled))
        self.nodes.append(node)
        return tensor

    def stand_in_for(self, x: Tensor) -> Tensor:
        """The input that replaces a device tensor from outside. Any other tensor stands for itself."""
        if (inner := _torch_private.without_transforms(x)) is not x:
            if self.stand_in_for(inner) is not inner:
                raise Untraceable("a transform such as `vmap` takes a tensor from outside")
            return x
        if id(x) not in self._stand_ins:
            if x.is_cpu:
                self._note_cpu_value(x)
            if not storage.is_xla(x):
                return x
            node = slot_of(x).node
            if x.untyped_storage() in self._unwritten if node is None else self._tracer.has_recorded(node):
                return x
            self._stand_ins[id(x)] = self.add(type_of(x).layout, x.requires_grad)
            self.captured.append(x)
        return self._stand_ins[id(x)]

    def _note_cpu_value(self, x: Tensor) -> None:
        # The `checkpoint` of torch 2.11 makes an empty tensor for its own bookkeeping.
        if x.requires_grad and x.numel() and torch.is_grad_enabled():
            raise Untraceable("it uses a tensor on the CPU that requires a gradient")
        if x not in self.cpu_values:
            self.cpu_values[x] = contents_of(x)

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name = getattr(function, "__name__", "")
        if function in _ON_GRADIENTS:
            raise Untraceable("it calls backward() or uses .grad")
        is_write = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        if is_write and args and isinstance(args[0], Tensor) and args[0].is_cpu:
            raise Untraceable("it writes to a tensor on the CPU")
        if (generator := (kwargs or {}).get("generator")) is not None and generator.device.type == "cpu":
            raise Untraceable("it draws random numbers on the CPU")
        args, kwargs = _torch_private.tree_map_only(Tensor, self.stand_in_for, (args, kwargs or {}))
        result = function(*args, **kwargs)
        made = _torch_private.without_transforms(result) if isinstance(result, Tensor) else None
        if made is not None and storage.is_xla(made) and slot_of(made).node is None:
            self._unwritten.add(made.untyped_storage())
        return result


def trace_functions(
    functions: Sequence[Callable[..., object]], signature: Signature, clean_up: contextlib.ExitStack | None = None
) -> Traced:
    """Calls each function on stand-ins for its arguments. Raises what a function raises, or `Untraceable`.

    `clean_up` has what the functions leave in place for the trace of their gradient. It is closed after that trace.
    """
    torch_state, random_state, numpy_state = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        with clean_up or contextlib.nullcontext():
            traced = trace(functools.partial(_trace_forward_and_backward, functions, signature))
        if (
            not torch.equal(torch.get_rng_state(), torch_state)
            or random.getstate() != random_state
            or not all(map(np.array_equal, np.random.get_state(), numpy_state))
        ):
            raise Untraceable("it draws random numbers on the CPU")
    except Exception:  # The caller will run the function again, which must draw the same numbers.
        torch.set_rng_state(torch_state)
        random.setstate(random_state)
        np.random.set_state(numpy_state)
        raise
    return traced


def _trace_forward_and_backward(
    functions: Sequence[Callable[..., object]], signature: Signature, tracer: Tracer
) -> Traced:
    inputs = _Inputs(tracer)
    arguments = [
        inputs.add(layout, requires_grad or (position < signature.carried and is_inexact(layout.dtype)))
        for position, (layout, requires_grad) in enumerate(signature.types)
    ]
    outputs, results, assertions = [], [], []
    for function in functions:
        # An enclosing checkpoint must not take these saved tensors for its own.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved), inputs:
            tensors, result = split_tree(function(*signature.template.fill(arguments)))
        outputs.append(list(map(inputs.stand_in_for, tensors)))
        results.append(result)
        assertions.append(tracer.take_assertions())
    if nodes_of(inputs.tensors) != inputs.nodes:
        raise Untraceable("it writes to an argument or to a tensor from outside")
    for tensor in itertools.chain(*outputs):
        type_of(tensor)  # Refuses an output that a subgraph cannot give.
    forwards = [tracer.extract(inputs.nodes, nodes_of(tensors), own) for tensors, own in zip(outputs, assertions)]

    captured, captured_types = inputs.captured, list(map(type_of, inputs.captured))
    needs_gradient = any(each.requires_grad for each in (*signature.types, *captured_types))
    has_gradient = [needs_gradient and x.requires_grad for x in inputs.tensors]
    unused = set(range(signature.carried, len(has_gradient)))
    backwards = [_trace_backward(tracer, inputs, tensors, unused) for tensors in outputs if needs_gradient]
    return Traced(
        forwards, backwards, results, captured, captured_types, has_gradient, unused, tracer.draws, inputs.cpu_values
    )


def _trace_backward(tracer: Tracer, inputs: _Inputs, outputs: Tensors, unused: set[int]) -> Closure:
    """The gradient of one function. Removes from `unused` the positions of the inputs that the gradient reaches."""
    wanted = {position: x for position, x in enumerate(inputs.tensors) if x.requires_grad}
    inexact = [y for y in outputs if is_inexact(y.dtype)]
    incoming = [tracer.parameter(contiguous(y.shape, y.dtype)) for y in inexact]
    roots = [y for y in inexact if y.requires_grad]
    seeds = [grad for y, (grad, _) in zip(inexact, incoming) if y.requires_grad]
    if not set(map(id, leaves_behind(roots))) <= set(map(id, inputs.tensors)):
        raise Untraceable("an autograd.Function in it takes a tensor from outside that requires a gradient")
    grads: Sequence[Tensor | None] = [None] * len(wanted)
    if roots:
        with torch.autocast("xla", enabled=False):
            grads = torch.autograd.grad(roots, list(wanted.values()), seeds, retain_graph=True, allow_unused=True)
    unused.difference_update(position for position, grad in zip(wanted, grads) if grad is not None)
    filled = [torch.zeros_like(x) if grad is None else grad for x, grad in zip(wanted.values(), grads)]
    return tracer.extract([*inputs.nodes, *(node for _, node in incoming)], nodes_of(filled), tracer.take_assertions())

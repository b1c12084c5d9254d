"""JAX functions in the graph, and arrays that pass between JAX and the device."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import torch
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from torch import Tensor
from torch.overrides import has_torch_function_unary

from lazyxla import _jax_private, _torch_private
from lazyxla._backend import platform, sharded
from lazyxla._diagnostics import events
from lazyxla._engine import placing, refitting
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Buffer, Node
from lazyxla._frontend import storage
from lazyxla._frontend.layout import contiguous
from lazyxla._frontend.sizes import exact
from lazyxla._lowering import dtypes
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import TO_NUMPY, TO_TORCH
from lazyxla._lowering.registry import lowering
from lazyxla._staging.python_state import Identity, Snapshot
from lazyxla._staging.recording import Tensors, is_inexact, nodes_of, record_tensors, with_gradient
from lazyxla._staging.trace_cache import TraceCache
from lazyxla._staging.trees import split_tree


@dataclass(eq=False, repr=False)
class _JaxFunction:
    """A traced JAX function, as an argument of an op. Ops are told apart by their text, so its own has a serial."""

    jaxpr: ClosedJaxpr
    #: How the function's results nest.
    structure: jax.tree_util.PyTreeDef
    name: str
    uses_64_bits: bool
    interprets_pallas: bool
    serial: int = field(default_factory=itertools.count().__next__)

    def __repr__(self) -> str:
        return f"<{self.name} {self.serial}>"

    def record(self, inputs: Tensors) -> Tensors:
        results = [contiguous(aval.shape, TO_TORCH[aval.dtype]).leaf_op for aval in self.jaxpr.out_avals]
        return record_tensors("xla::call_jax", (self, nodes_of(inputs)), results)

    def record_backward(self, inputs: Tensors, grads: Tensors) -> list[Tensor | None]:
        found = iter(self._gradient.record(inputs + grads))
        return [next(found) if is_inexact(x.dtype) else None for x in inputs]

    @functools.cached_property
    def _gradient(self) -> "_JaxFunction":
        def backward(primals: list[Array], grads: list[Array]) -> list[Array]:
            def forward(*varied: Array) -> list[Array]:
                remaining = iter(varied)
                args = [next(remaining) if dtypes.is_inexact(x.dtype) else x for x in primals]
                return _only_inexact(jaxpr_as_fun(self.jaxpr)(*args))

            _, pull_back = jax.vjp(forward, *_only_inexact(primals))
            # PyTorch's gradient of a complex number is the conjugate of JAX's.
            return [x.conj() for x in pull_back([grad.conj() for grad in grads])]

        inputs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self.jaxpr.in_avals]
        grads = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in _only_inexact(self.jaxpr.out_avals)]
        with jax.enable_x64(self.uses_64_bits), _jax_private.interpreting_pallas(self.interprets_pallas):
            return _trace(backward, [inputs, grads], f"gradient of {self.name}")


def _trace(function: Callable[..., object], inputs: Sequence[object], name: str) -> _JaxFunction:
    jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*inputs)
    return _JaxFunction(
        jaxpr, jax.tree.structure(result), name, jax.enable_x64.value, _jax_private.is_interpreting_pallas()
    )


def _only_inexact(values: Sequence[Array]) -> list[Array]:
    return [value for value in values if dtypes.is_inexact(value.dtype)]


@lowering("xla::call_jax")
def _lower_call(ctx: Context, function: _JaxFunction, inputs: list[Array]) -> tuple[Array, ...]:
    narrowed = [x.astype(aval.dtype) for x, aval in zip(inputs, function.jaxpr.in_avals)]
    for x, narrow in zip(inputs, narrowed):
        if x.dtype != narrow.dtype:
            ctx.check(x != narrow, x, OverflowError, "call_jax got {value}, which needs JAX's 64-bit mode")
    with jax.enable_x64(function.uses_64_bits), jax.named_scope(function.name):
        return tuple(jaxpr_as_fun(function.jaxpr)(*narrowed))


_traces: TraceCache[_JaxFunction] = TraceCache()


def call_jax(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any] | None = None, name: str | None = None
) -> Any:
    """Puts `function(*args, **kwargs)` into the graph, with arrays for tensors. Its gradient is JAX's.

    Other arguments are constants, and the function is traced once for each signature, as under `jax.jit`. It sees
    int64 tensors as int32, unless JAX's 64-bit mode is on or a float64 tensor turns it on.
    """
    tensors, template = split_tree((tuple(args), kwargs or {}))
    # A subclass that wraps other tensors, such as the local tensor of manual sharding, says what the call means.
    if wrappers := [x for x in tensors if _torch_private.has_python_dispatch(x) and has_torch_function_unary(x)]:
        return wrappers[0].__torch_function__(call_jax, (), (function, args, kwargs, name))
    tensors = list(map(_with_fixed_sizes, tensors))
    uses_64_bits = jax.enable_x64.value or any(x.dtype in (torch.float64, torch.complex128) for x in tensors)
    types = [(x.shape, x.dtype) for x in tensors]
    # JAX's settings, such as the precision of products, decide what the function traces to.
    settings = uses_64_bits, _jax_private.is_interpreting_pallas(), repr(jax.config.values)
    signature = template.structure, template.positions, *types, name, settings

    def key() -> Hashable:
        """Equal for a lambda that is made again with the same contents, unless those could have changed unseen."""
        state = Snapshot({"function": function, "constants": template.constants}, only_named=True, cpu_values=True)
        return signature, state.key(), None if state.is_complete else Identity(function)

    def on_arrays(*arrays: Array) -> object:
        own_args, own_kwargs = template.fill(arrays)
        return function(*own_args, **own_kwargs)

    def trace() -> _JaxFunction:
        with jax.enable_x64(uses_64_bits):
            inputs = [jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(TO_NUMPY[x.dtype])) for x in tensors]
            return _trace(on_arrays, inputs, name or str(getattr(function, "__name__", "jax")))

    # The key is taken again, so that a function which fills a cache of its own is not traced for that.
    traced = _traces.get(key(), trace, key_after=lambda _: key())
    return jax.tree.unflatten(traced.structure, with_gradient(traced.record, traced.record_backward, tensors))


def _with_fixed_sizes(tensor: Tensor) -> Tensor:
    """JAX needs fixed sizes, so dynamic ones are read."""
    if not storage.is_xla(tensor):
        raise storage.wrong_device(tensor)
    return exact.copy(tensor)


def to_jax(tensor: Tensor) -> Array:
    """The tensor's value as a JAX array, on the same buffer. Runs what the tensor needs.

    Later writes to the tensor do not change the array. Do not donate it to a JAX function while the tensor is in use.
    """
    node = storage.read(_with_fixed_sizes(tensor.detach()))[1]
    with events.host_read(runs_ops=node.result is None):
        engine.compute([node])
    with engine.lock:
        refitting.refit(node, node.op.spec.shape)
    if (placement := sharded.declared(node.op)) and node.buffer.get().shape != node.op.spec.shape:
        node = placing.moved(node, placement.replicated(tensor.dim()))
    node.buffer.is_shared = True
    return node.buffer.get() if platform.is_spmd() else node.buffer.get().addressable_data(0)


def from_jax(array: Array) -> Tensor:
    """A tensor with the array's value, with no copy through the host. Writes to it do not change the array."""
    if not isinstance(array, jax.Array) or array.dtype not in TO_TORCH:
        raise TypeError(f"from_jax needs a JAX array of a dtype that PyTorch has, but got {array!r:.80}")
    layout = contiguous(array.shape, TO_TORCH[array.dtype])
    node = Node(layout.leaf_op, (), Buffer(engine.start().adopt(array), is_shared=True))
    return storage.new_tensor(layout, node)

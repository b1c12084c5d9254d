"""JAX functions in the graph, and arrays that pass between JAX and the device."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._backend import platform, sharded
from lazyxla._engine import placing
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Buffer, Node
from lazyxla._frontend import storage
from lazyxla._frontend.layout import contiguous
from lazyxla._frontend.sizes import exact
from lazyxla._ir.op import Spec
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import TO_NUMPY, TO_TORCH
from lazyxla._lowering.registry import lowering
from lazyxla._staging import functions, python_state, tracer
from lazyxla._staging.functions import Tensors, is_inexact, nodes_of
from lazyxla._tables import remember


@dataclass(eq=False, repr=False)
class _Jaxpr:
    """A traced JAX function, as an argument of an op."""

    jaxpr: ClosedJaxpr
    name: str
    uses_64_bits: bool
    serial: int = field(default_factory=itertools.count().__next__)

    def __repr__(self) -> str:
        return f"<{self.name} {self.serial}>"

    def record(self, inputs: Tensors) -> Tensors:
        results = [Spec(aval.shape, TO_TORCH[aval.dtype]) for aval in self.jaxpr.out_avals]
        return tracer.record("xla::call_jax", (self, nodes_of(inputs)), results)

    @functools.cached_property
    def gradient(self) -> "_Jaxpr":
        """Takes the inputs and the inexact outputs' gradients, and gives the inexact inputs'."""
        inputs, outputs = self.jaxpr.in_avals, self.jaxpr.out_avals

        def inexact(values: Sequence[Any]) -> list[Any]:
            return [value for value in values if jnp.issubdtype(value.dtype, jnp.inexact)]

        def backward(*args: Array) -> list[Array]:
            primals, grads = args[: len(inputs)], args[len(inputs) :]

            def forward(*varied: Array) -> list[Array]:
                remaining = iter(varied)
                return inexact(jaxpr_as_fun(self.jaxpr)(*(next(remaining) if inexact([x]) else x for x in primals)))

            # PyTorch's gradient of a complex number is the conjugate of JAX's.
            return [x.conj() for x in jax.vjp(forward, *inexact(primals))[1]([grad.conj() for grad in grads])]

        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in (*inputs, *inexact(outputs))]
        with jax.enable_x64(self.uses_64_bits):
            return _Jaxpr(jax.make_jaxpr(backward)(*shapes), f"gradient of {self.name}", self.uses_64_bits)


@lowering("xla::call_jax")
def _lower_call(ctx: Context, function: _Jaxpr, inputs: list[Array]) -> tuple[Array, ...]:
    narrowed = [x.astype(aval.dtype) for x, aval in zip(inputs, function.jaxpr.in_avals)]
    for x, narrow in zip(inputs, narrowed):
        if x.dtype != narrow.dtype:
            ctx.check(x != narrow, x, OverflowError, "call_jax got {value}, which needs JAX's 64-bit mode")
    with jax.enable_x64(function.uses_64_bits), jax.named_scope(function.name):
        return tuple(jaxpr_as_fun(function.jaxpr)(*narrowed))


_traced: dict[Hashable, tuple[_Jaxpr, Any]] = {}


def _state_of(function: Callable[..., Any], constants: tuple[object, ...]) -> Hashable:
    """Equal for a lambda that is made again with the same contents, unless those could have changed unseen."""
    state = python_state.State({"function": function, "constants": constants}, only_named=True, cpu_values=True)
    return state.key(), None if state.is_complete else python_state.Same(function)


def call_jax(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any] | None = None, name: str | None = None
) -> Any:
    """Puts `function(*args, **kwargs)` into the graph, with arrays for tensors. Its gradient is JAX's.

    Other arguments are constants, and the function is traced once for each signature, as under `jax.jit`. It sees
    int64 tensors as int32, unless JAX's 64-bit mode is on or a float64 tensor turns it on.
    """
    leaves, structure = _torch_private.tree_flatten((tuple(args), kwargs or {}))
    tensors = [_exact(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    uses_64_bits = jax.enable_x64.value or any(is_inexact(x) and x.dtype.to_real().itemsize == 8 for x in tensors)
    described = [(x.shape, x.dtype) for x in tensors]
    constants = tuple(Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    # JAX's settings, such as the precision of products, decide what the function traces to.
    signature = structure, *described, uses_64_bits, name, repr(jax.config.values)
    known = _traced.get((signature, _state_of(function, constants)))
    if known is None:

        def flat(*arrays: Array) -> Any:
            remaining = iter(arrays)
            filled = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            own_args, own_kwargs = _torch_private.tree_unflatten(filled, structure)
            return function(*own_args, **own_kwargs)

        with jax.enable_x64(uses_64_bits):
            shapes = [
                jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(TO_NUMPY[dtype]))
                for shape, dtype in described
            ]
            jaxpr, result = jax.make_jaxpr(flat, return_shape=True)(*shapes)
        call = _Jaxpr(jaxpr, name or getattr(function, "__name__", "jax"), uses_64_bits)
        # The state is taken again, so that a function which fills a cache of its own is not traced for that.
        known = remember(_traced, (signature, _state_of(function, constants)), (call, jax.tree.structure(result)))
    call, result_structure = known

    def backward(saved: Tensors, grads: Tensors) -> list[Tensor | None]:
        found = iter(call.gradient.record(saved + grads))
        return [next(found) if is_inexact(x) else None for x in saved]

    return jax.tree.unflatten(result_structure, functions.apply(lambda xs: (call.record(xs), []), backward, tensors))


def _exact(tensor: Tensor) -> Tensor:
    """JAX needs fixed sizes, so dynamic ones are read."""
    if not storage.is_xla(tensor):
        raise storage.wrong_device(tensor)
    return exact.copy(tensor)


def to_jax(tensor: Tensor) -> Array:
    """The tensor's value as a JAX array, on the same buffer. Runs what the tensor needs.

    Later writes to the tensor do not change the array. Do not donate it to a JAX function while the tensor is in use.
    """
    node = storage.read(_exact(tensor.detach()))[1]
    engine.compute([node])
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

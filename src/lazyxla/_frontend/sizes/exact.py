"""The slow path: reads dynamic sizes back, and goes on with tensors that have exactly those sizes.

It is never wrong, but each new size compiles a program. The ways to get an exact tensor differ in what they keep:

|                     | shares the storage | autograd tracks it | for                                                |
| `alias`             | yes                | no                 | view ops and collectives                           |
| `view`              | yes                | yes                | ops above autograd, which may write their argument |
| `copy`              | no                 | yes                | JAX, which needs a buffer without padding          |
| `copy_through_host` | no                 | no                 | pickles. It compiles nothing                       |
"""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._diagnostics import events
from lazyxla._diagnostics.registry import counters
from lazyxla._frontend.sizes import on_host, padded
from lazyxla._frontend.sizes.expr import Expr, Value
from lazyxla._frontend.sizes.rule_table import is_view
from lazyxla._frontend.sizes.sym_node import SYMBOLIC, dims, from_torch
from lazyxla._ir.nested import flatten, map_to_lists
from lazyxla._lowering import schemas
from lazyxla._torch_private import OpOverload

Args = tuple[object, ...]
Kwargs = dict[str, object]


class _ThreadState(threading.local):
    #: The `expand` that is running comes from `view`.
    is_making_view = False


thread = _ThreadState()


def alias(x: Tensor) -> Tensor:
    """The same view of the same storage, with its sizes, strides and offset read back."""
    shape, stride, offset = padded.strided_parts(x)
    on_host.read_all([*shape, *stride, offset])
    return padded.alias(x, list(map(on_host.read, shape)), list(map(on_host.read, stride)), on_host.read(offset))


def view(x: Tensor) -> Tensor:
    """An `alias` that autograd tracks. Autograd sees an `expand` to the sizes that `x` already has."""
    thread.is_making_view = True
    try:
        return x.expand(x.shape)
    finally:
        thread.is_making_view = False


def copy(x: Tensor) -> Tensor:
    """A differentiable copy on a storage without padding, or `x` itself if it has none."""
    if not padded.is_dynamic(x):
        return x
    on_host.read_all(padded.read(x).shape)
    return view(x).clone()


def copy_through_host(x: Tensor) -> Tensor:
    """A new leaf with the values of `x`, and with no padding and no conjugate or negative bit."""
    return x.detach().cpu().to(x.device).requires_grad_(x.requires_grad)


def number(value: object) -> object:
    """The Python number that a `SymInt`, `SymFloat` or `SymBool` stands for. Any other argument stays as it is."""
    return on_host.read(from_torch(value)) if isinstance(value, SYMBOLIC) else value


def run_on_alias(op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    """Runs a view op, whose result must share the storage of its first argument."""
    _count(op)
    base, *others = args
    assert isinstance(base, Tensor)
    return op(alias(base), *map_to_lists(number, others), **kwargs)


def run_on_copies(op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    """Runs an op below autograd, on copies without padding, and writes back to the arguments that the op writes."""
    _read_sizes(op, args, kwargs)
    copies: dict[int, Tensor] = {}

    def stand_in(x: Tensor) -> Tensor:
        if id(x) not in copies and padded.is_dynamic(x):
            found = padded.read(x)
            copies[id(x)] = found.resized(list(map(on_host.read, found.shape))).to_buffer()
        return copies.get(id(x), x)

    results = _call(op, args, kwargs, stand_in)
    bound = schemas.bind(op, args, kwargs)
    targets = flatten([bound[name] for name in schemas.written_by(op)])
    written = [(copies[id(x)], x) for x in targets if id(x) in copies]
    for new, x in written:
        if new.shape == tuple(map(number, x.shape)):
            padded.write(x, padded.read(new).resized(dims(x.shape)))
        else:
            torch.ops.aten.resize_.default(x, new.shape).copy_(new)
    return _with_originals(results, written)


def run_on_views(op: OpOverload, kernel: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    """Runs an op's `kernel` above autograd, so that the op's gradient sees fixed sizes too."""
    # If only strides are dynamic, a clone has fixed ones without a read.
    may_clone = not (_read_sizes(op, args, kwargs) or is_view(op) or _torch_private.schema(op).is_mutable)
    pairs: list[tuple[Tensor, Tensor]] = []

    def stand_in(x: Tensor) -> Tensor:
        if not padded.is_symbolic(x):
            return x
        new = x.clone() if may_clone else view(x)
        pairs.append((new, x))
        return new

    return _with_originals(_call(kernel, args, kwargs, stand_in), pairs)


def _count(op: OpOverload) -> None:
    counters[f"ExactShape::{_torch_private.schema(op).name.partition('::')[2]}"] += 1
    remedy = "Each size then compiles a program. Use other ops on this dimension, or pad it yourself."
    events.note(events.SIZE_READ, f"{op.name()} has no rule for these dynamic sizes, and ran on the exact ones", remedy)


def _read_sizes(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    """Reads all the dynamic sizes of a call with one program, and says whether there were any."""
    found: list[Value] = []
    for value in flatten([*args, *kwargs.values()]):
        found += dims(value.shape) if isinstance(value, Tensor) else [from_torch(value)]
    if dynamic := [size for size in found if isinstance(size, Expr)]:
        _count(op)
        on_host.read_all(dynamic)
    return bool(dynamic)


def _call(function: Callable[..., object], args: Args, kwargs: Kwargs, stand_in: Callable[[Tensor], Tensor]) -> object:
    """Calls `function` with a stand-in for each tensor, and with a Python number for each size."""
    positional, named = map_to_lists(
        lambda value: stand_in(value) if isinstance(value, Tensor) else number(value), (args, list(kwargs.values()))
    )
    return function(*positional, **dict(zip(kwargs, named)))


def _with_originals(results: object, pairs: list[tuple[Tensor, Tensor]]) -> object:
    """An op that returns a stand-in, as an in-place op does, must return the caller's own tensor."""
    originals = {id(stand_in): x for stand_in, x in pairs}
    return _torch_private.tree_map_only(Tensor, lambda result: originals.get(id(result), result), results)

"""Loops and branches that stay in the program, and functions that are traced only once.

Each has a plain Python form with the same results, which runs when its function cannot be traced.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._engine.engine import engine
from lazyxla._frontend.layout import contiguous
from lazyxla._ir.op import Spec
from lazyxla._staging import functions, tracer
from lazyxla._staging.functions import Pure, Tensors, Traced, nodes_of, type_of
from lazyxla._staging.tracer import Untraceable
from lazyxla._torch_private import tree_flatten, tree_unflatten

#: A while loop's passes cannot be counted on the host, so the random state moves past this many.
_MOST_PASSES = 1 << 32


def _split(tree: Any) -> tuple[Tensors, Any]:
    """The tensors in a tree, and all else about it."""
    leaves, structure = tree_flatten(tree)
    others = tuple((at, type(leaf), leaf) for at, leaf in enumerate(leaves) if not isinstance(leaf, Tensor))
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], (structure, others)


def _join(tensors: Iterable[Tensor], form: Any) -> Any:
    leaves: list[Any] = list(tensors)
    for at, _, leaf in form[1]:
        leaves.insert(at, leaf)
    return tree_unflatten(leaves, form[0])


def _other_leaves(form: Any) -> list[object]:
    return [leaf for *_, leaf in form[1]]


def _specs(tensors: Iterable[Any]) -> list[Spec]:
    return [Spec(tuple(x.shape), x.dtype) for x in tensors]


def _require_same(before: Tensors, before_form: Any, after: Tensors, after_form: Any, what: str) -> None:
    if before_form != after_form or _specs(before) != _specs(after):
        raise Untraceable(f"{what} in structure, shape or dtype")


def _called(name: str, body: Traced, predicate: Tensors, arguments: Tensors) -> Tensors:
    """Records `xla::call`, or with a predicate `xla::cond`."""
    state, count = tracer.random_state(), len(predicate)
    engine.random.skip(body.draws)

    def record(closures: list[tracer.Closure], tensors: Tensors) -> Tensors:
        nodes = nodes_of(tensors)
        head = (closures, nodes.pop(0)) if count else closures
        return tracer.record(name, (*head, nodes, state), closures[0].graph.results)

    def backward(saved: Tensors, grads: Tensors) -> list[Tensor | None]:
        return [*[None] * count, *body.spread(record(body.backwards, saved + grads))]

    inputs = [*predicate, *arguments, *body.captured]
    return functions.apply(lambda tensors: (record(body.forwards, tensors), []), backward, inputs)


def assume_pure(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs the function's Python once for each signature. Later calls cost one node, and one for the gradient.

    Arguments other than tensors are part of the signature. Tensors that it takes from outside, such as a module's
    parameters, are read anew at each call. It is traced again if a variable, an attribute, a module's mode or a CPU
    tensor in its reach has changed. Whatever the function itself changes in Python is changed only when it is traced.
    """

    @functools.wraps(function, updated=())
    def pure(*args: Any, **kwargs: Any) -> Any:
        tensors, form = _split((args, kwargs))

        def flat(inputs: Tensors) -> tuple[Tensors, Any]:
            own_args, own_kwargs = _join(inputs, form)
            return _split(function(*own_args, **own_kwargs))

        try:
            promise = Pure(pure, form, (function, *_other_leaves(form)))
            body = functions.traced([flat], list(map(type_of, tensors)), pure=promise)
        except Exception as error:
            functions.note_op_by_op("assume_pure", error)
        else:
            return _join(_called("xla::call", body, [], tensors), body.notes[0])
        return function(*args, **kwargs)

    return _torch_private.hide_from_dynamo(pure)


def cond(
    predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any] = ()
) -> Any:
    """`if_true(*operands)` or `if_false(*operands)`, without reading the predicate."""
    if isinstance(predicate, Tensor) and not predicate.is_cpu and predicate.numel() == 1:
        tensors, form = _split(tuple(operands))
        branches = [lambda xs, run=run: _split(run(*_join(xs, form))) for run in (if_true, if_false)]
        try:
            body = functions.traced(branches, list(map(type_of, tensors)))
            if len({closure.graph.results for closure in body.forwards}) > 1 or body.notes[0] != body.notes[1]:
                raise Untraceable("the branches' results differ in structure, shape or dtype")
        except Exception as error:
            functions.note_op_by_op("cond", error)
        else:
            return _join(_called("xla::cond", body, [predicate], tensors), body.notes[0])
    return (if_true if predicate else if_false)(*operands)


def while_loop(
    test: Callable[..., Any], body: Callable[..., Any], carried: Sequence[Any], shared: Sequence[Any] = ()
) -> Any:
    """Repeats `carried = body(*carried, *shared)` while `test` of the same holds.

    XLA's loop has no gradient, so one that needs a gradient runs as Python and reads each test.
    """
    carried, shared = tuple(carried), tuple(shared)
    init, form = _split(carried)

    def as_tuple(result: Any) -> tuple[Any, ...]:
        return tuple(result) if isinstance(result, tuple | list) else (result,)

    def flat_test(inputs: Tensors) -> tuple[Tensors, None]:
        goes_on = test(*_join(inputs, form), *shared)
        if not isinstance(goes_on, Tensor) or goes_on.numel() != 1:
            raise Untraceable("its test does not give a tensor of one element")
        return [goes_on], None

    def flat_body(inputs: Tensors) -> tuple[Tensors, None]:
        outputs, new_form = _split(as_tuple(body(*_join(inputs, form), *shared)))
        _require_same(inputs, form, outputs, new_form, "its carried values change")
        return outputs, None

    try:
        loop = functions.traced([flat_test, flat_body], list(map(type_of, init)))
        if loop.backwards:
            raise Untraceable("it needs a gradient")
    except Exception as error:
        functions.note_op_by_op("while_loop", error)
    else:

        def forward(inputs: Tensors) -> tuple[Tensors, Tensors]:
            nodes = nodes_of(inputs)
            args = loop.forwards, loop.draws, nodes[: len(init)], nodes[len(init) :], tracer.random_state()
            engine.random.skip(loop.draws * _MOST_PASSES)
            return tracer.record("xla::while_loop", args, _specs(init)), []

        with torch.no_grad():
            return _join(functions.apply(forward, lambda *_: [], [*init, *loop.captured]), form)
    while test(*carried, *shared):
        carried = as_tuple(body(*carried, *shared))
    return carried


def scan(function: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any, *, pure: bool = False) -> tuple[Any, Any]:
    """Calls `carry, y = function(carry, x)` for each row `x` of `xs`, and gives the last carry and the stacked `y`.

    All may be trees of tensors. The function is compiled once, however many rows there are. For the gradient only
    each pass's carry is kept, and the pass is computed again.

    Args:
        pure: trace the function only once for each signature, as `assume_pure` does.
    """
    try:
        return traced_scan(function, init, xs, Pure(function) if pure else None)
    except Untraceable as error:
        functions.note_op_by_op("scan", error)
    (rows, row_form), ys = _split(xs), []
    for row in zip(*(x.unbind() for x in rows)):
        init, y = function(init, _join(row, row_form))
        ys.append(_split(y))
    return init, _join(map(torch.stack, zip(*(tensors for tensors, _ in ys))), ys[0][1])


def traced_scan(
    function: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    pure: Pure | None,
    clean_up: contextlib.ExitStack | None = None,
) -> tuple[Any, Any]:
    """Raises `Untraceable`. `pure` and `clean_up` are as in `functions.traced`."""
    (carry, carry_form), (rows, row_form) = _split(init), _split(xs)
    lengths = {len(x) if x.dim() else 0 for x in rows}
    if len(lengths) != 1 or 0 in lengths:
        shapes = [list(x.shape) for x in rows]
        raise ValueError(f"scan needs tensors in xs that share a first dimension of at least 1, but got {shapes}")
    count, length = len(carry), lengths.pop()

    def flat(inputs: Tensors) -> tuple[Tensors, Any]:
        new, y = function(_join(inputs[:count], carry_form), _join(inputs[count:], row_form))
        (outputs, new_form), (ys, y_form) = _split(new), _split(y)
        _require_same(inputs[:count], carry_form, outputs, new_form, "its carry changes")
        return outputs + ys, y_form

    try:
        types = [
            *map(type_of, carry),
            *((contiguous(x.shape[1:], x.dtype), wanted) for x, wanted in map(type_of, rows)),
        ]
        if pure is not None:
            reads = pure.owner, *_other_leaves(carry_form), *_other_leaves(row_form)
            pure = Pure(pure.owner, (pure.signature, carry_form, row_form), reads)
        body = functions.traced([flat], types, count, pure, clean_up)
    except Exception as error:
        raise Untraceable(str(error)) from None
    outputs = _scanned(body, carry, rows, length)
    return _join(outputs[:count], carry_form), _join(outputs[count:], body.notes[0])


def _scanned(body: Traced, init: Tensors, rows: Tensors, length: int) -> Tensors:
    carried, own = len(init), len(init) + len(rows)
    state, results = tracer.random_state(), body.forwards[0].graph.results
    engine.random.skip(body.draws * length)

    def stacked(specs: Sequence[Spec]) -> list[Spec]:
        return [Spec((length, *spec.shape), spec.dtype) for spec in specs]

    def forward(inputs: Tensors) -> tuple[Tensors, Tensors]:
        nodes = nodes_of(inputs)
        args = body.forwards[0], body.draws, nodes[:carried], nodes[carried:own], nodes[own:], state
        specs = [*results[:carried], *stacked(results[carried:]), *stacked(results[:carried])]
        outputs = tracer.record("xla::scan", args, specs)
        return outputs[: len(results)], outputs[len(results) :]

    def backward(saved: Tensors, grads: Tensors) -> list[Tensor | None]:
        nodes, incoming, end = nodes_of(saved), nodes_of(grads), len(body.has_gradient)
        first, last = sum(body.has_gradient[:carried]), sum(body.has_gradient[:own])
        each = body.backwards[0].graph.results
        inputs = nodes[end:] + nodes[carried:own], nodes[own:end], incoming[:first], incoming[first:]
        args = body.backwards[0], body.draws, *inputs, len(each) - last, state
        specs = [*each[:first], *stacked(each[first:last]), *each[last:]]
        return body.spread(tracer.record("xla::scan_backward", args, specs))

    return functions.apply(forward, backward, [*init, *rows, *body.captured])


def _take_over(op: Any, ours: Callable[..., Any]) -> None:
    """PyTorch's own forms read the predicate. They still serve the fake tensors of `torch.compile` and export."""

    def is_plain(args: Any) -> bool:
        return not _torch_private.is_transformed() and not any(map(_torch_private.has_python_dispatch, _split(args)[0]))

    _torch_private.implement_higher_order(op, _torch_private.hide_from_dynamo(ours), is_plain)


def take_over_higher_order_ops() -> None:
    _take_over(_torch_private.COND, cond)
    _take_over(_torch_private.WHILE_LOOP, while_loop)

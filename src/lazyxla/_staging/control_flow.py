"""Loops and branches that stay in the program, and functions that are traced only once.

Each has a plain Python form with the same results, which runs when its function cannot be traced.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._diagnostics import events
from lazyxla._diagnostics.registry import counters
from lazyxla._frontend.layout import contiguous
from lazyxla._ir.op import Op
from lazyxla._staging.function_tracer import InputType, Signature, Traced, trace_functions, type_of
from lazyxla._staging.purity import PurityPromise
from lazyxla._staging.recording import Tensors, nodes_of, record_tensors, with_gradient
from lazyxla._staging.tracer import Closure, Untraceable, take_random_state
from lazyxla._staging.trees import TreeTemplate, split_tree

#: A while loop's passes cannot be counted on the host, so the random state moves past this many.
_MOST_PASSES = 1 << 32


def note_op_by_op(name: str, error: Exception) -> None:
    """Tells the user, through a counter and an event, why a function such as "scan" runs in its plain form."""
    counters["ControlFlowOpByOp"] += 1
    remedy = "Keep reads, fallbacks, collectives, dynamic sizes and writes to outer tensors out of the function."
    events.note(events.FALLBACK, f"{name} ran as Python, op by op, because {error}", remedy)


def _require_like(tree: object, tensors: Tensors, template: TreeTemplate, what: str) -> None:
    """XLA's loops need each pass to give the types that the first pass took."""
    new_tensors, new_template = split_tree(tree)
    with _torch_private.without_function_modes():  # The trace would capture a tensor even for a look at its shape.
        is_alike = all(old.shape == new.shape and old.dtype == new.dtype for old, new in zip(tensors, new_tensors))
    if new_template != template or not is_alike:
        raise Untraceable(f"{what} in structure, shape or dtype")


def _record_call(body: Traced, arguments: Tensors, predicate: Tensor | None = None) -> Any:
    """Records one traced function, or with a predicate a choice between two. Returns what the function would."""
    state, predicates = take_random_state(body.draws), [] if predicate is None else [predicate]

    def record(closures: list[Closure], tensors: Tensors) -> Tensors:
        nodes, functions = nodes_of(tensors), [closure.as_argument() for closure in closures]
        if predicates:
            return record_tensors("xla::cond", (functions, nodes[0], nodes[1:], state), closures[0].result_types())
        return record_tensors("xla::call", (functions[0], nodes, state), closures[0].result_types())

    def backward(saved: Tensors, grads: Tensors) -> list[Tensor | None]:
        return [*[None] * len(predicates), *body.gradient_of_each_input(record(body.backwards, saved + grads))]

    inputs = [*predicates, *arguments, *body.captured]
    return body.results[0].fill(with_gradient(functools.partial(record, body.forwards), backward, inputs))


def assume_pure(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs the function's Python once for each signature. Later calls cost one node, and one for the gradient.

    Arguments other than tensors are part of the signature. Tensors that it takes from outside, such as a module's
    parameters, are read anew at each call. It is traced again if a variable, an attribute, a module's mode or a CPU
    tensor in its reach has changed. Whatever the function itself changes in Python is changed only when it is traced.
    """

    @functools.wraps(function, updated=())
    def pure(*args: Any, **kwargs: Any) -> Any:
        tensors, template = split_tree((args, kwargs))
        try:
            signature = Signature(template, tuple(map(type_of, tensors)))
            body = PurityPromise(pure, function).trace(lambda args, kwargs: function(*args, **kwargs), signature)
        except Exception as error:
            note_op_by_op("assume_pure", error)
        else:
            return _record_call(body, tensors)
        return function(*args, **kwargs)

    _torch_private.hide_from_dynamo(pure)
    return pure


def cond(
    predicate: object, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[object] = ()
) -> Any:
    """`if_true(*operands)` or `if_false(*operands)`, without reading the predicate."""
    if isinstance(predicate, Tensor) and not predicate.is_cpu and predicate.numel() == 1:
        tensors, template = split_tree(tuple(operands))
        try:
            body = trace_functions([if_true, if_false], Signature(template, tuple(map(type_of, tensors))))
            if body.forwards[0].result_types() != body.forwards[1].result_types() or body.results[0] != body.results[1]:
                raise Untraceable("the branches' results differ in structure, shape or dtype")
        except Exception as error:
            note_op_by_op("cond", error)
        else:
            return _record_call(body, tensors, predicate)
    return (if_true if predicate else if_false)(*operands)


def while_loop(
    test: Callable[..., object], body: Callable[..., object], carried: Sequence[object], shared: Sequence[object] = ()
) -> Any:
    """Repeats `carried = body(*carried, *shared)` while `test` of the same holds.

    XLA's loop has no gradient, so a loop that needs a gradient runs as Python and reads each test.
    """
    carried, shared = tuple(carried), tuple(shared)
    init, template = split_tree(carried)

    def step(*values: object) -> tuple[object, ...]:
        result = body(*values, *shared)
        return tuple(result) if isinstance(result, tuple | list) else (result,)

    def checked_test(*values: object) -> Tensor:
        goes_on = test(*values, *shared)
        if not isinstance(goes_on, Tensor) or goes_on.numel() != 1:
            raise Untraceable("its test does not give a tensor of one element")
        return goes_on

    def checked_step(*values: object) -> object:
        _require_like(result := step(*values), init, template, "its carried values change")
        return result

    try:
        loop = trace_functions([checked_test, checked_step], Signature(template, tuple(map(type_of, init))))
        if loop.backwards:
            raise Untraceable("it needs a gradient")
    except Exception as error:
        note_op_by_op("while_loop", error)
    else:
        return template.fill(_record_while_loop(loop, init))
    while test(*carried, *shared):
        carried = step(*carried)
    return carried


def _record_while_loop(loop: Traced, init: Tensors) -> Tensors:
    def forward(inputs: Tensors) -> Tensors:
        nodes, state = nodes_of(inputs), take_random_state(loop.draws * _MOST_PASSES)
        functions = [closure.as_argument() for closure in loop.forwards]
        args = functions, loop.draws, nodes[: len(init)], nodes[len(init) :], state
        return record_tensors("xla::while_loop", args, loop.forwards[1].result_types())

    with torch.no_grad():
        return with_gradient(forward, lambda *_: [], [*init, *loop.captured])


def scan(function: Callable[..., tuple[Any, Any]], init: object, xs: object, *, pure: bool = False) -> tuple[Any, Any]:
    """Calls `carry, y = function(carry, x)` for each row `x` of `xs`, and gives the last carry and the stacked `y`.

    All may be trees of tensors. The function is compiled once, however many rows there are. For the gradient only
    each pass's carry is kept, and the pass is computed again.

    Args:
        pure: trace the function only once for each signature, as `assume_pure` does.
    """
    try:
        return traced_scan(function, init, xs, PurityPromise(function, function) if pure else None)
    except Untraceable as error:
        note_op_by_op("scan", error)
    (rows, row_template), ys = split_tree(xs), []
    for row in zip(*(x.unbind() for x in rows)):
        init, y = function(init, row_template.fill(row))
        ys.append(split_tree(y))
    y_tensors, y_templates = zip(*ys)
    return init, y_templates[0].fill(map(torch.stack, zip(*y_tensors)))


def traced_scan(
    function: Callable[..., tuple[Any, Any]],
    init: object,
    xs: object,
    promise: PurityPromise | None,
    clean_up: contextlib.ExitStack | None = None,
) -> tuple[Any, Any]:
    """`scan` without its plain form, so it raises `Untraceable`. `clean_up` is as for `trace_functions`."""
    (carry, carry_template), (tensors, template) = split_tree(init), split_tree((init, xs))
    rows = tensors[len(carry) :]
    lengths = {len(x) if x.dim() else 0 for x in rows}
    if len(lengths) != 1 or 0 in lengths:
        shapes = [list(x.shape) for x in rows]
        raise ValueError(f"scan needs tensors in xs that share a first dimension of at least 1, but got {shapes}")

    def checked_step(old_carry: object, x: object) -> object:
        new_carry, y = function(old_carry, x)
        _require_like(new_carry, carry, carry_template, "its carry changes")
        return new_carry, y

    try:
        signature = Signature(template, (*map(type_of, carry), *map(_type_of_row, rows)), len(carry))
        if promise:
            body = promise.trace(checked_step, signature, clean_up)
        else:
            body = trace_functions([checked_step], signature, clean_up)
    except Exception as error:
        raise Untraceable(str(error)) from None
    last_carry, ys = body.results[0].fill(_record_scan(body, carry, rows, lengths.pop()))
    return last_carry, ys


def _type_of_row(rows: Tensor) -> InputType:
    layout, requires_grad = type_of(rows)
    return InputType(contiguous(layout.shape[1:], layout.dtype), requires_grad)


def _record_scan(body: Traced, init: Tensors, rows: Tensors, length: int) -> Tensors:
    # The inputs are the carry, the rows and the captured tensors. The carry of each pass is saved after those.
    carry_end, rows_end, inputs_end = len(init), len(init) + len(rows), len(body.has_gradient)
    state = take_random_state(body.draws * length)

    def stacked(types: list[Op]) -> list[Op]:
        return [contiguous((length, *each.spec.shape), each.spec.dtype).leaf_op for each in types]

    def forward(inputs: Tensors) -> Tensors:
        nodes, step, types = nodes_of(inputs), body.forwards[0].as_argument(), body.forwards[0].result_types()
        args = step, body.draws, nodes[:carry_end], nodes[carry_end:rows_end], nodes[rows_end:], state
        return record_tensors("xla::scan", args, types[:carry_end] + stacked(types[carry_end:] + types[:carry_end]))

    def backward(saved: Tensors, grads: Tensors) -> list[Tensor | None]:
        nodes, step, types = nodes_of(saved), body.backwards[0].as_argument(), body.backwards[0].result_types()
        per_pass, captured = nodes[inputs_end:] + nodes[carry_end:rows_end], nodes[rows_end:inputs_end]
        incoming = nodes_of(grads)
        # Among the gradients, which only some inputs have, those of the rows lie between these positions.
        start, end = sum(body.has_gradient[:carry_end]), sum(body.has_gradient[:rows_end])
        args = step, body.draws, per_pass, captured, incoming[:start], incoming[start:], len(types) - end, state
        results = types[:start] + stacked(types[start:end]) + types[end:]
        return body.gradient_of_each_input(record_tensors("xla::scan_backward", args, results))

    return with_gradient(forward, backward, [*init, *rows, *body.captured], residuals=len(init))


def is_plain(args: object) -> bool:
    """Whether a higher-order op gets our form. PyTorch's still serve the fake tensors of `torch.compile` and export."""
    tensors, _ = split_tree(args)
    return not _torch_private.is_transformed() and not any(map(_torch_private.has_python_dispatch, tensors))


def take_over_higher_order_ops() -> None:
    """Makes `torch.cond` and `torch.while_loop` use the forms above, since PyTorch's own read the predicate."""
    for op, ours in (_torch_private.COND, cond), (_torch_private.WHILE_LOOP, while_loop):
        _torch_private.implement_higher_order(op, _torch_private.hide_from_dynamo(ours), is_plain)

"""The engine's ops that call subgraphs: compiled regions, branches and loops.

Each takes a subgraph, the values that it uses from outside, which follow its other inputs, and the random state.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, eval_shape, lax

from lazyxla._ir.graph import Graph
from lazyxla._lowering.context import Check, Context, any_failed
from lazyxla._lowering.evaluate import after_draws, call
from lazyxla._lowering.registry import lowering

Arrays = list[Array]
_Pair = tuple[Arrays, Arrays]
#: A subgraph and the values that it takes from outside.
Closure = tuple[Graph, Arrays]
#: The state of a while loop: its test, its carry, the random state, and the reports of the test and of the body.
_Loop = tuple[Array, Arrays, Array, Arrays, Arrays]


class _Body:
    """A subgraph as a function that gives its outputs and its checks' reports, which must travel out of a loop."""

    def __init__(self, ctx: Context, closure: Closure) -> None:
        self._ctx, (self._graph, self._free) = ctx, closure
        self._checks: list[Check] = []

    def __call__(self, inputs: Sequence[Array], state: Array) -> tuple[Arrays, Arrays]:
        outputs, findings = call(self._graph, [*inputs, *self._free], state, self._ctx)
        self._checks = [check for check, _ in findings]
        return outputs, [report for _, report in findings]

    def all_clear(self, inputs: Sequence[Array], state: Array) -> Arrays:
        return [jnp.zeros(report.shape, report.dtype) for report in eval_shape(self, inputs, state)[1]]

    def report(self, reports: Arrays) -> None:
        self._ctx.checks += zip(self._checks, reports, strict=True)

    def report_first(self, stacked: Arrays) -> None:
        self.report([rows[jnp.argmax(rows[:, 0])] for rows in stacked])


def _first_failures(earlier: Arrays, later: Arrays) -> Arrays:
    return [jnp.where(old[0] != 0, old, new) for old, new in zip(earlier, later)]


@lowering("xla::parameter")
def parameter(ctx: Context) -> Array:
    raise RuntimeError("a traced function's input has no value outside that function")


@lowering("xla::call", stoppable=True)
def call_once(ctx: Context, closure: Closure, inputs: Arrays, state: Array) -> tuple[Array, ...]:
    body = _Body(ctx, closure)
    outputs, reports = body(inputs, state)
    body.report(reports)
    return tuple(outputs)


@lowering("xla::cond", stoppable=True)
def cond(ctx: Context, closures: list[Closure], predicate: Array, inputs: Arrays, state: Array) -> tuple[Array, ...]:
    bodies = [_Body(ctx, closure) for closure in closures]

    def branch(taken: _Body) -> Callable[[], tuple[Arrays, list[Arrays]]]:
        def run() -> tuple[Arrays, list[Arrays]]:
            outputs, reports = taken(inputs, state)
            return outputs, [reports if body is taken else body.all_clear(inputs, state) for body in bodies]

        return run

    outputs, reports = lax.cond(predicate.reshape(()) != 0, *map(branch, bodies))
    for body, found in zip(bodies, reports):
        body.report(found)
    return tuple(outputs)


@lowering("xla::while_loop", stoppable=True)
def while_loop(
    ctx: Context, closures: list[Closure], draws: int, init: Arrays, shared: Arrays, state: Array
) -> tuple[Array, ...]:
    test, body = (_Body(ctx, closure) for closure in closures)

    def step(loop: _Loop) -> _Loop:
        _, carry, state, tested, ran = loop
        carry, reports = body([*carry, *shared], state)
        state = after_draws(state, draws)
        (goes_on,), found = test([*carry, *shared], state)
        return goes_on, carry, state, _first_failures(tested, found), _first_failures(ran, reports)

    def should_go_on(loop: _Loop) -> Array:
        # After a failed check the test is made on junk, and might hold for ever.
        goes_on, _, _, tested, ran = loop
        return (goes_on.reshape(()) != 0) & ~any_failed([*tested, *ran], ctx.stop)

    state = after_draws(state, 0)
    (goes_on,), found = test([*init, *shared], state)
    start = goes_on, init, state, found, body.all_clear([*init, *shared], state)
    _, carry, _, tested, ran = lax.while_loop(should_go_on, step, start)
    test.report(tested)
    body.report(ran)
    return tuple(carry)


def _states(state: Array, draws: int, xs: Arrays) -> Array:
    return after_draws(state, jnp.arange(len(xs[0])) * draws)


@lowering("xla::scan", stoppable=True)
def scan(
    ctx: Context, closure: Closure, draws: int, init: Arrays, xs: Arrays, shared: Arrays, state: Array
) -> tuple[Array, ...]:
    """Gives the last carry, the stacked results, and the carry that each pass began with, for the gradient."""
    body = _Body(ctx, closure)

    def step(carry: Arrays, row: tuple[Arrays, Array]) -> tuple[Arrays, tuple[Arrays, Arrays, Arrays]]:
        outputs, reports = body([*carry, *row[0], *shared], row[1])
        return outputs[: len(carry)], (outputs[len(carry) :], carry, reports)

    last, stacked = lax.scan(step, init, (xs, _states(state, draws, xs)))
    ys, carries, reports = stacked
    body.report_first(reports)
    return *last, *ys, *carries


@lowering("xla::scan_backward", stoppable=True)
def scan_backward(
    ctx: Context,
    closure: Closure,
    draws: int,
    stacked: Arrays,
    shared: Arrays,
    grad_last: Arrays,
    grad_ys: Arrays,
    summed: int,
    state: Array,
) -> tuple[Array, ...]:
    """The body gives the gradients of its carry, then of its rows, then of the `summed` shared inputs that have one."""
    body, carried, first_sum = _Body(ctx, closure), len(grad_last), len(ctx.outs) - summed

    def step(loop: _Pair, row: tuple[Arrays, Arrays, Array]) -> tuple[_Pair, _Pair]:
        (grad_carry, sums), (inputs, grad_y, state) = loop, row
        grads, reports = body([*inputs, *shared, *grad_carry, *grad_y], state)
        sums = [total + grad for total, grad in zip(sums, grads[first_sum:])]
        return (grads[:carried], sums), (grads[carried:first_sum], reports)

    zeros = [jnp.zeros(out.shape, out.dtype) for out in ctx.outs[first_sum:]]
    rows = stacked, grad_ys, _states(state, draws, stacked)
    (grad_init, sums), (grad_xs, reports) = lax.scan(step, (grad_last, zeros), rows, reverse=True)
    body.report_first(reports)
    return *grad_init, *grad_xs, *sums

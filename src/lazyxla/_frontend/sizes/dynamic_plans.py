"""Plans a call with dynamic sizes as the same call at stand-in sizes, which are then replaced by variables.

The stand-ins differ from one another and from every fixed size of the call. So if PyTorch accepts them, it accepts the
call without any two sizes happening to be equal, and each size of a result shows where it came from.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from lazyxla._engine import interrupts
from lazyxla._engine.engine import engine
from lazyxla._frontend import inference, size_rules
from lazyxla._frontend.layout import Layout, Layouts, layout_of
from lazyxla._frontend.plans import Plan, make_plan
from lazyxla._frontend.sizes import expr, padded
from lazyxla._frontend.sizes.dynamic_call import DynamicCall
from lazyxla._frontend.sizes.expr import Dims, Expr
from lazyxla._frontend.sizes.padded import Padded
from lazyxla._ir.nested import map_to_lists
from lazyxla._ir.op import Op
from lazyxla._ir.padding import Extent, Variable, padded_op, with_integers
from lazyxla._lowering import schemas
from lazyxla._lowering.padding.table import rule_for, varying_positions
from lazyxla._lowering.registry import Unsupported
from lazyxla._lowering.trace import traced_op
from lazyxla._tables import remember

#: How far from their bounds the symbols are tried, for an op whose sizes depend on one another.
_DISTANCES = (0, -1, -2, -3, *range(1, 13), 29, 101)
_PLANS_KEPT = 2048
#: What PyTorch raises for a bad call. Some of its meta kernels assert.
_REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError)

StandIns = Callable[[Expr], Any]


class Emptiness(NamedTuple):
    """The error for a dynamic size that must not be 0, as that of a maximum."""

    size: int
    error: type[Exception]
    message: str


class DynamicPlan(NamedTuple):
    """All that recording needs. Dynamic sizes are numbered as `DynamicCall.signature` lists them."""

    at_stand_ins: Plan
    #: The dynamic size that each stand-in stands for.
    sizes: dict[int, int]
    #: The padded op, and the dynamic sizes that it takes after its other inputs.
    op: Op | None
    variables: Sequence[int]
    emptiness: Sequence[Emptiness]

    def shape_of(self, layout: Layout, dynamic: Sequence[Expr]) -> Dims:
        """The real sizes of one of the results."""
        return tuple([dynamic[self.sizes[size]] if size in self.sizes else size for size in layout.shape])


class Planned(NamedTuple):
    """A call that is ready to be recorded."""

    call: DynamicCall
    plan: DynamicPlan
    dynamic: list[Expr]
    requirements: Sequence[size_rules.Requirement]


_plans: dict[tuple[object, ...], DynamicPlan | None] = {}


def find(call: DynamicCall) -> Planned | None:
    """None if the call cannot be recorded with these expressions for sizes."""
    try:
        computed, requirements = call.apply_size_rule()
    except size_rules.REFUSALS:
        return None
    signature, dynamic = call.signature(computed)
    try:
        plan = _plans[signature]
    except KeyError:
        with interrupts.deferred():
            plan = remember(_plans, signature, _make(call, computed, dynamic, requirements), _PLANS_KEPT)
    return plan and Planned(call, plan, dynamic, requirements)


def ask_pytorch(call: DynamicCall, value_of: StandIns) -> tuple[Layouts, ...] | Exception:
    """What the call returns or raises at these values of its dynamic sizes."""
    bound = schemas.bind(call.form.op, (), _arguments(call, value_of))
    layouts = map_to_lists(lambda x: layout_of(x) if isinstance(x, torch.Tensor) else x, bound.values())
    try:
        return inference.infer(call.form.op, dict(zip(bound, layouts)))
    except _REFUSALS as error:
        return error


def _make(
    call: DynamicCall, computed: Dims, dynamic: list[Expr], requirements: Sequence[size_rules.Requirement]
) -> DynamicPlan | None:
    if dynamic and not (call.form.declaration and rule_for(call.form.name)):
        return None
    for value_of in _stand_ins(call, computed, dynamic):
        if not all(value_of(condition) for condition, _ in requirements):
            continue
        try:
            plan = make_plan(call.form.op, call.form.lowered_op, (), _arguments(call, value_of), is_guess=True)
        except _REFUSALS:
            continue
        return None if plan is None else _with_variables(call, plan, computed, dynamic, value_of)
    return None


def _stand_ins(call: DynamicCall, computed: Dims, dynamic: list[Expr]) -> Iterator[StandIns]:
    fixed = {0, 1, *(size for size in (*computed, *dict(call.integers())) if isinstance(size, int))}
    if call.form.size_rule is None:
        values: dict[Expr, int] = {}
        for size in dynamic:
            values[size] = next(n for n in itertools.count(_bound(size)) if n not in (*fixed, *values.values()))
        yield lambda size: values.get(size) or size.kind(1)
        return
    # The op's sizes are related, so the stand-ins must be values that the expressions could have together.
    for distance in _DISTANCES:
        value_of = _at_distance(distance)
        found = set(map(value_of, dynamic))
        if len(found) == len(dynamic) and found.isdisjoint(fixed):
            yield value_of


def _bound(size: Expr) -> int:
    """Some integers, such as a shift, have none."""
    return size.high if isinstance(size.high, int) and size.high > 0 else 0


def _at_distance(distance: int) -> StandIns:
    values: dict[expr.Symbol, int] = {}

    def of_symbol(symbol: expr.Symbol) -> int:
        # Each symbol moves at its own rate, so that no ratio between two of them lasts.
        return values.setdefault(symbol, max(expr.bound(symbol) + distance * (1 + len(values) * abs(distance)), 2))

    return lambda size: expr.evaluate(size, of_symbol)


def _arguments(call: DynamicCall, value_of: StandIns) -> dict[str, object]:
    def stand_in(value: object) -> object:
        if type(value) is Padded:
            shape = tuple(value_of(size) if isinstance(size, Expr) else size for size in value.shape)
            return padded.dense_like(shape, value.layout).on_meta()
        return value_of(value) if isinstance(value, Expr) else value

    return dict(zip(call.arguments, map_to_lists(stand_in, call.arguments.values())))


def _with_variables(
    call: DynamicCall, plan: Plan, computed: Dims, dynamic: list[Expr], value_of: StandIns
) -> DynamicPlan | None:
    sizes = {value_of(size): index for index, size in enumerate(dynamic)}
    if plan.op is None or not dynamic:
        return DynamicPlan(plan, sizes, plan.op, (), ())
    bounded = {*computed, *(size for size, is_size in call.integers() if is_size)}
    variables = [Variable(at, expr.bound(size) if size in bounded else None) for at, size in enumerate(dynamic)]

    def variable(integer: int) -> Extent:
        return variables[sizes[integer]] if integer in sizes else integer

    exact = plan.op
    padding = with_integers(exact.args, exact.outs, varying_positions(exact.name), variable, variable)
    op, indices = padded_op(exact.name, padding)
    try:
        traced_op(op.name, op.args, op.outs, engine.options())
    except Unsupported:
        return None
    return DynamicPlan(plan, sizes, op, indices, list(_emptiness(call, dynamic, value_of)))


def _emptiness(call: DynamicCall, dynamic: list[Expr], value_of: StandIns) -> Iterator[Emptiness]:
    """Ops of several tensors are left out. Their lowerings check indices, and their size rules all else."""
    if len(call.tensors()) != 1 or call.form.size_rule:
        return
    for index, empty in enumerate(dynamic):
        if empty.low <= 0 and isinstance(error := ask_pytorch(call, _with_zero(empty, value_of)), Exception):
            yield Emptiness(index, type(error), str(error))


def _with_zero(empty: Expr, value_of: StandIns) -> StandIns:
    return lambda size: 0 if size is empty else value_of(size)

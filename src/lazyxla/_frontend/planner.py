"""Finds the plan for a signature that a recorder has not met, and keeps the plans of all ops within one budget."""

import contextlib
import weakref
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from lazyxla import _torch_private
from lazyxla._engine import interrupts
from lazyxla._frontend import size_rules
from lazyxla._frontend.plans import Plan, is_input, make_plan
from lazyxla._frontend.siblings import Sibling, Signature, Underivable, without_sizes
from lazyxla._lowering import schemas
from lazyxla._tables import remember
from lazyxla._torch_private import OpOverload

#: The most plans that all ops together keep.
MAX_PLANS = 8192
#: The most plans that one op keeps of those that were traced. A trace takes some fifty times the memory of a plan.
MAX_TRACED_PLANS = 512


class _Kinship(NamedTuple):
    """A call, split into what it shares with its siblings and what it does not."""

    key: tuple[object, ...]
    sizes: list[Any]
    constants: dict[int, object]


class Planner:
    """The plans for calls to `op`, which is `lowered_op` or an in-place or `out=` form of it."""

    _all: ClassVar[weakref.WeakSet["Planner"]] = weakref.WeakSet()
    _plans_in_all: ClassVar[int] = 0

    def __init__(self, op: OpOverload, lowered_op: OpOverload) -> None:
        self.op, self.lowered_op = op, lowered_op
        #: By signature. None means that such calls run on the CPU.
        self.plans: dict[Signature, Plan | None] = {}
        self._traced_plans = 0
        self._siblings: dict[tuple[object, ...], Sibling] = {}
        schema = _torch_private.schema(lowered_op)
        name = _torch_private.full_name(schema)
        self._declaration = declared = size_rules.declaration_of(name)
        #: The positions of the arguments that are part of the op, and yet may differ between siblings.
        self._varying = [
            position
            for position, argument in enumerate(schema.arguments)
            if declared and argument.name in (*declared.sizes, *declared.numbers) and not is_input(argument, name)
        ]
        self._all.add(self)

    def find(self, signature: Signature, args: tuple[object, ...], kwargs: dict[str, object]) -> Plan | None:
        """The plan for the call, or None if it must run on the CPU. Raises what the CPU would."""
        if signature in self.plans:
            return self.plans.get(signature)
        kinship = self._kinship(signature, args, kwargs)
        plan = self._derive(signature, kinship) if kinship else None
        if plan is None:
            plan = self._make(signature, kinship, args, kwargs)
        if Planner._plans_in_all >= MAX_PLANS:
            self.forget_plans()
        Planner._plans_in_all += 1
        self.plans[signature] = plan
        return plan

    @classmethod
    def forget_plans(cls) -> None:
        """Empties every op's table. The siblings stay, so most plans that are still in use come back cheaply."""
        for planner in list(cls._all):
            planner.plans.clear()
            planner._traced_plans = 0
        Planner._plans_in_all = 0

    def _kinship(self, signature: Signature, args: tuple[object, ...], kwargs: dict[str, object]) -> _Kinship | None:
        """None if the op is not declared, or if its rule refuses the call."""
        declaration = self._declaration
        if declaration is None:
            return None
        if not (declaration.rule or declaration.regime or self._varying):
            return _Kinship(*without_sizes(signature, ()), {})
        bound = schemas.bind(self.op, args, kwargs)
        values = list(map(_plain, bound.values()))
        try:
            computed = size_rules.apply(declaration.rule, bound, values) or ()
            regime = size_rules.apply(declaration.regime, bound, values)
        except size_rules.REFUSALS:
            return None
        key, sizes = without_sizes(signature, computed)
        return _Kinship((key, regime), sizes, {position: values[position] for position in self._varying})

    def _derive(self, signature: Signature, kinship: _Kinship) -> Plan | None:
        sibling = self._siblings.get(kinship.key)
        try:
            return sibling.derive(signature, kinship.sizes, kinship.constants) if sibling else None
        except Underivable:
            return None

    def _make(
        self, signature: Signature, kinship: _Kinship | None, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Plan | None:
        with interrupts.deferred():
            plan = make_plan(self.op, self.lowered_op, args, kwargs)
        if plan and kinship:
            with contextlib.suppress(Underivable):
                remember(self._siblings, kinship.key, Sibling(plan, signature, kinship.sizes), MAX_TRACED_PLANS)
        if self._traced_plans >= MAX_TRACED_PLANS:
            self.plans.clear()
            self._traced_plans = 0
        self._traced_plans += 1
        return plan


def _plain(value: object) -> object:
    """The argument as a size rule takes it: a shape for a tensor, and a tuple for a list."""
    if type(value) is list:
        return tuple(map(_plain, value))
    return tuple(value.shape) if isinstance(value, Tensor) else value

"""Checks the declarations of `size_rules`: a plan that is derived from a sibling must be the one that PyTorch gives.

    python -m sweep.new_sizes [pattern of entries] [seed]

It takes the ops' calls from the database's samples, and repeats each at other sizes, good and bad, with other strides.
"""

import collections
import contextlib
import random
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._engine.engine import engine
from lazyxla._frontend import planner, plans
from lazyxla._frontend.layout import Layout
from lazyxla._frontend.size_rules import DECLARATIONS, declaration_of
from lazyxla._ir.nested import map_to_lists, map_to_tuples
from lazyxla._lowering import schemas
from lazyxla._lowering.trace import LoweredOp

#: Small sizes are often equal by chance, and cross the constants of a call. Some kernels change at the larger ones.
SIZES = (2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 17, 27)
#: The CPU's kernels crash on some strides: those of an input without a batch, and those of expanded offsets.
_CRASHING = ("aten::adaptive_max_pool3d_backward", "aten::_embedding_bag", "aten::_embedding_bag_forward_only")


class Call(NamedTuple):
    planner: planner.Planner
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class NoSibling(Exception):
    """The call would take the full path, which needs no check."""


@dataclass
class Audit:
    #: The calls whose plans were made in full.
    made: list[Call] = field(default_factory=list)
    #: By op, how many derived plans were compared with full ones.
    compared: collections.Counter[str] = field(default_factory=collections.Counter)
    differences: list[str] = field(default_factory=list)
    #: Whether a call with no sibling raises `NoSibling`.
    only_derives: bool = False


def _name(op: Any) -> str:
    return _torch_private.full_name(_torch_private.schema(op))


def _text(value: object) -> object:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)}{value.stride()}"
    return f"{value.dtype}{list(value.shape)}{value.stride}" if isinstance(value, Layout) else value


def _summary(plan: plans.Plan | None) -> object:
    if plan is None:
        return "a fallback"
    op = plan.op and (plan.op.name, plan.op.args, plan.op.outs)
    return repr((op, map_to_tuples(_text, (plan.new, plan.writes, plan.single, plan.is_flat))))


def _full_plan(call: Call) -> object:
    try:
        plan = plans.make_plan(call.planner.op, call.planner.lowered_op, call.args, call.kwargs)
        if plan and plan.op and None in plan.op.outs:
            # A derived op is first traced when it is compiled, from outs that already lack these results.
            LoweredOp(plan.op.name, plan.op.args, plan.op.outs, engine.options()).trace()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return _summary(plan)


@contextlib.contextmanager
def auditing() -> Iterator[Audit]:
    """Compares each plan that is derived in the block with the full one."""
    audit, find = Audit(), planner.Planner.find

    def checked_find(self: planner.Planner, signature: Any, args: Any, kwargs: Any) -> plans.Plan | None:
        call, count = Call(self, args, kwargs), len(audit.made)

        def make_plan(*arguments: Any) -> plans.Plan | None:
            if audit.only_derives:
                raise NoSibling
            audit.made.append(call)
            return plans.make_plan(*arguments)

        with mock.patch.object(planner, "make_plan", make_plan):
            plan = find(self, signature, args, kwargs)
        if plan and len(audit.made) == count:
            audit.compared[_name(self.lowered_op)] += 1
            if (derived := _summary(plan)) != (full := _full_plan(call)):
                arguments = map_to_lists(_text, (*args, *kwargs.items()))
                audit.differences.append(f"{self.op}{arguments}\n  derived: {derived}\n  in full: {full}")
        return plan

    planner.Planner.forget_plans()
    with mock.patch.object(planner.Planner, "find", checked_find), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield audit


def strided(shape: list[int], dtype: torch.dtype, style: int) -> Tensor:
    """A tensor that is contiguous for style 0. Any other seeds a choice of permuting, slicing and expanding it."""
    if not style:
        return torch.empty(shape, dtype=dtype, device="xla")
    choices, dims = random.Random(style), list(range(len(shape)))
    order = choices.choice([dims[::-1], dims[1:2] + dims[:1:-1] + dims[:1], choices.sample(dims, len(dims))])
    strides, span = [0] * len(shape), 1
    for dim in order:
        change = choices.choice(["none"] * 9 + ["slice", "step", "expand"])
        if change != "expand":
            strides[dim] = span * (2 if change == "step" else 1)
            span = strides[dim] * (max(shape[dim], 1) + (3 if change == "slice" else 0))
    return torch.empty_strided(shape, strides, dtype=dtype, device="xla")


def _resized(call: Call, choices: random.Random, style: int, share: float) -> dict[str, Any]:
    """The call's arguments, in which each size above 1 has become another with probability `share`."""
    declaration = declaration_of(_name(call.planner.lowered_op))
    renamed: dict[int, int] = {0: 0, 1: 1}
    styles = random.Random(style)

    def resize(size: Any) -> Any:
        if type(size) is not int or abs(size) > 1000:
            return size
        new = renamed.setdefault(abs(size), choices.choice(SIZES) if choices.random() < share else abs(size))
        return -new if size < 0 else new

    def remake(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.is_cpu:
            return value
        return strided(list(map(resize, value.shape)), value.dtype, style and styles.choice([0, style, style + 1]))

    varying = (*declaration.sizes, *declaration.numbers)
    bound = schemas.bind(call.planner.op, call.args, call.kwargs)
    return {name: map_to_lists(resize if name in varying else remake, [value])[0] for name, value in bound.items()}


def repeat_at_other_sizes(audit: Audit, call: Call, choices: random.Random, styles: int, tries: int) -> None:
    """For each of some styles of strides, gives the call a sibling, and then tries other sizes."""
    name = _name(call.planner.lowered_op)
    if declaration_of(name) is None:
        return
    styles = 1 if name in _CRASHING else styles
    for style in [0, *choices.sample(range(1, 1 << 30), styles - 1)]:
        for attempt in range(tries + 1):
            audit.only_derives = attempt > 0
            with contextlib.suppress(Exception), torch.no_grad():
                schemas.call(call.planner.op, _resized(call, choices, style, choices.choice([0.4, 1]) * (attempt > 0)))
    audit.only_derives = False


def check_entry(audit: Audit, name: str, seed: int, samples: int, styles: int, tries: int) -> None:
    """Runs samples of one of the database's entries forward, backward and in place, and repeats their calls."""
    from sweep.entries import ENTRIES
    from sweep.modes import moved

    entry, choices = ENTRIES[name], random.Random(f"{name}{seed}")
    supported = entry.supported_dtypes("cpu")
    dtype = next((x for x in (torch.float32, torch.int64) if x in supported), None)
    needs_grad = dtype == torch.float32 and entry.supports_autograd
    found = list(entry.sample_inputs("cpu", dtype, requires_grad=needs_grad)) if dtype else []
    for sample in choices.sample(found, min(samples, len(found))):
        audit.made.clear()
        with contextlib.suppress(Exception):
            first, args, kwargs = moved((sample.input, sample.args, sample.kwargs), "xla", entry)
            result = entry(first, *args, **kwargs)
            result = result if isinstance(result, Tensor) else result[0]
            if result.requires_grad:
                result.backward(torch.empty_like(result))
            with torch.no_grad():
                entry.inplace_variant(first, *args, **kwargs)
        first = args = kwargs = result = None
        for call in audit.made.copy():
            repeat_at_other_sizes(audit, call, choices, styles, tries)


def main(pattern: str = "", seed: str = "0") -> None:
    from sweep.entries import ENTRIES

    with auditing() as audit:
        for name in filter(re.compile(pattern).search, ENTRIES):
            known = len(audit.differences)
            check_entry(audit, name, int(seed), samples=4, styles=3, tries=4)
            print(name, *audit.differences[known:], sep="\n", flush=True)
    print(f"{audit.compared.total()} plans of {len(audit.compared)} ops compared, {len(audit.differences)} differ")
    print("Not reached:", *(name for name in DECLARATIONS if name not in audit.compared))
    sys.exit(bool(audit.differences))


if __name__ == "__main__":
    main(*sys.argv[1:])

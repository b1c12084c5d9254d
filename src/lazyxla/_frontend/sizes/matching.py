"""Plans a call that is valid only if a dynamic size equals another size, whose expression differs.

If the other size is fixed, as in `x[mask] + torch.ones(3)`, the program checks that the two match. Otherwise both are
read.
"""

import itertools
from typing import NamedTuple

import torch

from lazyxla._engine import interrupts
from lazyxla._frontend import size_rules, storage
from lazyxla._frontend.layout import Layout
from lazyxla._frontend.sizes import dynamic_plans, expr, in_graph, on_host, padded, shape_checks
from lazyxla._frontend.sizes.dynamic_call import DynamicCall
from lazyxla._frontend.sizes.dynamic_plans import Planned
from lazyxla._frontend.sizes.expr import Dim, Dims, Expr
from lazyxla._frontend.sizes.padded import NoRule, Padded
from lazyxla._ir.nested import flatten
from lazyxla._tables import remember

_MATCHES_KEPT = 512


class _Match(NamedTuple):
    """The only values of a dynamic size at which a call is valid."""

    length: int
    #: The size may also be 1, and then broadcasts to `length`.
    broadcasts: bool = False
    #: What PyTorch raises at any other value.
    error: type[Exception] = RuntimeError


_matches: dict[tuple[object, ...], _Match | None] = {}


def with_fixed_size(call: DynamicCall) -> Planned | None:
    """Replaces the call's one size from data by the only fixed size that it can have, which the program checks."""
    sizes = call.dynamic_sizes()
    if len(sizes) != 1 or on_host.is_known(size := sizes[0]):
        return None
    if any(isinstance(value, Expr) for value in flatten(call.arguments.values())) or not (match := _find(call, size)):
        return None
    planned = dynamic_plans.find(
        call.replacing({size: match.length}, _stretched if match.broadcasts else Padded.resized)
    )
    if planned:
        holds = expr.compare("eq", size, match.length)
        if match.broadcasts:
            holds = expr.apply("or_", holds, expr.compare("eq", size, 1))
        expected = f"{match.length} or 1" if match.broadcasts else match.length
        message = f"{call.form.op.name()}: a dynamic size is {{value}}, but must be {expected} to match the other sizes"
        in_graph.require(holds, match.error, message, size)
    return planned


def _find(call: DynamicCall, size: Expr) -> _Match | None:
    try:
        computed, requirements = call.apply_size_rule()
    except size_rules.REFUSALS:
        return None
    for condition, _ in requirements:
        if condition.op == "eq" and expr.is_integer(difference := condition.args[0]):
            for length in (size - difference, size + difference):
                if isinstance(length, int):
                    return _Match(length)
    signature = call.signature(computed)[0]
    if signature not in _matches:
        with interrupts.deferred():
            return remember(_matches, signature, _by_trial(call, size), _MATCHES_KEPT)
    return _matches.get(signature)


def _by_trial(call: DynamicCall, size: Expr) -> _Match | None:
    """Asks PyTorch. Beyond its size rule, an op cares only which sizes are equal, so a few values stand for all."""
    if "_backward" in call.form.name:  # The CPU's kernel would trust the sizes that are tried.
        return None
    fixed = {0, 1, *(length for length, _ in call.integers() if isinstance(length, int))}
    unrelated = next(length for length in itertools.count(2) if length not in fixed)
    if not _passes_size_rule(call, size, unrelated):
        return None
    if not isinstance(refusal := _result_shapes(call, unrelated), Exception):
        return None  # The call is valid, and it was the padding rule that declined.
    tried = {length: _result_shapes(call, length) for length in fixed if 0 <= length <= size.high}
    valid = {length: shapes for length, shapes in tried.items() if not isinstance(shapes, Exception)}
    if len(valid) == 1:
        return _Match(next(iter(valid)), False, type(refusal))
    if len(valid) == 2 and 1 in valid:
        (length,) = valid.keys() - {1}
        # Elsewhere a size that is there twice could broadcast in one place, and limit an index in the other.
        is_plain = torch.Tag.pointwise in call.form.lowered_op.tags or list(call.integers()).count((size, True)) == 1
        if is_plain and valid[length] == valid[1]:
            return _Match(length, True, type(refusal))
    return None


def _result_shapes(call: DynamicCall, length: int) -> list[tuple[int, ...]] | Exception:
    results = dynamic_plans.ask_pytorch(call, lambda size: length)
    return results if isinstance(results, Exception) else [x.shape for x in flatten(results) if isinstance(x, Layout)]


def _passes_size_rule(call: DynamicCall, size: Expr, length: int) -> bool:
    try:
        call.replacing({size: length}, lambda x, shape: x._replace(shape=shape)).apply_size_rule()
    except size_rules.REFUSALS:
        return False
    return True


def _stretched(x: Padded, shape: Dims) -> Padded:
    """`x` at fixed sizes, each of which its dynamic size either equals, or broadcasts to from 1."""
    if x.shape == shape or 0 in shape:
        return x.resized(shape)
    tensor = x.resized(shape).to_buffer()
    for dim, size in enumerate(x.shape):
        if isinstance(size, Expr):
            tensor = torch.where(storage.from_node(in_graph.node_of(size)) == 1, tensor.narrow(dim, 0, 1), tensor)
    return padded.from_buffer(tensor, shape)


def with_equal_sizes(call: DynamicCall) -> Planned:
    """Reads the sizes, and gives those that are equal one expression, as few of them as the op needs."""
    dynamic = call.dynamic_sizes()
    on_host.read_all(dynamic)
    firsts: dict[int, Dim] = {}
    among_themselves: dict[Dim, Dim] = {size: firsts.setdefault(on_host.read(size), size) for size in dynamic}
    fixed = {size for size, _ in call.integers() if isinstance(size, int)} - {1}
    for lengths in ((), fixed, {*fixed, 1}):
        choices = [value for value in firsts if value in lengths]
        for chosen in itertools.chain.from_iterable(
            itertools.combinations(choices, n) for n in range(len(choices) + 1)
        ):
            as_fixed: dict[Dim, Dim] = {size: on_host.read(size) for size in dynamic if on_host.read(size) in chosen}
            if planned := dynamic_plans.find(call.replacing({**among_themselves, **as_fixed}, Padded.resized)):
                for size, length in as_fixed.items():
                    if length == 1:
                        shape_checks.pin(size)
                return planned
    raise NoRule

"""Fits a graph in which some sizes are 1 to the skeleton of the same code at larger sizes.

A skeleton keeps its sizes of 1, because they broadcast. A batch with one box in some of its images would so have a
skeleton for each choice of those images. But most padding rules are right for a size of 1 too, if none broadcasts.
"""

import array
import functools
import itertools
import operator
from collections.abc import Hashable

import numpy as np

from lazyxla._ir.graph import Graph
from lazyxla._ir.op import Op
from lazyxla._ir.padding import Padding, padding_of, with_integers
from lazyxla._lowering.padding.table import Template, rule_for, varying_positions
from lazyxla._passes.skeleton import Skeleton, keeps_its_sizes
from lazyxla._passes.variables import FIXED, Variables

#: Their lowerings take another way for a size of 1, with other results: another draw, or a norm that cannot overflow.
_DIFFERENT_AT_ONE = ("aten::multinomial", "aten::linalg_vector_norm", "aten::norm.")


def wiring(graph: Graph) -> Hashable:
    """Equal for graphs that differ only in their ops' arguments and types."""
    return tuple(map(operator.attrgetter("name"), graph.ops)), graph.edges, graph.outputs, graph.writes


def as_guest(skeleton: Skeleton, model: Skeleton, variables: Variables) -> Skeleton | None:
    """`model` with the integers of another skeleton of its wiring, which differs only in that some variables are 1."""
    differing = list(itertools.compress(itertools.count(), map(operator.ne, skeleton.forms, model.forms)))
    words, integers_like = list(skeleton.words), functools.cache(_integers_like)
    for position in differing:
        if (integers := integers_like(skeleton.graph.ops[position], model.graph.ops[position])) is None:
            return None
        words[position] = integers
    if not differing:
        return None
    guest = model.with_words(words)
    is_size, labels = guest.is_size(), variables.labels
    is_one = is_size & (guest.integers == 1)
    if (labels[is_one] == FIXED).any():
        return None
    if np.isin(labels[is_size & ~is_one], labels[is_one]).any():
        # Sizes that have always been equal have come apart. Within one op, that may be a broadcast.
        for span in map(guest.spans().__getitem__, differing):
            if np.isin(labels[span][is_size[span] & ~is_one[span]], labels[span][is_one[span]]).any():
                return None
    return guest


def _integers_like(op: Op, model: Op) -> bytes | None:
    """The integers of `op` in the places of those of `model`."""
    rule = rule_for(op.name)
    if padding_of(op) or padding_of(model) or keeps_its_sizes(op) or (op.is_call and not rule):
        return None
    if op.name.startswith(_DIFFERENT_AT_ONE):
        return None
    args: Template | None = op.args
    model_args = model.args
    if rule and rule.restate:
        args = rule.restate_like(op.args, model.args) if rule.restate_like else rule.restate(op.args)
        model_args = rule.restate(model.args)
    if args is None:
        return None
    (form, found), (model_form, model_found) = _taken_apart(op, args), _taken_apart(model, model_args)
    if repr(form) != repr(model_form):
        return None
    sizes = ((own, other) for (own, is_size), (other, _) in zip(found, model_found) if is_size)
    if any(own != other and (other <= 1 or own == 0) for own, other in sizes):
        return None
    kept = (own for (own, is_size), (other, _) in zip(found, model_found) if other > 1 or not is_size)
    return array.array("q", kept).tobytes()


def _taken_apart(op: Op, args: Template) -> tuple[Padding, list[tuple[int, bool]]]:
    """The op with none of its sizes and varying integers, and each of those with whether it is a size."""
    found: list[tuple[int, bool]] = []

    def take(is_size: bool, integer: int) -> int:
        found.append((integer, is_size))
        return 0

    size, integer = functools.partial(take, True), functools.partial(take, False)
    return with_integers(args, op.outs, varying_positions(op.name), size, integer), found

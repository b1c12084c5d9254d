"""Explains compiles, and warns once about a loop that keeps causing them."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence

from lazyxla._backend.program import Program
from lazyxla._diagnostics import places
from lazyxla._errors import RecompileWarning
from lazyxla._ir import difference
from lazyxla._ir.difference import Difference
from lazyxla._ir.graph import Graph
from lazyxla._ir.op import Number

#: More versions of one graph than a start, an end and a few buckets or branches would give.
_TOO_MANY = 8
_NEW_GRAPH_REMEDY = "None is needed if it happens once. lazyxla.initialize_cache saves it in later runs."


class CompileHistory:
    """For each function of the user's, how many programs it has compiled, and how many were versions of others."""

    def __init__(self) -> None:
        self._compiles: Counter[tuple[str, ...]] = Counter()
        self._versions: Counter[tuple[str, ...]] = Counter()

    def note(
        self,
        graph: Graph,
        numbers: Mapping[int, Number],
        latest: Sequence[Program],
        wants_cause: bool,
        known: Difference | None,
    ) -> Difference | None:
        """Counts a compile that is about to happen, and says why none of the `latest` programs will do.

        Comparing graphs takes time, so the answer may be None unless the caller `wants_cause` or it is `known`.
        """
        if known and known.settles:
            return known
        place = places.current()
        caller = _functions_at(place)
        self._compiles[caller] += 1
        if not wants_cause and (self._compiles[caller] == 1 or self._versions[caller] >= _TOO_MANY):
            return None
        if (found := known or _difference(graph, numbers, latest)) is None:
            return Difference(f"a new graph of {len(graph.calls)} ops", _NEW_GRAPH_REMEDY)
        if found.settles:
            return found
        self._versions[caller] += 1
        if self._versions[caller] == _TOO_MANY and place:
            message = (
                f"This code keeps compiling: {self._compiles[caller]} programs so far. The last time, {found.reason}. "
                f"{found.remedy} `with lazyxla.explain():` shows each cause with its line."
            )
            warnings.warn_explicit(message, RecompileWarning, place.file, place.line)
        return found


def _functions_at(place: places.Place | None) -> tuple[str, ...]:
    """The user's function, and the library's that it has reached. One call such as `Trainer.train` has many loops."""
    return (place.file, place.function, *_functions_at(place.via)) if place else ()


def _difference(graph: Graph, numbers: Mapping[int, Number], latest: Sequence[Program]) -> Difference | None:
    old = difference.nearest(graph, [program.graph for program in latest])
    if old is None:
        return None
    return difference.between(old, graph, next(each.constants for each in latest if each.graph is old), numbers)

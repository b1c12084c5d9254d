"""Explains compiles, and warns once about a loop that keeps causing them."""

import warnings
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence

from lazyxla._diagnostics import places
from lazyxla._diagnostics.events import Event
from lazyxla._diagnostics.places import Place
from lazyxla._errors import RecompileWarning
from lazyxla._ir import difference, tape
from lazyxla._ir.cut import Cut
from lazyxla._ir.difference import Difference, Graph
from lazyxla._ir.node import Node, Op

#: More versions of one graph than a start, an end and a few buckets or branches would give.
_TOO_MANY = 8

#: For each function of the user's, how many programs it has compiled, and how many were versions of others.
_compiles: Counter[tuple[str, str]] = Counter()
_versions: Counter[tuple[str, str]] = Counter()
_recorded_at: weakref.WeakKeyDictionary[Node, Place | None] = weakref.WeakKeyDictionary()


def track_lines(enabled: bool) -> None:
    tape.make_node = _make_tracked_node if enabled else Node


def _make_tracked_node(op: Op, inputs: Sequence[Node]) -> Node:
    node = Node(op, inputs)
    _recorded_at[node] = places.current()
    return node


def examine(cut: Cut, graph: Graph, earlier: Iterable[Graph], event: Event | None, cause: Difference | None) -> None:
    """Fills in the event, if there is one, for a graph that is about to be compiled. The `cause` may be known."""
    if cause:
        if event:
            event.reason, event.remedy = cause.reason, cause.remedy
        return
    place = places.current()
    caller = (place.file, place.function) if place else ("", "")
    _compiles[caller] += 1
    if event is None and (_compiles[caller] == 1 or _versions[caller] >= _TOO_MANY):
        return
    old = difference.nearest(graph, earlier)
    if old is None:
        if event:
            event.reason = f"a new graph of {len(graph.calls)} ops"
            event.remedy = "None is needed if it happens once. lazyxla.initialize_cache saves it in later runs."
        return
    found = difference.between(old, graph)
    if event:
        event.reason, event.remedy = found.reason, found.remedy
        event.place = (found.slot is not None and _recorded_at.get(cut.nodes[found.slot])) or event.place
    _versions[caller] += 1
    if _versions[caller] == _TOO_MANY and place:
        message = (
            f"This code keeps compiling: {_compiles[caller]} programs so far. The last time, {found.reason}. "
            f"{found.remedy} `with lazyxla.explain():` shows each cause with its line."
        )
        warnings.warn_explicit(message, RecompileWarning, place.file, place.line)

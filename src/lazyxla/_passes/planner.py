"""Decides how a graph is to run: as it is, padded, or in pieces."""

import enum
import weakref
from collections import OrderedDict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from lazyxla._diagnostics import places
from lazyxla._ir.difference import Difference
from lazyxla._ir.graph import Graph
from lazyxla._ir.op import Number
from lazyxla._lowering.options import CompileOptions
from lazyxla._passes.explaining import CAUSES_OF_EXACT, NEVER_REPEATS, cause_of_constants, cause_of_obstacle
from lazyxla._passes.family import Choice, Family, Unpadded
from lazyxla._passes.ones import wiring
from lazyxla._passes.skeleton import Skeleton
from lazyxla._passes.structure import Habit, Habits
from lazyxla._tables import remember

_FAMILIES_KEPT, _KEPT_OF_ONE_WIRING = 1024, 16


class Role(enum.Enum):
    """What a graph is to the launch that it belongs to."""

    #: All of it, and it may be split.
    DIVISIBLE = enum.auto()
    #: All of it, and it must stay one program, as under `full_graph=True`.
    WHOLE = enum.auto()
    PIECE = enum.auto()


class Exact(NamedTuple):
    """The graph runs as it is."""

    #: Why it is not padded, if it could have been.
    cause: Difference | None = None


class Padded(NamedTuple):
    """The graph runs as a padded version of its family's."""

    family: Family
    choice: Choice


class Pieces(NamedTuple):
    """The graph runs as several programs."""

    #: The positions of the ops that run alone. Those between two of them run together.
    alone: frozenset[int]
    cause: Difference


Plan: TypeAlias = Exact | Padded | Pieces


@dataclass(frozen=True, eq=False)
class _Entry:
    family: Family
    #: None for a family that began where no graph may be split.
    habit: Habit | None


class Planner:
    """Remembers the skeletons of the graphs that had no program."""

    def __init__(self) -> None:
        self._families: OrderedDict[tuple[Hashable, CompileOptions], _Entry] = OrderedDict()
        # Weak at both ends, because a family holds a graph.
        self._of_exact: weakref.WeakKeyDictionary[Graph, weakref.ref[_Entry]] = weakref.WeakKeyDictionary()
        #: The families whose graphs have the same ops and edges, which may differ only in which sizes are 1.
        self._by_wiring: dict[Hashable, deque[weakref.ref[_Entry]]] = {}
        self._habits = Habits()
        self._last_padded: weakref.WeakKeyDictionary[Habit, weakref.ref[Family]] = weakref.WeakKeyDictionary()

    def note_exact(self, graph: Graph, role: Role) -> None:
        """Takes note of a graph that runs by a program of its own, which it already has."""
        if (found := self._of_exact.get(graph)) and (entry := found()):
            _note(entry, graph, role)

    def plan(
        self,
        graph: Graph,
        numbers: Mapping[int, Number],
        results: Mapping[int, Sequence[int]],
        options: CompileOptions,
        is_compiled: bool,
        role: Role,
    ) -> Plan:
        """`results` and `is_compiled` are as for `Family.choose`."""
        own = skeleton = Skeleton(graph)
        key, may_split = (skeleton.key, options), role is Role.DIVISIBLE
        if entry := self._families.get(key):
            self._families.move_to_end(key)
        if not (is_compiled or (entry and entry.family.serves(own))):
            entry, skeleton = self._host_of(own, options) or (entry, own)
        if entry is None:
            habit = self._habits.of(skeleton, places.current()) if may_split and not is_compiled else None
            if habit and (pieces := _pieces_by_habit(habit, skeleton)):
                return pieces
            return self._found_family(skeleton, numbers, results, options, habit)
        _note(entry, graph, role)
        choice = entry.family.choose(skeleton, numbers, results, is_compiled, is_piece=role is Role.PIECE)
        if isinstance(choice, Unpadded):
            cause = CAUSES_OF_EXACT.get(choice)
        elif obstacles := choice.version.padded.obstacles:
            cause = cause_of_obstacle(graph, obstacles)
            if may_split and len(graph.calls) > len(obstacles) and entry.family.is_worth_splitting():
                return Pieces(frozenset(obstacles), cause)
        else:
            if skeleton is not own:
                entry.family.charge_guest(own, choice)
            if entry.habit:
                self._last_padded[entry.habit] = weakref.ref(entry.family)
            return Padded(entry.family, choice)
        self._of_exact.setdefault(graph, weakref.ref(entry))
        return Exact(cause)

    def _found_family(
        self,
        skeleton: Skeleton,
        numbers: Mapping[int, Number],
        results: Mapping[int, Sequence[int]],
        options: CompileOptions,
        habit: Habit | None,
    ) -> Plan:
        """A first graph runs as it is, unless the same line has shown which of its sizes will change."""
        family, found = Family(skeleton, numbers, options), self._last_padded.get(habit) if habit else None
        if (earlier := found and found()) and family.inherit(earlier):
            choice = family.choose(skeleton, numbers, results, is_compiled=False, is_piece=False)
            if isinstance(choice, Choice) and family.is_padded:
                self._add(_Entry(family, habit), skeleton, options)
                return Padded(family, choice)
            family = Family(skeleton, numbers, options)
        self._add(_Entry(family, habit), skeleton, options)
        return Exact()

    def _add(self, entry: _Entry, skeleton: Skeleton, options: CompileOptions) -> None:
        self._families[skeleton.key, options] = entry
        self._of_exact[skeleton.graph] = weakref.ref(entry)
        if len(self._families) > _FAMILIES_KEPT:
            self._families.popitem(last=False)
        key = wiring(skeleton.graph), options
        alike = self._by_wiring.pop(key, deque(maxlen=_KEPT_OF_ONE_WIRING))
        remember(self._by_wiring, key, alike, _FAMILIES_KEPT).append(weakref.ref(entry))

    def _host_of(self, skeleton: Skeleton, options: CompileOptions) -> tuple[_Entry, Skeleton] | None:
        """A family that takes the graph as a guest, and the skeleton in that family's form."""
        alike = (each() for each in self._by_wiring.get((wiring(skeleton.graph), options), ()))
        hosts = [(entry, guest) for entry in alike if entry and (guest := entry.family.as_guest(skeleton))]
        # If a program is to be compiled, it should be the one with the fewest sizes fixed at 1.
        return max(hosts, key=lambda host: (host[0].family.serves(host[1]), len(host[1].integers)), default=None)


def _pieces_by_habit(habit: Habit, skeleton: Skeleton) -> Pieces | None:
    """How to divide a graph whose skeleton is new, or None if it gets a program."""
    graph, changing = skeleton.graph, habit.changing_constants(skeleton)
    if habit.deserves_a_program(skeleton.key):
        return None
    if changing:
        return Pieces(changing, cause_of_constants(graph, changing))
    return Pieces(frozenset(graph.calls), NEVER_REPEATS)


def _note(entry: _Entry, graph: Graph, role: Role) -> None:
    entry.family.note(graph, is_piece=role is Role.PIECE)
    if entry.habit:
        entry.habit.note_reuse()

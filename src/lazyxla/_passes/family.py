"""The graphs that share a skeleton, and the choice of a program for each of them."""

import enum
import functools
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lazyxla._ir.graph import Graph
from lazyxla._ir.numbers import NumberRole
from lazyxla._ir.op import Number
from lazyxla._lowering.options import CompileOptions
from lazyxla._passes import ones, twins
from lazyxla._passes.bounds import BoundChooser, Bounds
from lazyxla._passes.likeness import Likeness
from lazyxla._passes.padding import PaddedGraph, work_of
from lazyxla._passes.skeleton import Skeleton
from lazyxla._passes.variables import Variables, fits
from lazyxla._passes.work import Work
from lazyxla._tables import remember

#: Sizes that come this many times running have begun a steady loop, until a run of them proves to be none.
_FIRST_PATIENCE = 3
_LONGEST_RUN_TO_OUTWAIT = 256
_SAMPLES_KEPT, _VERSIONS_KEPT, _TALLIES_KEPT = 6, 16, 256
#: A graph with an op that cannot be padded is compiled whole at this many more sizes, before it is split at that op.
_EXACT_BEFORE_SPLITTING = 2
#: The waste that earns a program, as a share of a compile. It starts low, since most of a loop's steps are yet to come.
_FIRST_PRICE, _RISE_IN_PRICE = 0.25, 2
#: Changing the padding of another program's result makes the host wait for that program.
_TO_REFIT = 200_000
#: Results of exact programs are common in a family if most launches have some. A lead is counted up to this.
_MOST_LEAD = 4


class Unpadded(enum.Enum):
    """Why a graph runs at its exact sizes."""

    #: It has a program, or has had one.
    KNOWN = enum.auto()
    STEADY = enum.auto()
    #: Its padding has wasted enough to pay for a compile.
    FREQUENT = enum.auto()
    TOO_LARGE = enum.auto()


class Version(NamedTuple):
    """One padded graph of a family."""

    padded: PaddedGraph
    work: Work
    #: The work at the bounds.
    cost: int


class Choice(NamedTuple):
    """A version, with the values of its variables in the graph that is to run."""

    version: Version
    values: list[int]

    @property
    def padding_share(self) -> float:
        """How much of the device's work goes into padding."""
        return 1 - self.version.work(self.values) / max(self.version.cost, 1)


class Family:
    """Chooses between the exact graph and the padded versions.

    A program is compiled once enough work has been wasted for lack of it.
    """

    def __init__(self, first: Skeleton, numbers: Mapping[int, Number], options: CompileOptions) -> None:
        self._options = options
        # It also keeps alive the functions and subgraphs that the skeleton's key has only the names of.
        self._first = first
        self._variables = Variables(first.integers, first.is_size())
        self._work: Work | None = None
        self._chooser: BoundChooser | None = None
        #: The integers of some graphs, and the largest value that each has had.
        self._samples, self._largest = deque([first.integers], _SAMPLES_KEPT), first.integers
        self._first_numbers = {at: x for at, x in numbers.items() if _may_be_compiled_in(first.graph, at)}
        self._moving: set[int] = set()
        self._versions: deque[Version] = deque(maxlen=_VERSIONS_KEPT)
        #: Bounds at which a program did not fit in memory.
        self._too_large: list[tuple[Variables, Bounds]] = []
        #: The work that exact programs would have saved, by the values of the variables.
        self._waste: dict[tuple[int, ...], int] = {}
        #: By the shapes of the results of exact programs that had to be padded: the values of the variables, unless
        #: those have differed, and how often that was.
        self._refits: dict[tuple[tuple[int, ...], ...], tuple[list[int] | None, int]] = {}
        #: By how many the latest launches with such results outnumber those without.
        self._refit_lead = 0
        #: By their tight bounds, how many launches there were, and at what cost.
        self._launches: dict[Bounds, Counter[int]] = {}
        self._obstructed = 0
        #: How often sizes have passed all bounds, and how many programs wasted work has earned.
        self._outgrown = self._earned = 0
        #: By the hash of a guest's own key, the work that went into padding its sizes of 1, or None once it has left.
        self._guests: dict[int, int | None] = {}
        self._latest = first.graph
        self._run_length, self._patience, self._run_has_compiled = 1, _FIRST_PATIENCE, False
        self._changes = 0

    def note(self, graph: Graph, is_piece: bool) -> None:
        """Takes note of a launch. The pieces of one step may be alike, but are no steady loop."""
        if graph == self._latest and not is_piece:
            self._run_length += 1
            return
        self._changes += graph != self._latest
        if self._run_has_compiled:
            self._patience = max(2 * self._patience, 2 * min(self._run_length, _LONGEST_RUN_TO_OUTWAIT))
        self._latest, self._run_length, self._run_has_compiled = graph, 1, False

    def choose(
        self,
        skeleton: Skeleton,
        numbers: Mapping[int, Number],
        results: Mapping[int, Sequence[int]],
        is_compiled: bool,
        is_piece: bool,
    ) -> Choice | Unpadded:
        """The version to run a graph as, after `note`.

        Args:
            results: by position, the shapes of the buffers that are padded or that another program has computed.
            is_compiled: there is an exact program, but it would need some padding taken off its inputs.
            is_piece: the graph is a part of a split one. Each size that reaches it may be rare, however it was made.
        """
        # Sizes that have often changed, and have few values, come several times running by chance.
        if self._run_length >= max(self._patience, min(2 * self._changes - 1, _LONGEST_RUN_TO_OUTWAIT)):
            self._run_has_compiled |= not is_compiled
            return Unpadded.STEADY
        choices = [choice for version in self._versions if (choice := _as_choice(version, skeleton))]
        best = min(choices, key=lambda each: each.version.cost + _cost_to_refit(each.version, results), default=None)
        if is_compiled:
            is_ready = best and not (best.version.padded.obstacles or _cost_to_refit(best.version, results))
            return best if best and is_ready else Unpadded.KNOWN
        values = self._learn(skeleton, numbers, is_served=best is not None)
        if not values:
            return Unpadded.KNOWN
        assert self._work and self._chooser
        bounds = None if best else self._generous_bounds(results, skeleton)
        cost = best.version.cost if best else self._work(bounds or ())
        if self._has_earned_exact(values, cost):
            return Unpadded.FREQUENT
        if best and not is_piece and self._follows_exact_programs(best, results):
            return Unpadded.FREQUENT
        if bounds := self._earned_bounds(values, cost) or bounds:
            best = self._add(skeleton, bounds, values) or best
        return best or Unpadded.TOO_LARGE

    def inherit(self, earlier: "Family") -> bool:
        """Starts from the sizes that have changed in a like family, and says whether there are any."""
        if not (earlier.is_padded and self._options == earlier._options):
            return False
        if not (likeness := Likeness(self._first, earlier._first)).is_close:
            return False
        largest, *samples = likeness.integers_at(earlier._variables, [earlier._largest, *earlier._samples])
        variables = functools.reduce(Variables.allowing, samples, self._variables)
        if not variables:
            return False
        self._widen(variables, self._first)
        self._samples = deque(samples, _SAMPLES_KEPT)
        self._largest, self._outgrown = np.maximum(largest, self._largest), earlier._outgrown
        self._moving = likeness.counterparts_of(earlier._moving) & self._first_numbers.keys()
        return True

    @property
    def is_padded(self) -> bool:
        return bool(self._versions) and not self._versions[-1].padded.obstacles

    def serves(self, skeleton: Skeleton) -> bool:
        """Whether a version can run a graph of this family."""
        return any(_as_choice(version, skeleton) for version in self._versions)

    def as_guest(self, skeleton: Skeleton) -> Skeleton | None:
        """Another skeleton in this family's form, if all that sets it apart is that some variable sizes are 1."""
        if not self.is_padded or self._guests.get(hash(skeleton.key), 0) is None:
            return None
        return ones.as_guest(skeleton, self._first, self._variables)

    def charge_guest(self, own: Skeleton, choice: Choice) -> None:
        """Takes note of a guest's launch. It leaves once the padding of its sizes of 1 has paid for a compile."""
        version, key = choice.version, hash(own.key)
        narrow = [1 if value == 1 else bound for value, bound in zip(choice.values, version.padded.bounds)]
        waste = (self._guests.pop(key, 0) or 0) + version.cost - version.work(narrow)
        remember(self._guests, key, None if self._pays_for_a_compile(waste) else waste, _TALLIES_KEPT)

    def is_worth_splitting(self) -> bool:
        """Takes note of a graph whose version has obstacles."""
        self._obstructed += 1
        return self._obstructed > _EXACT_BEFORE_SPLITTING

    def give_up(self, version: Version) -> None:
        """Neither this version nor a larger one is to be tried again."""
        self._versions = deque((each for each in self._versions if each is not version), _VERSIONS_KEPT)
        self._too_large.append((version.padded.variables, version.padded.bounds))

    def _learn(self, skeleton: Skeleton, numbers: Mapping[int, Number], is_served: bool) -> list[int]:
        """Widens the variables until they serve this graph, and gives their values."""
        integers = skeleton.integers
        self._largest = np.maximum(self._largest, integers)
        if (values := self._variables.values_in(integers)) is None:
            self._widen(self._variables.allowing(integers), skeleton)
            values, is_served = integers[self._variables.firsts].tolist(), False
        if not is_served and self._work:
            self._samples.append(integers)
            self._moving |= {at for at, first in self._first_numbers.items() if numbers[at] != first}
            samples = [sample[self._variables.firsts].tolist() for sample in self._samples]
            self._chooser = BoundChooser(samples, self._variables.is_size, self._work)
        return values

    def _widen(self, variables: Variables, skeleton: Skeleton) -> None:
        self._variables = twins.set_apart(variables, skeleton)
        self._work = work_of(skeleton, self._variables, self._options.platform)
        self._waste.clear()
        self._refits.clear()
        self._launches.clear()

    def _generous_bounds(self, results: Mapping[int, Sequence[int]], skeleton: Skeleton) -> Bounds:
        assert self._chooser
        of_inputs, spans = dict[int, int](), skeleton.spans()
        for position, lengths in results.items():
            sizes = skeleton.graph.ops[position].spec.shape
            labels = self._variables.labels[spans[position]].tolist()
            of_inputs |= dict(zip(labels, (length for length, size in zip(lengths, sizes) if size > 1)))
        self._outgrown += any(each.padded.variables is self._variables for each in self._versions)
        return self._chooser.generous(self._largest[self._variables.firsts].tolist(), of_inputs, self._outgrown)

    def _pays_for_a_compile(self, savings: int) -> bool:
        """Each such compile raises the price of the next, so that they come to an end."""
        assert self._work
        is_earned: bool = savings >= self._work.to_compile * _FIRST_PRICE * _RISE_IN_PRICE**self._earned
        self._earned += is_earned
        return is_earned

    def _has_earned_exact(self, values: Sequence[int], cost: int) -> bool:
        assert self._work
        key = tuple(value for value, is_size in zip(values, self._variables.is_size) if is_size)
        waste = self._waste.pop(key, 0) + cost - self._work(values)
        # One launch that wastes that much is better served by tight bounds, which its neighbours can use too.
        if waste > cost - self._work(values) and self._pays_for_a_compile(waste):
            return True
        remember(self._waste, key, waste, _TALLIES_KEPT)
        return False

    def _follows_exact_programs(self, choice: Choice, results: Mapping[int, Sequence[int]]) -> bool:
        """Whether these sizes keep coming out of programs with no padding, as a model's weights do in eager mode.

        The first of many padded launches does not count, such as the step after a prompt. If it got an exact program,
        the second would follow one, and so on for each token. Nor do inputs count that come with changing sizes of
        other tensors, as a mask does with the number of its true elements: each such size would get a program.
        """
        exact, padded = self._latest.ops, choice.version.padded.graph.ops
        key = tuple(shape for at, shape in results.items() if exact[at].spec.shape == shape != padded[at].spec.shape)
        if not key:
            self._refit_lead = max(self._refit_lead - 1, -_MOST_LEAD)
            if self._refit_lead < 0:
                self._refits.clear()
            return False
        self._refit_lead = min(self._refit_lead + 1, _MOST_LEAD)
        if self._refit_lead <= 0:
            return False
        values, times = self._refits.get(key, (choice.values, 0))
        remember(self._refits, key, (values if values == choice.values else None, times + 1), _TALLIES_KEPT)
        return values == choice.values and times + 1 >= _FIRST_PATIENCE

    def _earned_bounds(self, values: Sequence[int], cost: int) -> Bounds | None:
        """Tight bounds for these sizes, if those would have paid for a compile over the launches so far."""
        assert self._work and self._chooser
        if cost - self._work(values) < self._work.negligible:
            return None
        tight = self._chooser.tight(values)
        (self._launches.get(tight) or remember(self._launches, tight, Counter(), _TALLIES_KEPT))[cost] += 1
        served = [key for key in self._launches if fits([size or 0 for size in key], tight)]
        lower = self._work(tight)
        savings = sum(max(paid - lower, 0) * times for key in served for paid, times in self._launches[key].items())
        if lower >= cost or not self._pays_for_a_compile(savings):
            return None
        for key in served:
            self._launches[key] = Counter({lower: self._launches[key].total()})
        return tight

    def _add(self, skeleton: Skeleton, bounds: Bounds, values: list[int]) -> Choice | None:
        assert self._work
        sizes = [bound or 0 for bound in bounds]
        if any(
            variables is self._variables and all(map(_at_most, failed, sizes)) for variables, failed in self._too_large
        ):
            return None
        padded = PaddedGraph(skeleton, self._variables, bounds, self._moving, self._options)
        self._versions.append(Version(padded, self._work, self._work(bounds)))
        return Choice(self._versions[-1], values)


def _at_most(bound: int | None, size: int) -> bool:
    return (bound or 0) <= size


def _may_be_compiled_in(graph: Graph, position: int) -> bool:
    return graph.ops[position].args[0] in (NumberRole.INDEX, NumberRole.EXPONENT)


def _as_choice(version: Version, skeleton: Skeleton) -> Choice | None:
    values = version.padded.variables.values_in(skeleton.integers)
    return Choice(version, values) if values is not None and fits(values, version.padded.bounds) else None


def _cost_to_refit(version: Version, results: Mapping[int, Sequence[int]]) -> int:
    ops = version.padded.graph.ops
    shapes = ((ops[position].spec, shape) for position, shape in results.items())
    return sum(_TO_REFIT + spec.nbytes for spec, shape in shapes if spec.shape != shape)

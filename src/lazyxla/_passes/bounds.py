"""Chooses the lengths to which a skeleton's variable sizes are padded."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from lazyxla._passes.work import Work

#: For each variable its bound, or None if it is no size.
Bounds: TypeAlias = tuple[int | None, ...]


class _Ladder(NamedTuple):
    """A size is multiplied by `headroom`, and rounded up to one of `rungs` lengths between two powers of 2."""

    headroom: float
    rungs: int

    def above(self, size: int) -> int:
        wanted = max(math.ceil(size * self.headroom), 2)
        step = max((1 << (wanted - 1).bit_length()) // (2 * self.rungs), 1)
        return -(-wanted // step) * step


#: From the most generous down. Headroom keeps a size that creeps upwards from compiling at every new maximum.
_LADDERS = (_Ladder(8, 1), _Ladder(4, 1), _Ladder(2, 1), _Ladder(1.5, 2), _Ladder(1.25, 4), _Ladder(1.1, 4))
#: So many of the last of those are for graphs whose padding is costly.
_COSTLY_LADDERS = 3
_TIGHT = _Ladder(1, 4)
#: What generous bounds may add at the largest sizes so far, as shares of the device's work and of Python's.
_OF_THE_DEVICE, _OF_PYTHON = 0.03, 0.25
#: Sizes that always lie at most this far apart get one bound.
_NEAR = 8
#: Products are looked for only among this many of the smallest sizes.
_MOST_FACTORS = 12


class _Multiple(NamedTuple):
    """A size that has always been a constant times some others, as the rows of a flattened batch are."""

    factor: int
    of: tuple[int, ...]


class BoundChooser:
    """Gives related sizes related bounds, so that a reshape needs no copy and a growing cache keeps its buffer.

    A relation is only a guess from `samples`, which has the variables' values in some graphs. Every launch checks each
    size against its own bound, so a wrong guess costs padding or a compile, and never a value.
    """

    def __init__(self, samples: Sequence[Sequence[int]], is_size: Sequence[bool], work: Work) -> None:
        self._is_size, self._work = is_size, work
        histories = dict(enumerate(zip(*samples)))
        self._order = sorted((index for index in histories if is_size[index]), key=lambda index: sum(histories[index]))
        self._multiples: dict[int, _Multiple] = {}
        #: The sizes that are no multiples, in classes that move together, such as n, n + 1 and n + 2.
        self._classes: list[list[int]] = []
        for rank, index in enumerate(self._order):
            if near := next(
                (each for each in self._classes if _move_together(histories[each[-1]], histories[index])), None
            ):
                near.append(index)
            elif multiple := _as_multiple(index, self._order[: min(rank, _MOST_FACTORS)], histories):
                self._multiples[index] = multiple
            else:
                self._classes.append([index])
        #: The bounds of the sizes that cost so little that they can have much room, however costly the others are.
        self._roomy = self._bounds_of_cheap_sizes([max(history) for history in histories.values()])

    def tight(self, sizes: Sequence[int]) -> Bounds:
        """Bounds that waste little at these sizes."""
        return self._on(_TIGHT, sizes, {})

    def generous(self, sizes: Sequence[int], of_inputs: Mapping[int, int], outgrown: int) -> Bounds:
        """Bounds with as much room above these sizes as costs little.

        `of_inputs` has the lengths to which other programs have padded some variables. Those are kept if they will do.
        Each time that earlier bounds have been `outgrown`, the least headroom rises, until a bound doubles.
        """
        allowed = self._work(sizes) + self._allowance(sizes)
        ladders = _LADDERS[: len(_LADDERS) - min(outgrown, _COSTLY_LADDERS - 1)]
        for ladder in ladders:
            for bounds in (self._on(ladder, sizes, of_inputs), self._on(ladder, sizes, {})):
                if self._work(bounds) <= allowed:
                    return bounds
        return self._on(ladders[-1], sizes, {})

    def _allowance(self, sizes: Sequence[int]) -> float:
        return _OF_THE_DEVICE * self._work(sizes) + _OF_PYTHON * self._work.to_record + self._work.negligible

    def _bounds_of_cheap_sizes(self, sizes: Sequence[int]) -> dict[int, int]:
        allowed = self._work(sizes) + self._allowance(sizes) / max(len(self._classes), 1)
        roomy: dict[int, int] = {}
        for members in self._classes:
            multiples = [index for index, multiple in self._multiples.items() if set(multiple.of) & set(members)]
            largest = max(sizes[index] for index in members)
            for bound in (ladder.above(largest) for ladder in _LADDERS[:-_COSTLY_LADDERS]):
                grown = {index: sizes[index] * bound // largest for index in multiples} | dict.fromkeys(members, bound)
                if self._work([grown.get(index, size) for index, size in enumerate(sizes)]) <= allowed:
                    roomy |= dict.fromkeys(members, bound)
                    break
        return roomy

    def _on(self, ladder: _Ladder, sizes: Sequence[int], of_inputs: Mapping[int, int]) -> Bounds:
        bounds: dict[int, int] = {}
        for members in self._classes:
            largest = max(sizes[index] for index in members)
            given = max(of_inputs.get(index, 0) for index in members)
            own = max(ladder.above(largest), self._roomy.get(members[0], 0))
            has_room = given >= _LADDERS[-1].headroom * largest
            bounds |= dict.fromkeys(members, given if has_room else own)
        for index, (factor, of) in self._multiples.items():
            product = factor * math.prod(bounds[each] for each in of)
            bounds[index] = product if product >= sizes[index] else ladder.above(sizes[index])
        return tuple(map(bounds.get, range(len(self._is_size))))


def _move_together(smaller: Sequence[int], larger: Sequence[int]) -> bool:
    gaps = {b - a for a, b in zip(smaller, larger)}
    return len(gaps) == 1 and abs(min(gaps)) <= _NEAR


def _as_multiple(index: int, candidates: Sequence[int], histories: Mapping[int, Sequence[int]]) -> _Multiple | None:
    for count in (1, 2, 3):
        for factors in itertools.combinations_with_replacement(candidates, count):
            products = map(math.prod, zip(*(histories[each] for each in factors)))
            ratios = {divmod(size, product) for size, product in zip(histories[index], products)}
            if len(ratios) == 1 and not min(ratios)[1]:
                return _Multiple(min(ratios)[0], factors)
    return None

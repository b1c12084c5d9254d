"""Carries what is known of one skeleton over to another that has most of its ops, as when one selection is empty."""

import difflib
from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np

from lazyxla._passes.skeleton import Integers, Skeleton
from lazyxla._passes.strands import strands
from lazyxla._passes.variables import FIXED, Variables

#: Skeletons are alike if this share of the calls of each is matched in the other.
_LEAST_MATCHED = 0.8


class Likeness:
    """The calls of a new skeleton that have counterparts in an earlier one. It is a guess, like any variable."""

    def __init__(self, new: Skeleton, earlier: Skeleton) -> None:
        self._new, self._earlier = new, earlier
        calls = [list(each.graph.calls) for each in (new, earlier)]
        forms = [[each.forms[at] for at in positions] for each, positions in zip((new, earlier), calls)]
        blocks = difflib.SequenceMatcher(a=forms[0], b=forms[1]).get_matching_blocks()
        self._pairs = [(calls[0][a + step], calls[1][b + step]) for a, b, length in blocks for step in range(length)]
        self.is_close = len(self._pairs) >= _LEAST_MATCHED * max(map(len, calls))

    def integers_at(self, variables: Variables, samples: Iterable[Integers]) -> list[Integers]:
        """What the new skeleton's integers would have been, when the earlier one had each of these samples."""
        new, labels = self._new, np.full(len(self._new.integers), FIXED)
        is_size, votes = new.is_size(), dict[int, int]()
        spans, earlier_spans = new.spans(), self._earlier.spans()
        for position, counterpart in self._pairs:
            votes.update(enumerate(variables.labels[earlier_spans[counterpart]].tolist(), spans[position].start))
        # An integer below 2 is no size, and so is tied to no other.
        keys = [value if value > 1 else (place,) for place, value in enumerate(new.integers.tolist())]
        for places in strands(new, keys):
            if counts := Counter(votes[place] for place in places if place in votes):
                label = counts.most_common(1)[0][0]
                # Any other integer may have been 0, or negative.
                if label != FIXED and (variables.is_size[label] or not is_size[places].any()):
                    labels[places] = label
        return [np.where(labels == FIXED, new.integers, sample[variables.firsts][labels]) for sample in samples]

    def counterparts_of(self, leaves: Collection[int]) -> set[int]:
        """The new skeleton's inputs that stand where the earlier one has these."""
        new, earlier = self._new.graph.instructions, self._earlier.graph.instructions
        operands = (
            pair for at, counterpart in self._pairs for pair in zip(new[at].inputs, earlier[counterpart].inputs)
        )
        return {own for own, other in operands if other in leaves}

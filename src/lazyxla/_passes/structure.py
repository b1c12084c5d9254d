"""Notices code whose graphs never repeat, such as a network that follows a tree."""

from collections import deque
from collections.abc import Hashable

from lazyxla._diagnostics.places import Place
from lazyxla._passes.skeleton import Skeleton
from lazyxla._tables import remember

#: After this many new structures, less those that were used again, a habit's graphs run in pieces.
_TOO_MANY_STRUCTURES = 5
#: So many launches that compile nothing make up for one new structure.
_REUSES_TO_FORGIVE = 4
#: A structure gets a program of its own after so many launches running, or after so many in all.
_RUNNING, _IN_ALL = 3, 50
#: Graphs belong to one habit if they share this much of their vocabularies.
_LEAST_LIKENESS = 0.8
_HABITS_AT_A_PLACE, _PLACES_KEPT, _STRUCTURES_KEPT, _FORMS_KEPT = 8, 256, 1024, 16


class Habit:
    """The graphs that one line launches with about the same kinds of op."""

    def __init__(self, vocabulary: frozenset[str]) -> None:
        self.vocabulary = vocabulary
        self._debt = 0.0
        #: By the hash of its skeleton, how often each structure has run in pieces.
        self._sightings: dict[int, int] = {}
        self._latest, self._run_length = 0, 0
        #: By the hash of a key without constants, the form of each op, or None if the op has had several.
        self._forms: dict[int, list[str | None]] = {}

    def note_reuse(self) -> None:
        """A graph of this habit has a structure that has been compiled before."""
        self._debt, self._run_length = max(self._debt - 1 / _REUSES_TO_FORGIVE, 0), 0

    def changing_constants(self, skeleton: Skeleton) -> frozenset[int]:
        """Takes note of a new skeleton. Gives the positions of the ops that have had other constants in its graph."""
        key = hash(skeleton.key_without_constants())
        earlier = self._forms.pop(key, skeleton.forms)
        forms = [form if form == before else None for form, before in zip(skeleton.forms, earlier)]
        remember(self._forms, key, forms, _FORMS_KEPT)
        return frozenset(position for position, form in enumerate(forms) if form is None)

    def deserves_a_program(self, key: Hashable) -> bool:
        """Takes note of a structure that has no program. If it is not to get one, it runs in pieces."""
        structure = hash(key)
        self._latest, self._run_length = structure, self._run_length + 1 if structure == self._latest else 1
        sightings = remember(self._sightings, structure, self._sightings.get(structure, 0) + 1, _STRUCTURES_KEPT)
        is_affordable = self._debt < _TOO_MANY_STRUCTURES
        self._debt = min(self._debt + 1, 4 * _TOO_MANY_STRUCTURES)
        return is_affordable or self._run_length >= _RUNNING or sightings >= _IN_ALL


class Habits:
    """The habits of each line that launches graphs."""

    def __init__(self) -> None:
        self._by_place: dict[Place | None, deque[Habit]] = {}

    def of(self, skeleton: Skeleton, place: Place | None) -> Habit:
        vocabulary = skeleton.vocabulary()
        habits = self._by_place.get(place) or remember(
            self._by_place, place, deque(maxlen=_HABITS_AT_A_PLACE), _PLACES_KEPT
        )
        for habit in habits:
            if len(habit.vocabulary & vocabulary) >= _LEAST_LIKENESS * len(habit.vocabulary | vocabulary):
                habit.vocabulary = vocabulary
                return habit
        habits.append(Habit(vocabulary))
        return habits[-1]

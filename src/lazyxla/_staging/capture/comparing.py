"""Says how two recordings of calls with the same key differ."""

import itertools

from lazyxla._diagnostics.places import Place
from lazyxla._ir.graph import Instruction
from lazyxla._staging.capture.obstacle import Obstacle
from lazyxla._staging.capture.recording import Recording, Segment
from lazyxla._staging.capture.sources import Constants, SameOnHost, SameShift

_PASS_IT = "Pass what changes as an argument, and a number that changes at every call as a tensor."


def difference(earlier: Recording, later: Recording) -> Obstacle:
    """The first thing in which the two differ, with its line if it has one."""
    for old, new in zip(earlier.segments, later.segments):
        if found := _in_ops(old, new) or _in_sources(old, new):
            return found
    if (earlier.result_key, earlier.result_tensors) != (later.result_key, later.result_tensors):
        return Obstacle("it returns other Python values from call to call", "Return only tensors and constants.")
    return Obstacle("it leaves its tensors in other places from call to call", _PASS_IT)


def _calls(segment: Segment) -> list[tuple[Instruction, Place | None]]:
    return [pair for pair in zip(segment.graph.instructions, segment.places) if pair[0].op.is_call]


def _in_ops(old: Segment, new: Segment) -> Obstacle | None:
    for ours, theirs in itertools.zip_longest(_calls(old), _calls(new)):
        if ours is None or theirs is None or ours[0].op is not theirs[0].op:
            names = [pair[0].op.name if pair else "nothing" for pair in (ours, theirs)]
            change = f"{names[1]} in the place of {names[0]}" if names[0] != names[1] else f"another form of {names[0]}"
            return Obstacle(f"it records other ops from call to call: {change}", _PASS_IT, (theirs or ours)[1])
    return None


def _in_sources(old: Segment, new: Segment) -> Obstacle | None:
    for ours, theirs in zip(old.sources, new.sources):
        if ours == theirs:
            continue
        if isinstance(theirs, SameOnHost):
            return Obstacle(
                "it computes on the CPU with a tensor that changes", "Move that tensor to the device first."
            )
        if isinstance(theirs, SameShift):
            return Obstacle("it does more than read a slice that moves along its tensor", "Pass a clone of the slice.")
        if isinstance(ours, Constants) and isinstance(theirs, Constants):
            for before, now, place in zip(ours.values, theirs.values, theirs.places):
                if before != now:
                    what = f"the number {before} became {now}" if isinstance(now, str) else "it uploads other values"
                    return Obstacle(f"{what} from one call to another", _PASS_IT, place)
    for position, (before, now) in enumerate(zip(old.leaves, new.leaves)):
        if before != now:
            return Obstacle("it uses another tensor from call to call", _PASS_IT, new.places[position])
    return None

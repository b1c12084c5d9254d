"""Decides for each call of a captured function whether it is replayed, watched, or just run."""

import functools
import inspect
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from lazyxla import _torch_private
from lazyxla._diagnostics import events, places
from lazyxla._diagnostics.places import Place
from lazyxla._diagnostics.registry import counters
from lazyxla._engine.engine import engine
from lazyxla._engine.scope import scope
from lazyxla._errors import CaptureError
from lazyxla._frontend.region import Region
from lazyxla._frontend.slot import Slot
from lazyxla._staging.capture import in_place, playing, watching
from lazyxla._staging.capture.arguments import Parts
from lazyxla._staging.capture.call import Call, what_differs
from lazyxla._staging.capture.entry import Entry, Patience
from lazyxla._staging.capture.obstacle import Obstacle
from lazyxla._staging.capture.surroundings import Surroundings
from lazyxla._staging.python_state import Opaque
from lazyxla._tables import remember

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

_RECORDINGS_KEPT, _SURROUNDINGS_KEPT = 256, 3
#: A step's first calls differ, as it makes gradients and optimizer state. More new keys in a row are worth a report.
_FIRST_CALLS = 3
#: In the place of a result: the Python has yet to run.
_NOT_RUN = object()


def capture(step: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Makes each call of `step` one program, and skips its Python once two calls have done the same.

    The step may hold a backward pass and optimizers. A change to an argument's kind, or to Python state within the
    step's reach, makes the Python run again. A step that cannot be replayed always runs as Python, and `explain` says
    why. The Python also runs now and then as a check, which raises `CaptureError` if the replays have been wrong.
    """
    if not callable(step):
        raise TypeError(f"capture needs a function or a module, but got {type(step).__name__}")
    captured = _Captured(step)

    @functools.wraps(step, updated=())
    def replayed(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        result: Returned = captured.call(step, args, kwargs)
        return result

    return _torch_private.hide_from_dynamo(replayed)


class _Outcome(NamedTuple):
    result: object
    #: What kept the call from being replayed, if that is worth a report.
    obstacle: Obstacle | None = None
    replays_were_wrong: bool = False


class _Captured(Opaque):
    """The state of one captured function."""

    def __init__(self, step: Callable[..., Any]) -> None:
        code = getattr(inspect.unwrap(getattr(step, "forward", step)), "__code__", None)
        self._place = code and Place(code.co_filename, code.co_firstlineno, code.co_name)
        self._region = Region()
        self._entries: dict[Hashable, Entry] = {}
        #: The latest first.
        self._surroundings: list[Surroundings] = []
        self._hidden: weakref.WeakKeyDictionary[Slot, None] = weakref.WeakKeyDictionary()
        self._has_read = False
        self._patience = Patience(free_attempts=16)
        #: The key of the last call, how many calls in a row had a new one, and what was new about the last.
        self._last_key: tuple[Hashable, ...] = ()
        self._new_keys = 0
        self._novelty = Obstacle("its Python state changes between calls")

    def call(self, step: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        if scope.is_tracing or scope.is_watched:
            return step(*args, **kwargs)  # It becomes part of the function around it.
        start, circumstance = time.perf_counter(), _circumstance()
        with self._region:
            outcome = _Outcome(_NOT_RUN, circumstance) if circumstance else self._replay_or_watch(step, args, kwargs)
            # Only here, where nothing of the attempt still holds the values that the step replaces.
            result = step(*args, **kwargs) if outcome.result is _NOT_RUN else outcome.result
        if obstacle := outcome.obstacle:
            place = obstacle.place or self._place or places.current()
            if outcome.replays_were_wrong:
                raise CaptureError(_frozen_wrongly(obstacle, place))
            end, reason = time.perf_counter(), f"the step ran as Python, because {obstacle.reason}"
            events.tell(events.Event(events.UNCAPTURED, reason, obstacle.remedy, place, end - start, end=end))
        return result

    def _replay_or_watch(
        self, step: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> _Outcome:
        try:
            call, has_walked = self._look(step, Parts((args, kwargs)))
        except Obstacle as obstacle:
            return _Outcome(_NOT_RUN, obstacle.without_traceback())
        entry = self._entry_for(call)
        player = playing.prepare(entry.recording, call) if entry.recording and entry.gap else None
        if player and entry.recording and entry.replays_left:
            if entry.replays_left == entry.gap:
                entry.in_place = in_place.plan(entry.recording, call.tensors)
            entry.replays_left -= 1
            self._patience.renew()
            counters["CaptureReplay"] += 1
            return _Outcome(player.play(entry.in_place))
        call.surroundings.census = None
        if is_check := player is not None:
            del self._surroundings[1:]  # They would keep what the program has replaced alive.
        if is_check or (entry.patience.allows_an_attempt() and (has_walked or self._patience.allows_an_attempt())):
            watched = watching.watch(lambda: step(*args, **kwargs), (args, kwargs), call, entry.has_read)
            return self._take_in(watched, entry, is_check)
        return _Outcome(_NOT_RUN, self._worth_a_report(entry.obstacle))

    def _take_in(self, watched: watching.Watched, entry: Entry, is_check: bool) -> _Outcome:
        if watched.has_read:
            entry.has_read = self._has_read = True
        self._hidden.update(dict.fromkeys(watched.hidden))
        entry.learn(watched.recording, is_check)
        if entry.obstacle and not self._new_keys:
            self._novelty = entry.obstacle  # The key is steady, so this is also why later calls are not looked at.
        is_proof = is_check and entry.obstacle is not None and not entry.obstacle.may_be_chance
        return _Outcome(watched.result, self._worth_a_report(entry.obstacle), is_proof)

    def _look(self, step: object, arguments: Parts) -> tuple[Call, bool]:
        """The call, and whether its surroundings had to be walked anew."""
        engine.marks.restore()
        for surroundings in self._surroundings:
            if in_reach := surroundings.tensors_if_current(arguments.objects):
                has_walked = False
                break
        else:
            if not self._patience.allows_an_attempt():
                raise self._novelty.without_traceback()
            surroundings, has_walked = Surroundings(step, arguments.objects), True
            if (in_reach := surroundings.tensors_if_current(arguments.objects)) is None:
                raise Obstacle("another thread keeps changing the Python state in its reach")
            self._put_first(surroundings)
            self._surroundings[1:] = [other for other in self._surroundings[1:] if not other.keeps_garbage()]
        if surroundings is not self._surroundings[0]:
            self._put_first(surroundings)
        call = Call(arguments, surroundings, in_reach, list(self._hidden) if self._hidden else [])
        if engine.failures.alive and any(node and node.errors for node in call.tensors.nodes):
            surroundings.census = None
            raise Obstacle("an earlier step has failed", "")
        return call, has_walked

    def _put_first(self, surroundings: Surroundings) -> None:
        others = [other for other in self._surroundings if other.key is not surroundings.key]
        if others and others[0] is self._surroundings[0]:
            reason = f"its Python state changes between calls: {surroundings.change_since(others[0])}"
            self._novelty = Obstacle(reason, "Keep that out of the step's reach, or in a tensor on the device.")
        for other in others:
            other.census = None
        self._surroundings = [surroundings, *others][:_SURROUNDINGS_KEPT]

    def _entry_for(self, call: Call) -> Entry:
        last, self._last_key = self._last_key, call.key
        if entry := self._entries.get(call.key):
            self._new_keys = 0
            return entry
        self._new_keys += 1
        if last and last[0] is call.key[0] and last != call.key:
            remedy = "Each kind of call must come twice to be captured. Pass a number that keeps changing as a tensor."
            self._novelty = Obstacle(f"{what_differs(call.key, last)} changes between calls", remedy)
        return remember(self._entries, call.key, Entry(Patience(free_attempts=4), self._has_read), _RECORDINGS_KEPT)

    def _worth_a_report(self, obstacle: Obstacle | None) -> Obstacle | None:
        if self._new_keys > _FIRST_CALLS:
            return obstacle or self._novelty
        return None if self._new_keys else obstacle


def _circumstance() -> Obstacle | None:
    """What rules out a replay, whatever the step does."""
    if scope.region_depth or scope.launch_bans:
        return Obstacle("it was called inside a larger step, such as `lazyxla.step()`", "Capture the larger step.")
    if engine.modes.active:
        return Obstacle("eager mode or `check_ops` is on", "Turn that off.")
    if _torch_private.is_transformed() or _torch_private.jit_trace_in_progress() or _torch_private.is_in_backward():
        return Obstacle("it was called under a dispatch mode, a transform or a backward pass", "")
    if not all(map(_torch_private.sets_default_device, _torch_private.function_modes())):
        return Obstacle("it was called under a `TorchFunctionMode`", "")
    if torch.is_anomaly_enabled() or _torch_private.has_hooks_for_saved_tensors():
        return Obstacle("it was called under `detect_anomaly` or `saved_tensors_hooks`", "")
    return None


def _frozen_wrongly(obstacle: Obstacle, place: Place | None) -> str:
    where = f"\n  at {place}\n  > {place.source}" if place else ""
    return (
        f"A check of a captured step found that {obstacle.reason}.{where}\n"
        "The step depends on Python state that capture cannot see, so some calls since the last check may have "
        f"repeated what it did before. This call ran as Python, and its writes stand. {obstacle.remedy}"
    )

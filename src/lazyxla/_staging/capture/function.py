"""Decides for each call of a captured function whether it is replayed, watched, or just run."""

import functools
import time
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from lazyxla import _torch_private
from lazyxla._diagnostics import events, places
from lazyxla._diagnostics.places import Place
from lazyxla._diagnostics.registry import counters
from lazyxla._engine.engine import engine
from lazyxla._engine.scope import scope
from lazyxla._errors import CaptureError
from lazyxla._frontend.region import Region
from lazyxla._frontend.slot import Slot
from lazyxla._staging.capture import comparing, playing, watching
from lazyxla._staging.capture.arguments import Parts
from lazyxla._staging.capture.call import Call, what_differs
from lazyxla._staging.capture.obstacle import Obstacle
from lazyxla._staging.capture.recording import Recording
from lazyxla._staging.capture.surroundings import Surroundings
from lazyxla._staging.python_state import Opaque
from lazyxla._tables import remember

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

#: How many replays come before the first check, and at most between two. The gaps, 31, 63 and so on, share no factor
#: with a usual period, such as that of a log line.
_FIRST_GAP, _LONGEST_GAP = 31, 1023
_RECORDINGS_KEPT, _SURROUNDINGS_KEPT = 256, 3
#: A step's first calls differ, as it makes gradients and optimizer state. More new keys in a row are worth a report.
_FIRST_CALLS = 3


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


class _Patience:
    """Thins out attempts that keep failing, since each costs more than the plain Python."""

    def __init__(self, free_attempts: int) -> None:
        self._free = free_attempts
        self.renew()

    def renew(self) -> None:
        self._attempts = self._rest = 0

    def allows_an_attempt(self) -> bool:
        if self._rest:
            self._rest -= 1
            return False
        self._attempts += 1
        self._rest = min(max(self._attempts - self._free, 0) ** 2, _LONGEST_GAP)
        return True


@dataclass
class _Entry:
    """What is known of the calls with one key."""

    patience: _Patience
    recording: Recording | None = None
    #: Why the last watched call gave nothing to replay.
    obstacle: Obstacle | None = None
    #: The replays between two checks, and those that are left. Both are 0 until two runs have agreed.
    gap: int = 0
    replays_left: int = 0


class _Captured(Opaque):
    """The state of one captured function."""

    def __init__(self, step: Callable[..., Any]) -> None:
        code = getattr(getattr(step, "forward", step), "__code__", None)
        self._place = code and Place(code.co_filename, code.co_firstlineno, code.co_name)
        self._region = Region()
        self._entries: dict[Hashable, _Entry] = {}
        #: The latest first.
        self._surroundings: list[Surroundings] = []
        self._hidden: weakref.WeakKeyDictionary[Slot, None] = weakref.WeakKeyDictionary()
        self._patience = _Patience(free_attempts=16)
        #: The key of the last call, how many calls in a row had a new one, and what was new about the last.
        self._last_key: tuple[Hashable, ...] = ()
        self._new_keys = 0
        self._novelty = Obstacle("its Python state changes between calls")

    def call(self, step: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        if scope.is_tracing or scope.is_watched:
            return step(*args, **kwargs)  # It becomes part of the function around it.
        start, obstacle = time.perf_counter(), _circumstance()
        with self._region:
            if obstacle:
                result, wrong = step(*args, **kwargs), False
            else:
                result, obstacle, wrong = self._replay_or_run(step, args, kwargs)
        if obstacle is None:
            return result
        place = obstacle.place or self._place or places.current()
        if wrong:
            raise CaptureError(_frozen_wrongly(obstacle, place))
        if events.listeners:
            end, reason = time.perf_counter(), f"the step ran as Python, because {obstacle.reason}"
            events.tell(events.Event(events.UNCAPTURED, reason, obstacle.remedy, place, end - start, end=end))
        return result

    def _replay_or_run(
        self, step: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[object, Obstacle | None, bool]:
        """The result, what kept the call from being replayed, and whether that shows earlier replays to be wrong."""
        run, may_attempt = functools.partial(step, *args, **kwargs), functools.cache(self._patience.allows_an_attempt)
        try:
            call = self._look(step, Parts((args, kwargs)), may_attempt)
        except Obstacle as obstacle:
            found: Obstacle | None = obstacle.without_traceback()
        else:
            entry = self._entry_for(call)
            player = playing.prepare(entry.recording, call) if entry.recording and entry.gap else None
            if player and entry.replays_left:
                entry.replays_left -= 1
                self._patience.renew()
                counters["CaptureReplay"] += 1
                return player.play(), None, False
            if is_check := player is not None:
                del self._surroundings[1:]  # They would keep what the program has replaced alive.
            if is_check or (entry.patience.allows_an_attempt() and may_attempt()):
                del player
                result, recording, hidden = watching.watch(run, (args, kwargs), call)
                self._hidden.update(dict.fromkeys(hidden))
                found = self._learn(entry, recording, is_check)
                return result, found or self._keeps_changing(), is_check and bool(found and not found.may_be_chance)
            found = entry.obstacle or self._keeps_changing()
            del call, player  # They hold the values that the step replaces.
        return run(), found, False

    def _look(self, step: object, arguments: Parts, may_attempt: Callable[[], bool]) -> Call:
        engine.marks.restore()
        for surroundings in self._surroundings:
            if in_reach := surroundings.tensors_if_current(arguments.objects):
                break
        else:
            if not may_attempt():
                raise self._novelty.without_traceback()
            surroundings = Surroundings(step, arguments.objects)
            if (in_reach := surroundings.tensors_if_current(arguments.objects)) is None:
                raise Obstacle("another thread keeps changing the Python state in its reach")
        if not self._surroundings or surroundings is not self._surroundings[0]:
            self._put_first(surroundings)
        call = Call(arguments, surroundings, in_reach, list(self._hidden) if self._hidden else [])
        if engine.failures.alive and any(node and node.errors for node in call.tensors.nodes):
            raise Obstacle("an earlier step has failed", "")
        return call

    def _put_first(self, surroundings: Surroundings) -> None:
        others = [other for other in self._surroundings if other.key is not surroundings.key]
        if others and others[0] is self._surroundings[0]:
            reason = f"its Python state changes between calls: {surroundings.change_since(others[0])}"
            self._novelty = Obstacle(reason, "Keep that out of the step's reach, or in a tensor on the device.")
        self._surroundings = [surroundings, *others][:_SURROUNDINGS_KEPT]

    def _entry_for(self, call: Call) -> _Entry:
        last, self._last_key = self._last_key, call.key
        if entry := self._entries.get(call.key):
            self._new_keys = 0
            return entry
        self._new_keys += 1
        if last and last[0] is call.key[0] and last != call.key:
            remedy = "Each kind of call must come twice to be captured. Pass a number that keeps changing as a tensor."
            self._novelty = Obstacle(f"{what_differs(call.key, last)} changes between calls", remedy)
        return remember(self._entries, call.key, _Entry(_Patience(free_attempts=4)), _RECORDINGS_KEPT)

    def _keeps_changing(self) -> Obstacle | None:
        return self._novelty if self._new_keys > _FIRST_CALLS else None

    def _learn(self, entry: _Entry, found: Recording | Obstacle, is_check: bool) -> Obstacle | None:
        """Takes in a watched run, and gives what speaks against replaying it."""
        earlier, entry.recording = entry.recording, found if isinstance(found, Recording) else None
        if found == earlier:
            entry.gap = entry.replays_left = min(2 * entry.gap + 1, _LONGEST_GAP) if is_check else _FIRST_GAP
            entry.obstacle = None
            entry.patience.renew()
        else:
            entry.gap = entry.replays_left = 0
            if isinstance(found, Obstacle):
                entry.obstacle = found
            else:
                entry.obstacle = comparing.difference(earlier, found) if earlier else None
        return entry.obstacle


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
    return None


def _frozen_wrongly(obstacle: Obstacle, place: Place | None) -> str:
    where = f"\n  at {place}\n  > {place.source}" if place else ""
    return (
        f"A check of a captured step found that {obstacle.reason}.{where}\n"
        "The step depends on Python state that capture cannot see, so some calls since the last check may have "
        f"repeated what it did before. This call ran as Python, and its writes stand. {obstacle.remedy}"
    )

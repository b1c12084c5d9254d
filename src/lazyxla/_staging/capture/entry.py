"""What a captured function has learnt about one kind of call, and when it next runs the Python for it."""

from dataclasses import dataclass

from lazyxla._staging.capture import comparing
from lazyxla._staging.capture.in_place import InPlace
from lazyxla._staging.capture.obstacle import Obstacle
from lazyxla._staging.capture.recording import Recording

#: How many replays come before the first check, and at most between two. The gaps, 31, 63 and so on, share no factor
#: with a usual period, such as that of a log line.
_FIRST_GAP, _LONGEST_GAP = 31, 1023


class Patience:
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
class Entry:
    """What is known of the calls with one key."""

    patience: Patience
    #: A run has read a value, so later ones tell libraries that they are being captured.
    has_read: bool
    recording: Recording | None = None
    in_place: InPlace | None = None
    #: Why the last watched call gave nothing to replay.
    obstacle: Obstacle | None = None
    #: The replays between two checks, and those that are left. Both are 0 until two runs have agreed.
    gap: int = 0
    replays_left: int = 0

    def learn(self, found: Recording | Obstacle, is_check: bool) -> None:
        """Takes in a watched run."""
        earlier, self.recording = self.recording, found if isinstance(found, Recording) else None
        if found == earlier:
            self.gap = self.replays_left = min(2 * self.gap + 1, _LONGEST_GAP) if is_check else _FIRST_GAP
            self.obstacle = None
            self.patience.renew()
            return
        self.gap = self.replays_left = 0
        if isinstance(found, Obstacle):
            self.obstacle = found
        else:
            self.obstacle = comparing.difference(earlier, found) if earlier else None

"""Why a call cannot be replayed."""

import threading

from lazyxla._diagnostics.places import Place

DO_IT_OUTSIDE = "Do that outside the captured function."


def has_other_threads() -> bool:
    """Whether a change during a step, or an op on the tape, could be the work of a loader or the like."""
    return threading.active_count() > 1


class Obstacle(Exception):
    """It never reaches the user as an exception. The call runs as Python, and `explain` gives the reason.

    Args:
        reason: completes "the step ran as Python, because".
        may_be_chance: it does not show that a replay was wrong, as when another thread could be the cause.
    """

    def __init__(
        self, reason: str, remedy: str = DO_IT_OUTSIDE, place: Place | None = None, *, may_be_chance: bool = False
    ) -> None:
        super().__init__(reason)
        self.reason, self.remedy, self.place, self.may_be_chance = reason, remedy, place, may_be_chance

    def without_traceback(self) -> "Obstacle":
        """A copy to keep. The frames of a traceback would hold tensors."""
        return Obstacle(self.reason, self.remedy, self.place, may_be_chance=self.may_be_chance)

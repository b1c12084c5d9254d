"""Gives a job that is told to end the time for a last checkpoint."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

#: After SIGTERM, how long the program has to reach a save.
_SECONDS_OF_GRACE = 30


class Preemption:
    """Holds SIGTERM back until a save has been made, or the time for one has passed."""

    def __init__(self) -> None:
        self.has_come = False
        self._earlier_handler: Callable[[int, FrameType | None], object] | int | None = None

    def watch(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("Only the main thread can watch for SIGTERM. Pass chkpt_on_preemption=False.")
        if signal.getsignal(signal.SIGTERM) != self._hold:
            self._earlier_handler = signal.signal(signal.SIGTERM, self._hold)

    def _hold(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, self._earlier_handler or signal.SIG_DFL)
        self.has_come, self._timer = True, threading.Timer(_SECONDS_OF_GRACE, self.deliver)
        self._timer.daemon = True
        self._timer.start()

    def deliver(self) -> None:
        """Lets a signal that was held back take its course."""
        if self.has_come:
            self.has_come = False
            self._timer.cancel()
            os.kill(os.getpid(), signal.SIGTERM)


preemption = Preemption()

"""What each thread is in the middle of, as far as that changes what the engine may do."""

import contextlib
import threading
from collections.abc import Iterator


class Scope(threading.local):
    """Each thread sees its own attributes."""

    def __init__(self) -> None:
        #: The reasons why no program may be launched now, such as a region with `full_graph=True`. Innermost last.
        self.launch_bans: list[str] = []
        #: How many regions, such as `lazyxla.step`, the thread is in. Only the outermost ends the step.
        self.region_depth = 0
        #: A region with `full_graph=True` has ended, and its graph must be launched as one program.
        self.keeps_step_whole = False
        #: A function is being traced, on inputs that have no values.
        self.is_tracing = False
        #: A captured function is running as Python, and all that it records is to become one program.
        self.is_watched = False
        self._is_in_signal_handler = False

    @property
    def is_bystander(self) -> bool:
        """Whether the thread runs a handler for a signal or for the exit. The steps' errors are not meant for those."""
        main = threading.main_thread()
        return self._is_in_signal_handler or (threading.current_thread() is main and not main.is_alive())

    def set_launch_ban(self, reason: str, is_on: bool) -> None:
        """Adds or lifts a ban that belongs to no block of code."""
        others = [ban for ban in self.launch_bans if ban != reason]
        self.launch_bans[:] = [reason, *others] if is_on else others

    @contextlib.contextmanager
    def banning_launches(self, reason: str) -> Iterator[None]:
        """Whatever would launch a program in the block raises an error that ends in `reason`."""
        self.launch_bans.append(reason)
        try:
            yield
        finally:
            self.launch_bans.pop()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        was_tracing, self.is_tracing = self.is_tracing, True
        try:
            with self.banning_launches("the function is being traced"):
                yield
        finally:
            self.is_tracing = was_tracing

    @contextlib.contextmanager
    def handling_a_signal(self) -> Iterator[None]:
        """A handler that saves a checkpoint is no part of the step that it interrupts, so only a trace's ban holds."""
        before = self.launch_bans, self.is_watched, self._is_in_signal_handler
        self.launch_bans = self.launch_bans if self.is_tracing else []
        self.is_watched, self._is_in_signal_handler = False, True
        try:
            yield
        finally:
            self.launch_bans, self.is_watched, self._is_in_signal_handler = before

    def refuse_while_tracing(self, action: str) -> None:
        if self.is_tracing:
            raise RuntimeError(f"{action}, but the function is being traced")


scope = Scope()

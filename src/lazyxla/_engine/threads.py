"""What each thread is in the middle of."""

import threading


class _ThreadState(threading.local):
    def __init__(self) -> None:
        #: Why no program may be launched now.
        self.objections: list[str] = []
        #: How many functions are being traced, on inputs that have no values.
        self.tracing = 0
        self.is_in_signal_handler = False

    @property
    def is_bystander(self) -> bool:
        """Whether it runs a handler for a signal or for the exit. The errors of the steps are not meant for those."""
        main = threading.main_thread()
        return self.is_in_signal_handler or (threading.current_thread() is main and not main.is_alive())


thread = _ThreadState()

"""What each thread is in the middle of."""

import threading


class _ThreadState(threading.local):
    def __init__(self) -> None:
        #: Why no program may be launched now.
        self.objections: list[str] = []
        #: How many functions are being traced, on inputs that have no values.
        self.tracing = 0


thread = _ThreadState()

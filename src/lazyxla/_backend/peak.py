"""The most memory that the device has had in use since a reset. No plugin can reset its own figure."""

from collections.abc import Callable


class Peak:
    """Adds what each upload and each program needs to what is in use just before it."""

    def __init__(self, measure: Callable[[], int]) -> None:
        self._measure = measure
        #: None until the first reset, so that other programs pay for no measuring.
        self.bytes: int | None = None
        #: No less than what is in use.
        self._ceiling = 0

    def reset(self) -> None:
        self.bytes = self._ceiling = self._measure()

    def note(self, nbytes: int) -> None:
        """Call this before `nbytes` are allocated."""
        if self.bytes is not None:
            self._ceiling += nbytes
            if self._ceiling > self.bytes:
                self._ceiling = self._measure() + nbytes
                self.bytes = max(self.bytes, self._ceiling)

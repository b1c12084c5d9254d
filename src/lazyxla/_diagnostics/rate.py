"""Samples a second, for progress reports."""

import time


class RateTracker:
    """`rate` is the rate since it was last asked for, with `smooth_factor` as the weight of the rate before."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        self._smoothing = 0.4 if smooth_factor is None else smooth_factor
        self._start = self._mark = time.perf_counter()
        self._total = self._since_mark = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        """Counts this many more samples."""
        self._total += count
        self._since_mark += count

    def rate(self) -> float:
        """Samples a second since the last call, smoothed."""
        if self._since_mark:
            now = time.perf_counter()
            latest = self._since_mark / (now - self._mark)
            self._rate = latest if self._rate is None else latest + self._smoothing * (self._rate - latest)
            self._mark, self._since_mark = now, 0.0
        return self._rate or 0.0

    def global_rate(self) -> float:
        """Samples a second since the tracker was made."""
        return self._total / (time.perf_counter() - self._start)

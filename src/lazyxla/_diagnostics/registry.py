"""The process's counters and metrics, under PyTorch/XLA's names."""

import time
from collections import defaultdict, deque
from dataclasses import dataclass, field

_SAMPLES_KEPT = 1024


@dataclass
class Metric:
    """A series of values. Times are in nanoseconds."""

    count: int = 0
    total: float = 0.0
    #: The latest `[wall time, value]` pairs.
    samples: deque[list[float]] = field(default_factory=lambda: deque(maxlen=_SAMPLES_KEPT))

    def add(self, value: float) -> list[float]:
        sample = [time.time(), value]
        self.count += 1
        self.total += value
        self.samples.append(sample)
        return sample

    def revise(self, sample: list[float], value: float) -> None:
        """Sets the value of a sample that was counted when its event began."""
        self.total += value - sample[1]
        sample[1] = value


counters: defaultdict[str, int] = defaultdict(int)
metrics: defaultdict[str, Metric] = defaultdict(Metric)

"""The process's counters and metrics, under PyTorch/XLA's names."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Iterable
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


def report(counter_names: Iterable[str] | None = None, metric_names: Iterable[str] | None = None) -> str:
    """The named counters and metrics, or all of them, as text."""
    lines = []
    for name in sorted(metrics) if metric_names is None else metric_names:
        if metric := metrics.get(name):
            values = sorted(value for _, value in list(metric.samples))
            shown = (f"{rank}%={_format(name, values[len(values) * rank // 100])}" for rank in (1, 10, 50, 90, 99))
            lines += [f"Metric: {name}", f"  TotalSamples: {metric.count}"]
            lines += [f"  Accumulator: {_format(name, metric.total)}", f"  Percentiles: {'; '.join(shown)}"]
    known = dict(sorted(counters.copy().items()))
    for name in known if counter_names is None else counter_names:
        if name in known:
            lines += [f"Counter: {name}", f"  Value: {known[name]}"]
    return "".join(f"{line}\n" for line in lines)


def _format(name: str, value: float) -> str:
    if name.endswith("Time"):
        return f"{value / 1e6:.3f}ms"
    return f"{value:.0f}B" if name.endswith("Data") else f"{value:.2f}"


def append_report(path: str | os.PathLike[str]) -> None:
    with open(path, "a", encoding="utf-8") as file:
        file.write(f"[MetricsData; step={counters.get('MarkStep', 0)}]\n{report()}\n")

"""Counters and metrics, by PyTorch/XLA's names."""

from collections.abc import Sequence

from lazyxla import metrics
from lazyxla._diagnostics import registry

_SHORT_METRICS = ("CompileTime", "ExecuteTime", "TransferToDeviceTime", "TransferFromDeviceTime")
_SHORT_COUNTERS = ("CachedCompile", "MarkStep")

clear_all = metrics.clear


def counter_names() -> list[str]:
    """The names of the counters that have a value, sorted."""
    return list(metrics.counters())


def counter_value(name: str) -> int | None:
    """The value of a counter such as "CachedCompile", or None if it has none."""
    return registry.counters.get(name)


def metric_names() -> list[str]:
    """The names of the metrics that have samples, such as "CompileTime", sorted."""
    return sorted(registry.metrics)


def metric_data(name: str) -> tuple[int, float, tuple[tuple[float, ...], ...]] | None:
    """The number of samples, their total, and the latest `(time, value)` pairs. Times are in nanoseconds."""
    metric = registry.metrics.get(name)
    return None if metric is None else (metric.count, metric.total, tuple(map(tuple, list(metric.samples))))


def clear_counters() -> None:
    """Forgets the counters, and keeps the metrics."""
    registry.counters.clear()


def clear_metrics() -> None:
    """Forgets the metrics, and keeps the counters."""
    registry.metrics.clear()


def metrics_report() -> str:
    """Every metric and counter, as text."""
    return metrics.report()


def short_metrics_report(counter_names: Sequence[str] | None = None, metric_names: Sequence[str] | None = None) -> str:
    """The report for these names only. By default it shows compiles, executions, transfers and fallbacks."""
    on_cpu = [name for name in metrics.counters() if name.startswith("aten::")]
    return metrics.report(counter_names or [*_SHORT_COUNTERS, *on_cpu], metric_names or _SHORT_METRICS)


def executed_fallback_ops() -> list[str]:
    """The ops that have run on the CPU instead of the device."""
    return list(metrics.fallbacks())

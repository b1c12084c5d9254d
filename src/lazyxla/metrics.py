"""What the device has done: compiles, executions, transfers and fallbacks.

The counter `xla::<op>` counts calls that were recorded, and `aten::<op>` those that ran on the CPU.
"""

from collections.abc import Iterable

from lazyxla._diagnostics import registry

__all__ = ["clear", "compiles", "counters", "executions", "fallbacks", "report"]


def compiles() -> int:
    """How many programs have been compiled."""
    return _count("CompileTime")


def executions() -> int:
    """How many programs have been launched."""
    return _count("ExecuteTime")


def fallbacks() -> dict[str, int]:
    """How often each op has run on the CPU. Reading a number, as `item()` does, is not a fallback."""
    found = counters().items()
    return {name: count for name, count in found if _is_op(name) and name != "aten::_local_scalar_dense"}


def counters() -> dict[str, int]:
    """Every counter, by name."""
    return dict(sorted(registry.counters.copy().items()))


def clear() -> None:
    """Sets every counter and metric back to nothing."""
    registry.counters.clear()
    registry.metrics.clear()


def report(counter_names: Iterable[str] | None = None, metric_names: Iterable[str] | None = None) -> str:
    """The named counters and metrics, or all of them, as text."""
    lines = []
    for name in sorted(registry.metrics) if metric_names is None else metric_names:
        if metric := registry.metrics.get(name):
            values = sorted(value for _, value in list(metric.samples))
            shown = (f"{rank}%={_format(name, values[len(values) * rank // 100])}" for rank in (1, 10, 50, 90, 99))
            lines += [f"Metric: {name}", f"  TotalSamples: {metric.count}"]
            lines += [f"  Accumulator: {_format(name, metric.total)}", f"  Percentiles: {'; '.join(shown)}"]
    known = counters()
    for name in known if counter_names is None else counter_names:
        if name in known:
            lines += [f"Counter: {name}", f"  Value: {known[name]}"]
    return "".join(f"{line}\n" for line in lines)


def _is_op(counter: str) -> bool:
    return "::" in counter and not counter.startswith(("xla::", "ExactShape::"))


def _count(name: str) -> int:
    metric = registry.metrics.get(name)
    return metric.count if metric else 0


def _format(name: str, value: float) -> str:
    if name.endswith("Time"):
        return f"{value / 1e6:.3f}ms"
    return f"{value:.0f}B" if name.endswith("Data") else f"{value:.2f}"

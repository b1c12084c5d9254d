"""What the device has done: compiles, executions, transfers and fallbacks.

The counter `xla::<op>` counts calls that were recorded, and `aten::<op>` those that ran on the CPU.
"""

from lazyxla._diagnostics import registry
from lazyxla._diagnostics.registry import report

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


def _is_op(counter: str) -> bool:
    return "::" in counter and not counter.startswith(("xla::", "ExactShape::"))


def _count(name: str) -> int:
    metric = registry.metrics.get(name)
    return metric.count if metric else 0

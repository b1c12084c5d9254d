"""Prints Markdown tables of figures with their spread."""

import statistics
from typing import Any

Results = list[dict[str, Any]]


def median(results: Results, key: str = "step_ms") -> str:
    value = statistics.median(result[key] for result in results)
    return f"{value:.{1 if value >= 1 else 2}f}"


def ratios(above: Results, below: Results, key: str = "step_ms", below_key: str | None = None) -> list[float]:
    return [a[key] / b[below_key or key] for a, b in zip(above, below)]


def ratio(above: Results, below: Results, key: str = "step_ms", below_key: str | None = None) -> str:
    """The median over the rounds, and the range."""
    each = ratios(above, below, key, below_key)
    return f"{statistics.median(each):.2f}" + (f" ({min(each):.2f} to {max(each):.2f})" if len(each) > 1 else "")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))

"""Adds the metrics report to a file."""

import os

from lazyxla import _settings
from lazyxla._diagnostics import registry


def save_metrics(metrics_file: str | os.PathLike[str] | None = None) -> None:
    """Adds the report to this file, or else to `XLA_METRICS_FILE` if that is set, as each `sync()` does."""
    if path := metrics_file or _settings.metrics_file.get():
        registry.append_report(path)

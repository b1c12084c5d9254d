"""`lazyxla.explain`: gathers what a block of code spends its time on."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TextIO

from lazyxla._diagnostics import events
from lazyxla._diagnostics.report import Report


@contextlib.contextmanager
def explain(file: TextIO | None = None, *, quiet: bool = False) -> Iterator[Report]:
    """Reports each compile, host read, size read and fallback in the block, with its line, its cost and a remedy.

    The report is printed when the block ends, to `file` or standard error, unless `quiet` is given. Its `events`
    and `causes` hold the same as data.
    """
    report = Report()
    events.listeners.append(report._add)
    try:
        yield report
    finally:
        events.listeners.remove(report._add)
        report._finish()
        if not quiet:
            print(report, file=file or sys.stderr)

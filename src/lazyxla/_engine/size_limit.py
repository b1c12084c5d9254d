"""Runs the pending graph when it grows too large, at a point that repeats so that a loop reuses its programs."""

from lazyxla import _settings
from lazyxla._diagnostics.registry import counters
from lazyxla._engine import executor
from lazyxla._ir import tape
from lazyxla._ir.cut import Cut
from lazyxla._ir.node import PICK, Op
from lazyxla._ir.period import Periods

#: How much device memory the pending graph may be alone in keeping alive.
_MAX_PINNED_BYTES = 256 << 20
#: A backward pass and its update take up to this many ops for each of the forward pass.
_BACKWARD_RATIO = 4
#: A graph in which nothing repeats is cut anywhere, once it is this many times the limit.
_PATIENCE = 10


class _Watch:
    """The state of the search for a place to cut, since the last step."""

    def __init__(self) -> None:
        self.periods = Periods()
        self.restart()

    def restart(self) -> None:
        self.anchor: Op | None = None
        self.patience = 0
        self.allowance = 0
        self.uploaded = 0
        tape.history.clear()
        tape.watch_from = 0

    def before(self, op: Op) -> None:
        if not tape.history and tape.watch_from == 0 and self.anchor is None:
            tape.watch_from = _settings.max_pending_ops.get()
        elif op is self.anchor:
            self.cut()
        elif len(tape.history) >= self.patience:
            self.review(op)

    def review(self, op: Op) -> None:
        """Decides whether a cut is due, and before which op."""
        self.periods.observe(tape.history)
        tape.history.clear()
        self.anchor, self.patience, self.uploaded = None, 0, 0
        limit = _settings.max_pending_ops.get()
        with executor.lock:
            nodes = tape.pending()
            size = sum(node.op.name != PICK for node in nodes)
            pinned = Cut(nodes).pinned_bytes()
        # Reads and dropped results may have left little of what was recorded.
        is_due = size >= limit // 2 + self.allowance or pinned >= _MAX_PINNED_BYTES
        anchor = self.periods.anchor() if is_due else None
        if anchor is None and (size >= _PATIENCE * limit + self.allowance or pinned >= _PATIENCE * _MAX_PINNED_BYTES):
            self.cut()
        elif anchor is None:
            tape.watch_from = limit
        elif op is anchor.op:
            self.cut()
        else:
            self.anchor, self.patience = anchor
            tape.watch_from = 0

    def cut(self) -> None:
        self.periods.observe(tape.history)
        self.restart()
        if not executor.thread.objections:
            counters["SizeLimitCut"] += 1
            executor.run_all()


_watch = _Watch()
tape.on_long_history = _watch.before


def note_step() -> None:
    """Everything pending is about to run."""
    _watch.periods = Periods()
    _watch.restart()


def note_upload(nbytes: int) -> None:
    _watch.uploaded += nbytes
    if _watch.uploaded >= _MAX_PINNED_BYTES and tape.history:
        tape.watch_from = 0


def note_backward() -> None:
    """Makes room for the rest of a training step, so that it stays one program."""
    if not _watch.allowance and _watch.anchor is None and tape.history:
        _watch.allowance = _BACKWARD_RATIO * len(tape.history)
        tape.watch_from += _watch.allowance

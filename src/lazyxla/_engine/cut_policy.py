"""Decides when a graph that no step ends has grown too large, and where to cut it."""

from lazyxla import _settings
from lazyxla._engine import interrupts
from lazyxla._engine.cut import Cut
from lazyxla._engine.periods import Periods
from lazyxla._engine.tape import Tape
from lazyxla._ir.op import PICK, Op

#: How much device memory the pending graph may be alone in keeping alive.
_MAX_PINNED_BYTES = 256 << 20
#: A backward pass and its update take up to this many ops for each of the forward pass.
_BACKWARD_RATIO = 4
#: A graph in which nothing repeats is cut anywhere, once it is this many times the limit.
_PATIENCE = 10


class CutPolicy:
    """Cuts a long loop just before an anchor: an op that comes once in each pass. All pieces then have one graph.

    The engine appends each op to `history`. It asks `is_due_before` only while that is at least `quiet_length` long,
    so that most ops cost one comparison.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._periods = Periods()
        #: The ops that were recorded since the last review, those of dead nodes included.
        self.history: list[Op] = []
        self._restart()

    def _restart(self) -> None:
        self.history.clear()
        self.quiet_length = 0
        self._anchor: Op | None = None
        #: How many ops to wait for the anchor.
        self._period = 0
        #: How many ops beyond the limit the rest of a training step may take.
        self._allowance = 0
        self._uploaded_bytes = 0

    def is_due_before(self, op: Op) -> bool:
        """Whether everything pending should run before this op is recorded."""
        if not self.history and self.quiet_length == 0 and self._anchor is None:
            self.quiet_length = _settings.max_pending_ops.get()
            return False
        is_due = op is self._anchor or (len(self.history) >= self._period and self._review(op))
        if is_due:
            self._periods.observe(self.history)
            self._restart()
        return is_due

    def _review(self, op: Op) -> bool:
        """Measures the pending graph. Says whether to cut now, or else chooses the anchor to wait for."""
        self._periods.observe(self.history)
        self.history.clear()
        self._anchor, self._period, self._uploaded_bytes = None, 0, 0
        limit = _settings.max_pending_ops.get()
        with interrupts.lock:
            nodes = self._tape.pending()
            size = sum(node.op.name != PICK for node in nodes)
            pinned = Cut(nodes, self._tape).pinned_bytes()
        # Reads and dropped results may have left little of what was recorded.
        is_large = size >= limit // 2 + self._allowance or pinned >= _MAX_PINNED_BYTES
        anchor = self._periods.anchor() if is_large else None
        if anchor is None:
            self.quiet_length = limit
            return size >= _PATIENCE * limit + self._allowance or pinned >= _PATIENCE * _MAX_PINNED_BYTES
        self._anchor, self._period = anchor
        self.quiet_length = 0
        return op is anchor.op

    def note_step(self) -> None:
        """Everything pending is about to run."""
        self._periods.clear()
        self._restart()

    def note_upload(self, nbytes: int) -> None:
        """Large uploads bring the next review forward, since few ops may then keep much memory alive."""
        self._uploaded_bytes += nbytes
        if self._uploaded_bytes >= _MAX_PINNED_BYTES and self.history:
            self.quiet_length = 0

    def note_backward(self) -> None:
        """Makes room for the rest of a training step, so that it stays one program."""
        if not self._allowance and self._anchor is None and self.history:
            self._allowance = _BACKWARD_RATIO * len(self.history)
            self.quiet_length += self._allowance

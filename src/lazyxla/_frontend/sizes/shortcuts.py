"""Answers, without a read, the questions about sizes that PyTorch's C++ asks only to save work.

The gradient of `cumsum` asks whether a size is 1, for example, and its general path is right for that size too.
"""

import contextlib
import threading
from collections.abc import Iterator

from lazyxla import _torch_private
from lazyxla._frontend.sizes import expr
from lazyxla._frontend.sizes.expr import Expr


class _ThreadState(threading.local):
    skips_shortcuts = False


_thread = _ThreadState()

#: These gradients branch on a size of 0 or 1 only to save work, or to reach the result that the general form gives.
_BACKWARD_WITH_SHORTCUTS = tuple(
    "Cumsum Cummax Cummin Logcumsumexp Var Std Mean Cat Sum Repeat Index Gather".split()  # noqa: SIM905
)
#: These gradients, and the code in these files, ask about sizes only to choose a layout, and "no" is always safe.
_BACKWARD_WITH_LAYOUTS = ("MmBackward", "AddmmBackward")
_FILES_WITH_LAYOUTS = ("TensorImpl.h", "SymbolicShapeMeta.h", "SymbolicShapeMeta.cpp")


@contextlib.contextmanager
def skipping_shortcuts() -> Iterator[None]:
    """In this block, PyTorch's C++ is told that a dynamic size is neither 0 nor 1, and takes its general path."""
    before, _thread.skips_shortcuts = _thread.skips_shortcuts, True
    try:
        yield
    finally:
        _thread.skips_shortcuts = before


def is_shortcut(condition: Expr, file: str) -> bool:
    """Whether the code in `file` that asks about this condition may be given the answer `for_large_sizes`."""
    backward = _torch_private.running_backward()
    if file.endswith(_FILES_WITH_LAYOUTS) or backward.startswith(_BACKWARD_WITH_LAYOUTS):
        return True
    if not (_thread.skips_shortcuts or backward.startswith(_BACKWARD_WITH_SHORTCUTS)):
        return False
    # The question is about 0 or 1 if it has the same answer for sizes of 2 as for large ones.
    is_between_sizes = condition.op in ("eq", "ne") and len(expr.compared_terms(condition).keys() - {()}) > 1
    return not is_between_sizes and expr.evaluate(condition, lambda symbol: 2) == for_large_sizes(condition)


def for_large_sizes(condition: Expr) -> bool:
    """The answer if every size is large, and no two are equal."""
    return bool(expr.evaluate(condition, lambda symbol: 1_000_003 + 1009 * expr.symbols(condition).index(symbol)))

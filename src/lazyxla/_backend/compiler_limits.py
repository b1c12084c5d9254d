"""Graphs that XLA's compiler would crash on, and so must never be given."""

import math

import torch

from lazyxla import _requirements
from lazyxla._backend import platform
from lazyxla._ir.graph import Graph

#: With jaxlib 0.12, `sin` of this many elements ends the process with SIGFPE in XLA:CPU's tiling, unlike with 0.10.
_FIRST_UNSAFE_JAXLIB = (0, 11)
_TOO_MANY_FOR_NEW_CPU_COMPILERS = 1 << 36
#: Not far above this, the size of an op's temporary values overflows, and any release aborts.
_TOO_MANY_FOR_ALL = 1 << 50


def check(graph: Graph) -> None:
    """Raises the error that running the graph would, if the compiler would not live to see it."""
    is_unsafe = platform.name() == "cpu" and _requirements.jaxlib_release() >= _FIRST_UNSAFE_JAXLIB
    too_many = _TOO_MANY_FOR_NEW_CPU_COMPILERS if is_unsafe else _TOO_MANY_FOR_ALL
    for spec in (op.spec for op in graph.ops if op.has_one_result):
        if math.prod(spec.shape) >= too_many:
            limit = platform.current().memory_usage()["bytes_limit"]
            if spec.nbytes > limit:
                raise torch.OutOfMemoryError(
                    f"The xla device ran out of memory: a tensor of shape {list(spec.shape)} takes {spec.nbytes} "
                    f"bytes, and there are {limit}. The pending graph is left as it was."
                )

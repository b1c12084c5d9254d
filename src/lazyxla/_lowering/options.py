"""Everything beside a graph that changes the program it is compiled to."""

from typing import NamedTuple

#: XLA's options by the names of their flags, sorted.
XlaFlags = tuple[tuple[str, str | int | float | bool], ...]


class CompileOptions(NamedTuple):
    """The options are part of each program's key in the cache, and lowerings read them from `Context.options`."""

    #: "cpu", "cuda" or "tpu".
    platform: str
    #: Accelerators multiply float32 in fewer bits unless told otherwise.
    matmul_precision: str = "highest"
    #: XLA divides the program among the devices, as it does under SPMD.
    is_partitioned: bool = False
    #: The program looks for bad values, such as an index out of range.
    checks_values: bool = True
    #: The user's own, which override lazyxla's choices.
    xla_flags: XlaFlags = ()

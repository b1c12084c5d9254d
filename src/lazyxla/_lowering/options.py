"""Everything beside a graph that changes the program it is compiled to."""

from typing import NamedTuple

#: XLA's options by the names of their flags, sorted.
XlaFlags = tuple[tuple[str, str | int | float | bool], ...]


class Precision(NamedTuple):
    """How exactly an accelerator multiplies float32. The CPU platform is always exact.

    Each field is one of XLA's "highest", "high" and "default", or "bfloat16", which rounds the operands to that type.
    """

    products: str
    convolutions: str


EXACT = Precision("highest", "highest")


class Chip(NamedTuple):
    """The model of a device, which decides the library kernels that it can run."""

    #: As JAX names it, such as "NVIDIA H100 80GB HBM3", "TPU v5 lite" or "cpu".
    kind: str
    #: That of an NVIDIA GPU, such as (9, 0). Empty for any other device.
    compute_capability: tuple[int, ...] = ()

    @property
    def is_tpu(self) -> bool:
        return self.kind.startswith("TPU")


class CompileOptions(NamedTuple):
    """The options are part of each program's key in the cache, and lowerings read them from `Context.options`."""

    #: "cpu", "cuda" or "tpu".
    platform: str
    precision: Precision = EXACT
    #: XLA divides the program among the devices, as it does under SPMD.
    is_partitioned: bool = False
    #: The program looks for bad values, such as an index out of range.
    checks_values: bool = True
    #: The user's own, which override lazyxla's choices.
    xla_flags: XlaFlags = ()
    #: None for an export, which must run on any chip of its platform, and before the runtime has started.
    chip: Chip | None = None

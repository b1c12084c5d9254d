"""How exactly accelerators multiply float32, from the three ways in which a program can ask."""

from lazyxla import _settings
from lazyxla._lowering.options import EXACT, Precision

_IN_BFLOAT16 = Precision("bfloat16", "bfloat16")


class PrecisionRequests:
    """Launch what is pending before changing a request, since a program has one precision."""

    def __init__(self) -> None:
        #: From `set_matmul_precision`.
        self.own: Precision | None = None
        #: From `torch.set_float32_matmul_precision` and the TF32 flags.
        self.of_torch = EXACT

    def on(self, platform: str) -> Precision:
        """The request that holds."""
        if self.own or platform == "cpu":
            return self.own or EXACT
        return _IN_BFLOAT16 if _settings.use_bfloat16.get() or _settings.downcast_bfloat16.get() else self.of_torch

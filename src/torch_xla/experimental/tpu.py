"""What Lightning asks in every program if it finds no distribution named `torch_xla`, to learn of a TPU."""

from torch_xla import _left_out

__getattr__ = _left_out.attributes_of(__name__)


def version() -> int:
    """Raises the error of a host that has no TPU metadata, which callers take to mean that there is no TPU."""
    raise OSError("lazyxla does not read a TPU's metadata. Instead, use `torch_xla.runtime.device_type()`.")

"""Follows `torch.set_float32_matmul_precision` and the TF32 flags, which PyTorch applies to CUDA tensors."""

import functools
from collections.abc import Callable

from lazyxla import _torch_private
from lazyxla._backend import platform
from lazyxla._engine.engine import engine
from lazyxla._lowering.options import Precision

#: PyTorch allows TF32 in convolutions from the start. That is no request, and would cost the CPU's results.
_convolutions_were_set = False


def follow() -> None:
    flag = _torch_private.float32_precision
    products = "highest"
    if flag("cuda", "matmul") == "tf32":
        # Only this flag of the CPU's tells "medium" from "high".
        products = "default" if flag("mkldnn", "matmul") == "bf16" else "high"
    is_asked = _convolutions_were_set or flag("cuda", "all") == "tf32"
    new = Precision(products, "high" if is_asked and flag("cuda", "conv") == "tf32" else "highest")
    if new != engine.precision.of_torch and engine.tape and platform.name() != "cpu" and not engine.precision.own:
        engine.launch_all()
    engine.precision.of_torch = new


def set_flag(original: Callable[..., None], *args: object) -> None:
    global _convolutions_were_set
    original(*args)
    _convolutions_were_set |= args[:2] == ("cuda", "conv")
    follow()


def set_cudnn_flag(original: Callable[[bool], None], is_allowed: bool) -> None:
    """For an assignment to `cudnn.allow_tf32`. `cudnn.flags()` sets that flag too, even if it is not asked to."""
    global _convolutions_were_set
    original(is_allowed)
    _convolutions_were_set = True
    follow()


def watch_cudnn_flag() -> None:
    flag = _torch_private.cudnn_tf32_property()
    flag.setter = functools.partial(set_cudnn_flag, flag.setter)

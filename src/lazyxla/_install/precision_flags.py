"""Follows `torch.set_float32_matmul_precision` and the TF32 flags, which PyTorch applies to CUDA tensors."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from lazyxla import _torch_private
from lazyxla._backend import platform
from lazyxla._engine.engine import engine
from lazyxla._lowering.options import Precision


@dataclass
class _State:
    #: The user has asked for TF32 in convolutions. PyTorch allows it from the start, and in each `cudnn.flags()`.
    wants_fast_convolutions: bool = False
    #: PyTorch is setting or restoring several flags at once, and those in between mean nothing.
    is_setting: bool = False


_state = _State()


def follow() -> None:
    flag = _torch_private.float32_precision
    products = "highest"
    if flag("cuda", "matmul") == "tf32":
        # Only this flag of the CPU's tells "medium" from "high".
        products = "default" if flag("mkldnn", "matmul") == "bf16" else "high"
    is_asked = _state.wants_fast_convolutions or flag("cuda", "all") == "tf32"
    new = Precision(products, "high" if is_asked and flag("cuda", "conv") == "tf32" else "highest")
    if new != engine.precision.of_torch and engine.tape and platform.name() != "cpu" and not engine.precision.own:
        engine.launch_all()
    engine.precision.of_torch = new


def set_flags(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    if _state.is_setting:
        return original(*args, **kwargs)
    _state.is_setting = True
    try:
        result = original(*args, **kwargs)
    finally:
        _state.is_setting = False
    if args[:2] == ("cuda", "conv"):
        _state.wants_fast_convolutions = args[2:] == ("tf32",)
    follow()
    return result


def assign_cudnn_flag(original: Callable[[bool], None], is_allowed: bool) -> None:
    original(is_allowed)
    _state.wants_fast_convolutions = is_allowed
    follow()


def watch_cudnn_flag() -> None:
    flag = _torch_private.cudnn_tf32_property()
    flag.setter = functools.partial(assign_cudnn_flag, flag.setter)

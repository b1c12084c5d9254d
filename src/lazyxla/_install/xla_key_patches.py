"""Notices the kernels that users register for the `XLA` dispatch keys, from Python or from C++."""

from collections.abc import Callable

from torch.library import Library

from lazyxla import _torch_private
from lazyxla._frontend.xla_keys import OUR_KEYS, forward, forward_all
from lazyxla._torch_private import OpOverload


def register_kernel(
    original: Callable[..., None],
    library: Library,
    op_name: str | OpOverload,
    fn: Callable[..., object],
    dispatch_key: str = "",
    **options: bool,
) -> None:
    original(library, op_name, fn, dispatch_key, **options)
    if (key := dispatch_key or library.dispatch_key) in OUR_KEYS:
        name = op_name if isinstance(op_name, str) else op_name.name()
        forward(name if "::" in name else f"{library.ns}::{name}", key, library)


def load_library(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    original(*args, **kwargs)
    forward_all()


def look_up_op(original: Callable[..., object], packet: str, *args: object, **kwargs: object) -> object:
    """An extension module registers its kernels when it is imported, which is before its ops can be looked up."""
    if not packet.startswith("aten::"):
        names = map(_torch_private.full_name, _torch_private.overload_schemas(packet))
        if any(_torch_private.has_kernel(name, key) for name in names for key in OUR_KEYS):
            forward_all()
    return original(packet, *args, **kwargs)

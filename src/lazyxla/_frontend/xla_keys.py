"""Runs the kernels that users register for PyTorch's `XLA` dispatch keys, which the device's tensors do not carry.

Each such kernel gets a forwarder under the matching `PrivateUse1` key. The forwarder is registered in the kernel's own
`Library`, so that the two are removed together. A registration from C++ tells no one, so those are looked for whenever
a library is loaded, an op is first looked up in `torch.ops`, or an op is about to run on the CPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.library import Library

from lazyxla import _torch_private
from lazyxla._frontend import fallback, kernel_table
from lazyxla._frontend.kernels import autocast
from lazyxla._frontend.op_rules import AUTOCAST_KEY, AUTOGRAD_KEY, DEVICE_KEY
from lazyxla._lowering import schemas
from lazyxla._torch_private import OpOverload

OUR_KEYS = {"XLA": DEVICE_KEY, "AutogradXLA": AUTOGRAD_KEY, "AutocastXLA": AUTOCAST_KEY}

#: The ops and keys that have been given a forwarder.
_forwarded: set[tuple[str, str]] = set()


def forward_all() -> None:
    """Gives a forwarder to each kernel under an `XLA` key that has none yet."""
    for key in OUR_KEYS:
        for name in _torch_private.ops_with_kernel(key):
            if (name, key) not in _forwarded:
                forward(name, key, _torch_private.library_with_kernel(name, key))


def forward_aten_again() -> None:
    """Puts the users' kernels for PyTorch's own ops back in front of those that lazyxla has registered since."""
    _forwarded.difference_update([(name, key) for name, key in _forwarded if name.startswith("aten::")])
    forward_all()


def forward(name: str, key: str, library: Library | None) -> None:
    """Gives the op's kernel under one of the `XLA` keys its forwarder."""
    library = library or kernel_table.library(name.partition("::")[0])
    _forwarded.add((name, key))
    is_defined = _torch_private.is_op(name)
    falls_through = is_defined and _torch_private.falls_through(name, key)
    forwarders = {OUR_KEYS[key]: torch.library.fallthrough_kernel if falls_through else _forwarder(name, key)}
    if key == "XLA" and _decomposes_before_the_device(name):
        forwarders[AUTOGRAD_KEY] = torch.library.fallthrough_kernel
    # To replace one of lazyxla's own kernels is what the user asked for.
    with _torch_private.overriding_kernels():
        for our_key, forwarder in forwarders.items():
            _torch_private.add_kernel(library, name, our_key, forwarder)


def _decomposes_before_the_device(name: str) -> bool:
    """Whether lazyxla rewrites the op at the autograd key, so that a kernel below that key would never be reached."""
    return (
        name.startswith("aten::")
        and _torch_private.has_kernel(name, AUTOGRAD_KEY)
        and schemas.decomposes_above_autograd(name)
        and not _torch_private.has_kernel(name, "AutogradXLA")
    )


def _forwarder(name: str, key: str) -> Callable[..., Any]:
    def call(op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        return _torch_private.registered_kernel(op, key)(*args, **kwargs)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        op = _torch_private.look_up_op(name)
        if key == "AutocastXLA":
            # The kernel turns its own key off before it calls the op again, but knows nothing of ours.
            return autocast.call_while_off(call, op, args, kwargs)
        if key == "XLA" and not _torch_private.has_kernel(name, key):
            return fallback.kernel(op, *args, **kwargs)  # C++ has removed it.
        return call(op, args, kwargs)

    return _torch_private.hide_from_dynamo(kernel)


def kernel_or_fallback(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """The device's kernel for every op that has none."""
    if _torch_private.has_kernel(op.name(), "XLA") or _torch_private.has_fallback("XLA"):
        return _torch_private.registered_kernel(op, "XLA")(*args, **kwargs)
    return fallback.kernel(op, *args, **kwargs)

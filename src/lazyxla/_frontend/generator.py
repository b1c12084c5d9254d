"""`torch.Generator(device="xla")`, for which PyTorch has no hook in Python."""

import secrets
from typing import Any

import torch

from lazyxla import _torch_private
from lazyxla._engine.random_stream import RandomStream
from lazyxla._frontend import device_index, rng, storage

Builtin = torch.Generator


class _Meta(type(Builtin)):  # type: ignore[misc]
    """Makes the replacement for `torch.Generator` pass for the original, and build the original for other devices."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Generator:
            return super().__call__(*args, **kwargs)
        device = args[0] if args else kwargs.get("device")
        if device is None or torch.device(device).type != "xla":
            return Builtin(*args, **kwargs)
        device_index.check(device)
        return XlaGenerator()

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Builtin) if cls is Generator else type.__instancecheck__(cls, instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, Builtin) if cls is Generator else type.__subclasscheck__(cls, subclass)


class Generator(Builtin, metaclass=_Meta):
    __doc__ = Builtin.__doc__
    # A CPU generator's pickle names whatever class is `torch.Generator`, and must open where lazyxla is not installed.
    __module__ = "torch"


class XlaGenerator(Builtin):
    """A random stream of its own. C++ sees a CPU generator, which is seeded along with it."""

    device = storage.DEVICE

    def __init__(self) -> None:
        self.stream = rng.OF_GENERATORS[_torch_private.identity(self)] = RandomStream(super().initial_seed())

    def manual_seed(self, seed: int) -> "XlaGenerator":
        super().manual_seed(seed)
        self.stream.seed(seed)
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(63)).initial_seed()

    def initial_seed(self) -> int:
        return self.stream.initial_seed

    def get_state(self) -> torch.Tensor:
        return self.stream.save()

    def set_state(self, new_state: torch.Tensor) -> "XlaGenerator":
        self.stream.restore(new_state)
        return self

    def clone_state(self) -> "XlaGenerator":
        return _restored(self.initial_seed(), self.get_state())

    def __reduce__(self) -> Any:
        return _restored, (self.initial_seed(), self.get_state())


def _restored(seed: int, state: torch.Tensor) -> XlaGenerator:
    return XlaGenerator().manual_seed(seed).set_state(state)

"""`torch.Generator(device="xla")`, for which PyTorch has no hook in Python."""

import secrets
from typing import Any

import torch

from lazyxla import _torch_private
from lazyxla._engine.random_stream import RandomStream
from lazyxla._frontend import device_index, rng, storage
from lazyxla._frontend.substitutes import substitute

Builtin = torch.Generator


def _build(*args: Any, **kwargs: Any) -> torch.Generator:
    device = args[0] if args else kwargs.get("device")
    if device is None or torch.device(device).type != "xla":
        return Builtin(*args, **kwargs)
    device_index.check(device)
    return XlaGenerator()


Generator = substitute(Builtin, _build)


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

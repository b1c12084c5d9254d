"""Patches of the two modules of `torch.nn` that would take a path which the device lacks."""

from collections.abc import Callable

from torch import Tensor, nn

from lazyxla._distributed import batch_norm
from lazyxla._frontend import storage


def sync_batch_norm(original: Callable[..., Tensor], x: Tensor, *args: object) -> Tensor:
    return batch_norm.for_torch(x, *args) if storage.is_xla(x) else original(x, *args)


class MaskCheck:
    """The attribute `mask_check` of an encoder, which reads as true while the encoder is on the device."""

    def __get__(self, encoder: nn.Module | None, owner: type | None = None) -> object:
        if encoder is None:
            return self
        return encoder.__dict__.get("mask_check", True) or any(map(storage.is_xla, encoder.parameters()))

    def __set__(self, encoder: nn.Module, value: bool) -> None:
        encoder.__dict__["mask_check"] = value

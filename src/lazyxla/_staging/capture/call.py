"""One call of a captured function, with all that it is known to depend on."""

from collections.abc import Hashable

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._engine.engine import engine
from lazyxla._engine.random_stream import RandomStream
from lazyxla._frontend.sizes import selections
from lazyxla._frontend.slot import Slot
from lazyxla._staging.capture.arguments import Parts
from lazyxla._staging.capture.surroundings import Surroundings
from lazyxla._staging.capture.tensors import Tensors
from lazyxla._staging.python_state import torch_modes

#: What each part of a key stands for.
_PARTS_OF_KEY = (
    "its Python state",
    "a plain argument",
    "a mode, such as autocast",
    "the shape of a CPU tensor",
    "which tensors have gradients or share memory",
    "a tensor's shape or dtype",
    "which tensors require gradients",
    "a tensor's storage",
)


class Call:
    """Calls with equal keys are taken to record the same ops, each on its own `tensors`."""

    def __init__(
        self,
        arguments: Parts,
        surroundings: Surroundings,
        in_reach: tuple[list[Tensor], list[Tensor]],
        hidden: list[Slot],
    ) -> None:
        self.arguments, self.surroundings = arguments, surroundings
        #: What the cells of the surroundings held when the call began.
        self.in_reach, self.in_reach_on_host = in_reach
        self.tensors = Tensors(surroundings.census_of(self.in_reach), arguments.on_device, hidden)
        self.on_host = self.in_reach_on_host + arguments.on_host
        self.key: tuple[Hashable, ...] = (
            surroundings.key,
            arguments.shape,
            _modes(),
            _describe_on_host(self.on_host),
            *self.tensors.key,
        )

    @property
    def streams(self) -> list[RandomStream]:
        return [engine.random, *[generator.stream for generator in self.surroundings.device_generators]]


def _modes() -> Hashable:
    attention = torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.math_sdp_enabled()
    default_device = _torch_private.function_modes() and torch.get_default_device()
    return (
        (torch_modes(), torch.is_inference_mode_enabled(), attention, default_device or None),
        (selections.switch.setting, _torch_private.count_global_step_hooks()),
        torch.are_deterministic_algorithms_enabled(),
    )


def _describe_on_host(tensors: list[Tensor]) -> Hashable:
    ids = list(map(id, tensors))
    return tuple([(x.shape, x.stride(), x.dtype, x.requires_grad, ids.index(id(x))) for x in tensors])


def what_differs(key: tuple[Hashable, ...], other: tuple[Hashable, ...]) -> str:
    return next(name for name, ours, theirs in zip(_PARTS_OF_KEY, key, other) if ours != theirs)

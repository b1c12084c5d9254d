"""The patches of `torch.compile`, and of `flex_attention`, which is built on it."""

from collections.abc import Callable, Sequence
from types import ModuleType

import torch

from lazyxla import _torch_private
from lazyxla._frontend.generator import XlaGenerator
from lazyxla._install import saving, storage_methods, tensor_methods
from lazyxla._staging import regions
from lazyxla._torch_private import dynamo, flex


def call_inductor(
    original: Callable[..., object],
    settings: object,
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[object],
    **options: object,
) -> object:
    """The choice is made for each graph, because a model is often compiled before it is moved to the device."""
    if "xla" in dynamo.devices_in(graph):
        return regions.backend(graph, example_inputs)
    return original(settings, graph, example_inputs, **options)


def take_generators_as_objects(builder: ModuleType) -> None:
    dynamo.as_plain_objects(builder, XlaGenerator)


def hide_state_from_dynamo() -> None:
    """These work on what a stand-in for a tensor lacks: storages, files and random streams."""
    _torch_private.hide_all_from_dynamo(*map(vars, (XlaGenerator, saving, storage_methods, tensor_methods)))


def let_flex_attention_take_the_device(module: ModuleType) -> None:
    validate = vars(module)[flex.VALIDATE_DEVICE]

    def validate_others(query: torch.Tensor, *others: torch.Tensor) -> None:
        if query.device.type != "xla":
            validate(query, *others)

    vars(module)[flex.VALIDATE_DEVICE] = validate_others

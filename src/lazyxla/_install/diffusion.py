"""Keeps a diffusers model apart from its scheduler, whose ops differ in the first and the last steps of a loop."""

from types import ModuleType
from typing import Any

import torch

from lazyxla import _torch_private
from lazyxla._containers import tensors_in
from lazyxla._engine.engine import engine
from lazyxla._engine.scope import scope
from lazyxla._frontend import storage
from lazyxla._frontend.region import Region
from lazyxla._frontend.slot import slot_of
from lazyxla._torch_private import dynamo


def give_each_model_a_program(module: ModuleType) -> None:
    """Takes the module that defines the base class of diffusers' models."""
    base: Any = vars(module).get("ModelMixin")

    def call(model: torch.nn.Module, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or not _prepare_a_step([args, kwargs]):
            return super(base, model).__call__(*args, **kwargs)
        with Region():
            return super(base, model).__call__(*args, **kwargs)

    if base:
        dynamo.start_below(call)
        _torch_private.hide_all_from_dynamo(vars(Region))
        base.__call__ = call


@_torch_private.hide_from_dynamo
def _prepare_a_step(arguments: object) -> bool:
    """Says whether the call can be a step: it has inputs on the device, and is no part of a larger program."""
    if scope.region_depth or scope.is_tracing or scope.is_watched:
        return False
    inputs = [x for x in tensors_in(arguments) if type(x) in storage.PLAIN_TYPES and storage.is_xla(x)]
    for x in inputs:
        if _torch_private.without_transforms(x) is x and x.layout == torch.strided and not storage.is_padded(x):
            _store_as_seen(x)
    return bool(inputs)


def _store_as_seen(tensor: torch.Tensor) -> None:
    """Gives a storage the layout of this view of all of it. The first step's latents are often such a reshape."""
    with engine.lock:
        node, base, layout, offset = storage.locate(tensor)
        is_whole = layout.is_dense and (layout.nbytes, layout.dtype) == (base.nbytes, base.dtype)
        if is_whole and layout is not base and node is not None:
            storage.repoint(slot_of(tensor), storage.view(node, base, layout, offset), layout)

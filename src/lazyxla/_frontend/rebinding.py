"""Makes `parameter.data = new` and `module.buffer = new` count as writes, which keep the old value if `new` fails."""

import torch
from torch import Tensor, nn

from lazyxla import _torch_private
from lazyxla._engine.engine import engine
from lazyxla._engine.scope import scope
from lazyxla._frontend import callers, storage
from lazyxla._frontend.layout import layout_of
from lazyxla._frontend.slot import slot_of


def note(old: Tensor, new: Tensor) -> None:
    """`new` is about to take the place of `old`."""
    if scope.is_tracing or _torch_private.is_transformed() or not (_is_whole(old) and _is_whole(new)):
        return
    with engine.lock:
        slot, layout = slot_of(new), layout_of(new)
        earlier, node = slot_of(old).node, slot.node
        if earlier is None or node is None or node is earlier or layout is not slot_of(old).layout:
            return
        # A tensor that was itself being overwritten has an earlier value of its own.
        is_fresh = node.result is None and node.replaces is None
        if is_fresh or node.can_be_lost:
            write = storage.convert(node, layout)
            write.replaces, write.writes_state = earlier, callers.is_in_module_or_optimizer()
            storage.repoint(slot, write, layout)


def _is_whole(tensor: Tensor) -> bool:
    """Whether it is a plain device tensor with the layout of its storage."""
    return (
        type(tensor) in storage.PLAIN_TYPES
        and storage.is_xla(tensor)
        and _torch_private.has_own_storage(tensor)
        and not storage.is_padded(tensor)
        and slot_of(tensor).layout is layout_of(tensor)
    )


def _before_a_buffer_is_set(module: nn.Module, name: str, new: Tensor | None) -> None:
    if not torch.compiler.is_compiling() and new is not None:
        old = _torch_private.own_buffers(module).get(name)
        if old is not None:
            note(old, new)


def watch_buffers() -> None:
    nn.modules.module.register_module_buffer_registration_hook(_before_a_buffer_is_set)

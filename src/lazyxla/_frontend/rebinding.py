"""Makes `parameter.data = new` and `module.buffer = new` count as writes, which keep the old value if `new` fails."""

import torch
from torch import Tensor, nn

from lazyxla import _torch_private
from lazyxla._engine import interrupts
from lazyxla._engine.run import can_be_lost
from lazyxla._engine.threads import thread
from lazyxla._frontend import callers, storage
from lazyxla._frontend.layout import layout_of


def note(old: Tensor, new: Tensor) -> None:
    """`new` is about to take the place of `old`."""
    if thread.tracing or _torch_private.is_transformed() or not (_is_whole(old) and _is_whole(new)):
        return
    with interrupts.lock:
        (earlier, earlier_layout), (node, layout) = storage.contents(old), storage.contents(new)
        if earlier is None or node is None or node is earlier or layout is not earlier_layout:
            return
        # A tensor that was itself being overwritten has an earlier value of its own.
        is_fresh = node.value is None and node.replaces is None
        if is_fresh or can_be_lost(node):
            write = storage.convert(node, layout)
            write.replaces, write.writes_state = earlier, callers.is_in_module_or_optimizer()
            storage.replace_contents(new, write, layout)


def _is_whole(tensor: Tensor) -> bool:
    """Whether it is a plain device tensor with the layout of its storage."""
    return (
        type(tensor) in storage.PLAIN_TYPES
        and storage.is_xla(tensor)
        and _torch_private.has_own_storage(tensor)
        and not storage.is_padded(tensor)
        and storage.contents(tensor)[1] is layout_of(tensor)
    )


def _before_a_buffer_is_set(module: nn.Module, name: str, new: Tensor | None) -> None:
    if not torch.compiler.is_compiling() and new is not None:
        old = _torch_private.own_buffers(module).get(name)
        if old is not None:
            note(old, new)


def watch_buffers() -> None:
    nn.modules.module.register_module_buffer_registration_hook(_before_a_buffer_is_set)

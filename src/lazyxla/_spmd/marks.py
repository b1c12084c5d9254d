"""Placements that last. A mark is on the storage, and is put back on each new value before the graph runs."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lazyxla._backend import platform, sharded
from lazyxla._engine import placing
from lazyxla._engine.engine import engine
from lazyxla._frontend import storage
from lazyxla._frontend.layout import Layout
from lazyxla._frontend.sizes import padded
from lazyxla._frontend.slot import slot_of
from lazyxla._lowering.placement import Placement

#: For each optimizer, the ids of the tensors of its state that have been made whole, as their parameters are.
#: It goes by identity, since an optimizer with `__eq__` has no hash.
_made_whole = WeakIdKeyDictionary()


def _spans_its_storage(tensor: Tensor) -> bool:
    base = slot_of(tensor).layout
    if padded.is_dynamic(tensor) or not isinstance(base, Layout):
        return padded.place(tensor) == (base, 0)
    layout = storage.locate(tensor)[2]
    return layout.is_dense and (layout.nbytes, layout.dtype) == (base.nbytes, base.dtype)


def hint(tensor: Tensor, placement: Placement) -> None:
    """Places the tensor's present value, and no later one."""
    with engine.lock:
        value = padded.read(tensor)
        if value.layout.numel and (node := placing.placed(value.node, placement, engine.record)) is not value.node:
            padded.write(tensor, value._replace(node=node), is_new=True)


def mark(tensor: Tensor, placement: Placement) -> None:
    """Places the tensor for good. On a part of a storage, or another view of a marked storage, this is only a hint."""
    hint(tensor, placement)
    remember(tensor, placement)


def remember(tensor: Tensor, placement: Placement) -> None:
    """Places the tensor's later values, and leaves its present value as it is."""
    if _spans_its_storage(tensor) and (slot_of(tensor).mark is None or placement_of(tensor)):
        engine.marks.add(slot_of(tensor), placement)


def clear(tensor: Tensor) -> None:
    mark(tensor, sharded.everywhere(tensor.dim()))
    engine.marks.remove(slot_of(tensor))


def placement_of(tensor: Tensor) -> Placement | None:
    """The tensor's mark, or else how the partitioner left its value."""
    if not storage.is_xla(tensor) or not _spans_its_storage(tensor):
        return None
    slot = slot_of(tensor)
    placement, layout = slot.mark or (sharded.declared(slot.node.op) if slot.node else None, slot.layout)
    is_same_view = padded.is_dynamic(tensor) or (
        isinstance(layout, Layout) and (layout.shape, layout.stride) == (tensor.shape, tensor.stride())
    )
    return placement if is_same_view else None


def follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Gives gradients and the optimizer's state their parameter's placement."""
    if not platform.is_spmd():
        return
    made_whole = _made_whole.setdefault(optimizer, set())
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        placement = placement_of(parameter)
        for follower in *optimizer.state.get(parameter, {}).values(), parameter.grad if placement else None:
            if not (isinstance(follower, Tensor) and storage.is_xla(follower) and follower.shape == parameter.shape):
                continue
            if follower.layout != torch.strided:
                continue
            own = slot_of(follower).mark
            if placement and (own is None or own.placement != placement):
                mark(follower, placement)
            elif not placement and id(follower) not in made_whole:
                # Once is enough, as a value keeps the placement of the value that it overwrites.
                made_whole.add(id(follower))
                clear(follower)

"""The functions with which users shard tensors, and the attributes that a sharded tensor gains."""

import enum
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lazyxla._frontend import storage
from lazyxla._frontend.slot import Slot, slot_of
from lazyxla._linear_maps import apply_linear
from lazyxla._lowering.placement import Placement
from lazyxla._spmd import marks, mesh
from lazyxla._spmd.mesh import Mesh, PartitionSpec, placement_on
from lazyxla._spmd.shards import Shard as Shard  # Earlier releases' pickles look for it here.
from lazyxla._spmd.shards import load_local_shards, local_shards, placement_or_whole

#: The mesh and the spec that the user gave for each marked storage.
_marked_as: weakref.WeakKeyDictionary[Slot, tuple[Mesh, PartitionSpec]] = weakref.WeakKeyDictionary()


class ShardingType(enum.IntEnum):
    """Whether a tensor is whole on each device, divided among all, or divided with several copies of each part."""

    REPLICATED = 0
    TILED = 3
    PARTIAL = 5


def sharding_text(tensor: Tensor) -> str:
    """XLA's text for the tensor's sharding. It is empty for a tensor that was never marked and is not divided."""
    placement = marks.placement_of(tensor)
    return placement.text() if placement else ""


def _sharding_type(tensor: Tensor) -> ShardingType:
    grid = placement_or_whole(tensor).grid()
    if grid.shape[-1] == grid.size:
        return ShardingType.REPLICATED
    return ShardingType.TILED if grid.shape[-1] == 1 else ShardingType.PARTIAL


def _as_marked(tensor: Tensor) -> tuple[Mesh, PartitionSpec]:
    """The mesh and the spec of the mark, or for a sharding that XLA chose a mesh with an axis for each dimension."""
    grid = placement_or_whole(tensor).grid()
    return _marked_as.get(slot_of(tensor)) or (Mesh(grid, grid.shape), tuple(range(tensor.dim())))


#: What PyTorch/XLA's tensor subclass offers. As in that subclass, `to_local` gives the whole tensor.
_ATTRIBUTES: dict[str, Callable[[Tensor], object]] = {
    "global_tensor": lambda x: x,
    "local_shards": local_shards,
    "sharding_spec": sharding_text,
    "sharding_type": _sharding_type,
    "mesh_shape": lambda x: _as_marked(x)[0].mesh_shape,
    "partition_spec": lambda x: _as_marked(x)[1],
    "load_local_shards_": lambda x: lambda shards: load_local_shards(x, [shard.data for shard in shards]),
    "full_tensor": lambda x: lambda: clear_sharding(x.clone()),
    "to_local": lambda x: lambda: x,
}


@dataclass(frozen=True)
class _ShardedAttribute:
    """An attribute of the class `Tensor` that only sharded tensors have."""

    name: str

    def __get__(self, tensor: Tensor | None, owner: type) -> object:
        if tensor is None:
            return self
        if self.name in vars(tensor):
            return vars(tensor)[self.name]
        if not _is_sharded(tensor):
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self.name!r}")
        return _ATTRIBUTES[self.name](tensor)

    # Dynamo needs every attribute of `Tensor` to have a setter. A tensor's own attribute of this name still wins.
    def __set__(self, tensor: Tensor, value: object) -> None:
        vars(tensor)[self.name] = value

    def __delete__(self, tensor: Tensor) -> None:
        if vars(tensor).pop(self.name, self) is self:
            raise AttributeError(self.name)


def _add_attributes() -> None:
    """Patches `Tensor`, because a subclass could not be a leaf's own alias, or pass through Dynamo."""
    for name in _ATTRIBUTES.keys() - vars(Tensor).keys():
        setattr(Tensor, name, _ShardedAttribute(name))


def _is_sharded(x: object) -> bool:
    if not isinstance(x, Tensor) or type(x) not in storage.PLAIN_TYPES or not storage.is_xla(x):
        return False
    return slot_of(x) in _marked_as or marks.placement_of(x) is not None


class _AnySharded(type):
    def __instancecheck__(cls, x: object) -> bool:
        return _is_sharded(x)


class ShardedTensor(metaclass=_AnySharded):
    """For `isinstance`. A sharded tensor is a plain tensor that also has `local_shards`, `sharding_spec` and more."""


def mark_sharding(t: Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> Tensor:
    """Divides the tensor over the mesh, and returns it. It stays so through later writes, until it is marked again.

    Args:
        partition_spec: for each dimension, None, an axis of the mesh by name or number, or a tuple of axes. The
            tensor is replicated along the axes that are not named.
    """
    placement = placement_for(t, mesh, partition_spec)
    marks.mark(t, placement)
    _add_attributes()
    if marks.placement_of(t) == placement or slot_of(t) not in _marked_as:
        _marked_as[slot_of(t)] = mesh, tuple(partition_spec)
    return t


def hint_sharding(t: Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> Tensor:
    """Asks for this sharding of the tensor's present value, and leaves any mark as it is."""
    marks.hint(t, placement_for(t, mesh, partition_spec))
    return t


def placement_for(tensor: Tensor, on: Mesh, spec: PartitionSpec) -> Placement:
    if not isinstance(tensor, Tensor) or not storage.is_xla(tensor):
        raise TypeError(f"Only a tensor on the xla device can be sharded, but got {tensor!r:.80}")
    return placement_on(on, spec, tensor.dim())


def clear_sharding(t: Tensor) -> Tensor:
    """Makes the tensor whole on every device."""
    mesh.devices()
    marks.clear(t)
    _marked_as.pop(slot_of(t), None)
    return t


def mark_sharding_with_gradients(t: Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> Tensor:
    """A copy with this sharding, whose gradient has it too."""
    placement = placement_for(t, mesh, partition_spec)

    def marked_copy(x: Tensor) -> Tensor:
        copy = x.clone()
        marks.mark(copy, placement)
        return copy

    return apply_linear(t, marked_copy, marked_copy)

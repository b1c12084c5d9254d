"""Under SPMD, code that each device runs on its own shard.

The shards are stacked along a first dimension that has one row on each device, and every op is mapped over those rows.
XLA then divides the op with no communication, and the shards stay right wherever the graph is cut.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from jax.sharding import PartitionSpec
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._linear_maps import apply_linear
from lazyxla._lowering.placement import Placement
from lazyxla._spmd import mesh, tensors
from lazyxla._spmd.mesh import Mesh
from lazyxla._staging.interop import call_jax
from lazyxla._torch_private import OpOverload

_DIFFERS = "A manually sharded tensor has another value on each device. Pass it to disable_manual_sharding first."
_DATA: Any = Tensor.data


class LocalTensor(Tensor):
    """What each device sees between `enable_manual_sharding` and `disable_manual_sharding`: a tensor of its own."""

    stacked: Tensor
    #: That of `stacked`, without its later dimensions.
    rows: Placement

    @staticmethod
    def __new__(cls, stacked: Tensor, rows: Placement) -> "LocalTensor":
        own = _torch_private.wrapper_like(cls, stacked.shape[1:], stacked.stride()[1:], stacked)
        own.stacked, own.rows = stacked, rows
        return own

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LocalTensor(shape={list(self.shape)}, dtype={self.dtype}, devices={len(self.stacked)})"

    @property
    def global_tensor(self) -> "LocalTensor":
        """The tensor itself. PyTorch/XLA returns a wrapper, which programs open with this."""
        return self

    @classmethod
    @_torch_private.hide_from_dynamo
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if function is call_jax:
            return _call_jax_on_each_device(*args, **(kwargs or {}))
        if function == _DATA.__set__:
            raise NotImplementedError("The data of a manually sharded tensor cannot be replaced. Use copy_.")
        with _torch_private.without_subclass_overrides():
            if torch.is_grad_enabled():
                # The gradient of a plain tensor is the sum of those that the devices find for it.
                share = functools.partial(_shared_if_trained, rows=_rows_of((args, kwargs)))
                args, kwargs = _torch_private.tree_map_only(Tensor, share, (args, kwargs))
            return function(*args, **(kwargs or {}))

    @classmethod
    @_torch_private.hide_from_dynamo
    def __torch_dispatch__(cls, op: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override]
        leaves, structure = _torch_private.tree_flatten((args, kwargs or {}))
        own = {at: x for at, x in enumerate(leaves) if isinstance(x, LocalTensor)}
        target = (kwargs or {}).get("device")
        if torch.Tag.data_dependent_output in op.tags or (target is not None and target.type != "xla"):
            raise RuntimeError(_DIFFERS)
        if torch.Tag.inplace_view in op.tags and op is not torch.ops.aten.detach_.default:
            raise NotImplementedError(f"{op.name()} cannot change the shape of a manually sharded tensor in place")
        if (leaf := _torch_private.leaf_in_backward()) is not None and not isinstance(leaf, LocalTensor):
            # An `autograd.Function` has found each device's share of a plain tensor's gradient.
            args, kwargs = _torch_private.tree_map_only(LocalTensor, lambda x: x.stacked.sum(0), (args, kwargs or {}))
            return op(*args, **kwargs)
        returned: list[Any] = []

        def on_one(*shards: Tensor) -> list[Tensor]:
            given = dict(zip(own, shards))
            op_args, op_kwargs = structure.unflatten([given.get(at, x) for at, x in enumerate(leaves)])
            returned.append(op(*op_args, **op_kwargs))
            return [x for x in _torch_private.tree_leaves(returned) if isinstance(x, Tensor)]

        # `vmap` works above this level of the dispatcher, where autograd and autocast have had their turn already.
        with torch.overrides.enable_reentrant_dispatch(), torch.no_grad(), torch.autocast("xla", enabled=False):
            results = iter(torch.vmap(on_one, randomness="same")(*(x.stacked for x in own.values())))
        if _torch_private.schema(op).is_mutable and op.name().partition(".")[0].endswith("_"):
            return None if returned[0] is None else args[0]
        rows = _rows_of(leaves)
        return _torch_private.tree_map_only(Tensor, lambda _: LocalTensor(next(results), rows), returned[0])


def _rows_of(arguments: object) -> Placement:
    found = {x.rows for x in _torch_private.tree_leaves(arguments) if isinstance(x, LocalTensor)}
    if len(found) > 1:
        raise ValueError("Manually sharded tensors of different meshes cannot meet")
    return found.pop()


def _shared_if_trained(x: Tensor, rows: Placement) -> Tensor:
    return _local(_stacked(x, rows), rows) if not isinstance(x, LocalTensor) and x.requires_grad else x


def _local(stacked: Tensor, rows: Placement) -> Tensor:
    return apply_linear(stacked, lambda x: LocalTensor(x.clone(), rows), lambda local: _own_copy(local, rows))


def _stacked(x: Tensor, rows: Placement) -> Tensor:
    """A plain tensor is the same on each device."""
    if not isinstance(x, LocalTensor):
        return x.expand(len(rows.devices), *x.shape)
    with _torch_private.without_subclass_overrides():
        return apply_linear(x, lambda local: _own_copy(local, rows), lambda grad: LocalTensor(grad.clone(), rows))


def _own_copy(x: Tensor, rows: Placement) -> Tensor:
    return (x.stacked if isinstance(x, LocalTensor) else _stacked(x, rows)).clone()


def _mapped(function: Callable[..., Any], rows: Placement, inputs: PartitionSpec, outputs: PartitionSpec) -> Any:
    return jax.shard_map(function, mesh=rows.abstract_mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def _call_jax_on_each_device(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any] | None = None, name: str | None = None
) -> Any:
    """XLA cannot divide a Pallas kernel by itself, as it does other ops."""
    rows = _rows_of((args, kwargs))

    def on_stacks(*given: object) -> object:
        leaves, structure = jax.tree.flatten(given)
        arrays = {at: x for at, x in enumerate(leaves) if isinstance(x, jax.Array)}

        def on_one(shards: dict[int, jax.Array]) -> object:
            own = [shards[at][0] if at in shards else x for at, x in enumerate(leaves)]
            own_args, own_kwargs = jax.tree.unflatten(structure, own)
            return jax.tree.map(lambda y: y[None], function(*own_args, **own_kwargs))

        return _mapped(on_one, rows, rows.partition_spec, rows.partition_spec)(arrays)

    stacks = _torch_private.tree_map_only(Tensor, lambda x: _stacked(x, rows), (tuple(args), kwargs or {}))
    results = call_jax(on_stacks, stacks, name=name or getattr(function, "__name__", None))
    return _torch_private.tree_map_only(Tensor, lambda x: _local(x, rows), results)


def _rows_for(placement: Placement) -> Placement:
    return Placement(placement.devices, placement.factors, (tuple(range(len(placement.factors))),))


def _mesh_or_global(given: Mesh | None) -> Mesh:
    if (found := given or mesh.get_global_mesh()) is None:
        raise ValueError("Manual sharding needs a mesh. Pass one, or call set_global_mesh.")
    return found


def enable_manual_sharding(t: Tensor, partition_spec: mesh.PartitionSpec, *, mesh: Mesh | None = None) -> Tensor:
    """A tensor of one shard's shape, on whose own shard each device then works. `mesh` defaults to the global one."""
    if isinstance(t, LocalTensor):
        raise ValueError("This tensor is sharded manually already")
    on = _mesh_or_global(mesh)
    placement = tensors.placement_for(t, on, partition_spec)
    if placement.buffer_shape(t.shape) != tuple(t.shape):
        raise ValueError(
            f"Manual sharding needs even shards, but {list(t.shape)} is divided by {list(placement.tiles)}"
        )
    rows = _rows_for(placement)

    def stack(whole: jax.Array) -> object:
        return _mapped(lambda shard: shard[None], rows, placement.partition_spec, rows.partition_spec)(whole)

    with jax.enable_x64(True):
        return _local(call_jax(stack, [tensors.hint_sharding(t.clone(), on, partition_spec)]), rows)


def disable_manual_sharding(
    t: Tensor, partition_spec: mesh.PartitionSpec, full_shape: Sequence[int], *, mesh: Mesh | None = None
) -> Tensor:
    """The tensor whose shards the devices have. They must be equal along the axes that the spec does not name."""
    on = _mesh_or_global(mesh)
    placement = tensors.placement_for(t, on, partition_spec)
    if (shape := [size * count for size, count in zip(t.shape, placement.tiles)]) != list(full_shape):
        raise ValueError(f"Shards of shape {list(t.shape)} make a tensor of shape {shape}, not {list(full_shape)}")
    rows = _rows_for(placement)
    if isinstance(t, LocalTensor) and t.rows != rows:
        raise ValueError("This tensor was sharded manually on another mesh")

    def join(stacked: jax.Array) -> object:
        return _mapped(lambda row: row[0], rows, rows.partition_spec, placement.partition_spec)(stacked)

    with jax.enable_x64(True):
        return tensors.mark_sharding(call_jax(join, [_stacked(t, rows)]), on, partition_spec)

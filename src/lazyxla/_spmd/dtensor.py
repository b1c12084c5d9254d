"""What DTensor's `distribute_tensor` and `distribute_module` call for a mesh on the xla device."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lazyxla._spmd.mesh import Mesh
from lazyxla._spmd.tensors import mark_sharding


def distribute_tensor(tensor: Tensor, device_mesh: DeviceMesh, placements: Sequence[Any] | None = None) -> Tensor:
    """Moves the tensor to the device, and marks it with a `Shard` or a `Replicate` for each axis of the mesh."""
    mesh = Mesh(device_mesh.mesh.tolist(), device_mesh.mesh.shape, device_mesh.mesh_dim_names)
    if placements is not None and len(placements) != len(mesh.mesh_shape):
        raise ValueError(f"A mesh of shape {mesh.mesh_shape} needs a placement for each axis, but got {placements}")
    spec: list[tuple[int, ...]] = [()] * tensor.dim()
    for axis, placement in enumerate(placements or ()):
        if placement.is_shard() and -tensor.dim() <= placement.dim < tensor.dim():
            spec[placement.dim] += (axis,)
        elif not placement.is_replicate():
            raise ValueError(f"A tensor of shape {list(tensor.shape)} cannot be distributed as {placement!r}")
    moved = tensor.detach().to("xla").requires_grad_(tensor.requires_grad) if tensor.is_cpu else tensor
    return mark_sharding(moved, mesh, spec)


def distribute_module(
    module: nn.Module,
    device_mesh: Any = None,
    partition_fn: Callable[[str, nn.Module, Any], None] | None = None,
    input_fn: Callable[[nn.Module, Any, Any], Any] | None = None,
    output_fn: Callable[[nn.Module, Any, Any], Any] | None = None,
) -> nn.Module:
    """Moves the module to the device. Parameters that `partition_fn` leaves alone are replicated."""
    module.to("xla")
    if partition_fn is not None:
        for name, part in list(module.named_modules()):
            partition_fn(name, part, device_mesh)
    if input_fn is not None:
        module.register_forward_pre_hook(lambda owner, inputs: input_fn(owner, inputs, device_mesh))
    if output_fn is not None:
        module.register_forward_hook(lambda owner, _, outputs: output_fn(owner, outputs, device_mesh))
    return module

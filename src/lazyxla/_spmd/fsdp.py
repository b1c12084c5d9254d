"""Fully sharded data parallelism, as marks for the partitioner."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lazyxla._containers import map_tensors
from lazyxla._spmd.mesh import Mesh, get_global_mesh
from lazyxla._spmd.tensors import mark_sharding, sharding_text
from lazyxla._wrapping import wrap_children


class FullyShardedDataParallel(nn.Module):
    """Moves the module to the device with each parameter's largest dimension divided along the mesh's "fsdp" axis.

    Parameters that are already marked keep their marks. Shard the batch along the same axis.

    Args:
        shard_output: `function(output, mesh)` marks the result. By default each tensor in it is divided by rows.
        auto_wrap_policy: `policy(module, recurse, unwrapped_params)` says which inner modules to wrap as well.
        auto_wrapper_callable: `callable(module, **options)` wraps each of those, in place of this class.
        extra_data_axis: another axis of the mesh that divides the batch, and along which parameters are replicated.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        mesh: Mesh | None = None,
        shard_output: Callable[[Any, Mesh], None] | None = None,
        auto_wrap_policy: Callable[..., bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        extra_data_axis: str | None = None,
    ) -> None:
        super().__init__()
        mesh = mesh or get_global_mesh()
        batch_axes = ("fsdp",) if extra_data_axis is None else (extra_data_axis, "fsdp")
        if mesh is None or not set(batch_axes) <= set(mesh.axis_names or ()):
            raise ValueError(f"This needs a mesh, or a global one, with axes named {batch_axes}, but got {mesh}")
        if auto_wrap_policy is not None:
            wrap = auto_wrapper_callable or type(self)
            options: dict[str, Any] = {"mesh": mesh, "extra_data_axis": extra_data_axis}
            wrap_children(module, auto_wrap_policy, lambda child: wrap(child, **options), FullyShardedDataParallel)
        for parameter in module.parameters():
            # One at a time, so that no device ever holds more than one whole parameter.
            parameter.data = parameter.data.to("xla")
            if parameter.dim() and not sharding_text(parameter):
                largest = parameter.shape.index(max(parameter.shape))
                mark_sharding(parameter, mesh, ["fsdp" if dim == largest else None for dim in range(parameter.dim())])
        self._orig_module = module.to("xla")
        self._mesh, self._shard_output, self._batch_axes = mesh, shard_output, batch_axes

    @property
    def module(self) -> nn.Module:
        return self._orig_module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self._orig_module(*args, **kwargs)
        if self._shard_output is not None:
            self._shard_output(output, self._mesh)
        else:
            map_tensors(output, self._shard_rows)
        return output

    def _shard_rows(self, tensor: Tensor) -> Tensor:
        if tensor.dim() and not tensor.is_cpu and not isinstance(tensor, nn.Parameter):
            mark_sharding(tensor, self._mesh, [self._batch_axes, *[None] * (tensor.dim() - 1)])
        return tensor

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("_orig_module"), name)

    def __getitem__(self, key: Any) -> Any:
        return self._orig_module[key]  # type: ignore[index]

"""Fully sharded data parallelism, as marks for the partitioner."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from lazyxla._containers import tensors_in
from lazyxla._spmd.mesh import Mesh, get_global_mesh
from lazyxla._spmd.tensors import mark_sharding, sharding_text
from lazyxla._wrapping import Wrapper, WrapPolicy, wrap_children


class FullyShardedDataParallel(Wrapper):
    """Moves the module to the device with each parameter's largest dimension divided along the mesh's "fsdp" axis.

    Parameters that are already marked keep their marks. Shard the batch along the same axis.

    Args:
        shard_output: `function(output, mesh)` marks the result. By default each tensor in it is divided by rows.
        auto_wrap_policy: `policy(module, recurse, unwrapped_params)` says which inner modules to wrap as well.
        auto_wrapper_callable: `callable(module, **options)` wraps each of those, in place of this class.
        extra_data_axis: another axis of the mesh that divides the batch, and along which parameters are replicated.
    """

    _inner_name = "_orig_module"

    def __init__(
        self,
        module: nn.Module,
        *,
        mesh: Mesh | None = None,
        shard_output: Callable[[Any, Mesh], None] | None = None,
        auto_wrap_policy: WrapPolicy | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        extra_data_axis: str | None = None,
    ) -> None:
        super().__init__()
        mesh = mesh or get_global_mesh()
        batch_axes = ("fsdp",) if extra_data_axis is None else (extra_data_axis, "fsdp")
        if mesh is None or not set(batch_axes) <= set(mesh.axis_names or ()):
            raise ValueError(f"This needs a mesh, or a global one, with axes named {batch_axes}, but got {mesh}")
        if auto_wrap_policy is not None:
            wrap = functools.partial(auto_wrapper_callable or type(self), mesh=mesh, extra_data_axis=extra_data_axis)
            wrap_children(module, auto_wrap_policy, wrap, FullyShardedDataParallel)
        for parameter in module.parameters():
            # One at a time, so that no device ever holds more than one whole parameter.
            parameter.data = parameter.data.to("xla")
            if parameter.dim() and not sharding_text(parameter):
                largest = parameter.shape.index(max(parameter.shape))
                mark_sharding(parameter, mesh, ["fsdp" if dim == largest else None for dim in range(parameter.dim())])
        self._orig_module = module.to("xla")
        self._mesh, self._shard_output, self._batch_axes = mesh, shard_output, batch_axes

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the inner module, and marks its result."""
        output = self._orig_module(*args, **kwargs)
        if self._shard_output is not None:
            self._shard_output(output, self._mesh)
            return output
        for x in tensors_in(output):
            if x.dim() and not x.is_cpu and not isinstance(x, nn.Parameter):
                mark_sharding(x, self._mesh, [self._batch_axes, *[None] * (x.dim() - 1)])
        return output

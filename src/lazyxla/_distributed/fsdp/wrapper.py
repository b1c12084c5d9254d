"""The module that wraps a model, or a part of one, for fully sharded training."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lazyxla import _torch_private
from lazyxla._containers import map_tensors, tensors_in
from lazyxla._distributed import groups, sharding
from lazyxla._distributed.fsdp import checkpoints
from lazyxla._distributed.fsdp.unit import Gathered, Original, Unit, make_shard
from lazyxla._distributed.groups import Groups
from lazyxla._frontend import steps, storage
from lazyxla._wrapping import Wrapper, WrapPolicy, unwrapped, wrap_children


class FullyShardedDataParallel(Wrapper):
    """Keeps one part of each parameter on each rank, and the whole only while the module computes.

    Every rank must build the same model. Make the optimizer after wrapping, and call its `step` directly: the
    gradients are already averaged. Parameters of modules that are wrapped inside this one are left to them.

    Args:
        reshard_after_forward: free the whole parameters after the forward pass, and gather them again for backward.
        flatten_parameters: hold all the parts as one flat parameter, rather than each under its own name.
        disable_reshard_on_root: keep the outermost wrapper's parameters, which backward needs first.
        compute_dtype: the dtype of the gathered parameters and of floating-point inputs. The parts keep theirs.
        buffer_dtype: the dtype of floating-point buffers, by default `compute_dtype`.
        fp32_reduce_scatter: average the gradients in float32 rather than in `compute_dtype`.
        sharding_groups: the groups within which to shard and average.
        shard_param_on_dim_0: split along the first dimension, so that a part keeps its other dimensions.
        auto_wrap_policy: `policy(module, recurse, unwrapped_params)` says which inner modules to wrap as well.
        auto_wrapper_callable: `callable(module, **options)` wraps each of those, in place of this class.
        param_init_fn: gives values to a module that has parameters on the meta device, just before it is sharded.
    """

    _inner_name = "_fsdp_wrapped_module"

    def __init__(
        self,
        module: nn.Module,
        reshard_after_forward: bool = True,
        flatten_parameters: bool = False,
        *,
        disable_reshard_on_root: bool = True,
        compute_dtype: torch.dtype | None = None,
        buffer_dtype: torch.dtype | None = None,
        fp32_reduce_scatter: bool = False,
        sharding_groups: Groups = None,
        shard_param_on_dim_0: bool = False,
        auto_wrap_policy: WrapPolicy | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        param_init_fn: Callable[[nn.Module], None] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(module, FullyShardedDataParallel):
            raise ValueError("This module is already wrapped in FSDP")
        if compute_dtype is not None and not compute_dtype.is_floating_point:
            raise ValueError(f"compute_dtype must be a floating-point dtype, but got {compute_dtype}")
        if auto_wrap_policy is not None:
            wrap = functools.partial(
                auto_wrapper_callable or type(self),
                reshard_after_forward=reshard_after_forward,
                flatten_parameters=flatten_parameters,
                disable_reshard_on_root=disable_reshard_on_root,
                compute_dtype=compute_dtype,
                buffer_dtype=buffer_dtype,
                fp32_reduce_scatter=fp32_reduce_scatter,
                sharding_groups=sharding_groups,
                shard_param_on_dim_0=shard_param_on_dim_0,
                param_init_fn=param_init_fn,
            )
            wrap_children(module, auto_wrap_policy, wrap, FullyShardedDataParallel)
        if param_init_fn is not None and any(parameter.is_meta for parameter in module.parameters()):
            param_init_fn(module)
        self._fsdp_wrapped_module = module
        self._reshards, self._reshards_as_root = reshard_after_forward, not disable_reshard_on_root
        self._is_root = True
        for inner in _wrappers(module):
            inner._is_root = False

        group = groups.resolve(sharding_groups)
        buckets: dict[object, dict[nn.Parameter, Original]] = {}
        for parameter, original in _originals(module).items():
            key = (parameter.dtype, parameter.requires_grad) if flatten_parameters else id(parameter)
            buckets.setdefault(key, {})[parameter] = original
        shards = [make_shard(found, group, flatten_parameters, shard_param_on_dim_0) for found in buckets.values()]
        for index, shard in enumerate(shards if flatten_parameters else ()):
            self.register_parameter(f"flat_param_{index}", shard.parameter)
        self._unit = Unit(shards, group, compute_dtype, torch.float32 if fp32_reduce_scatter else None)
        _move_buffers(module, buffer_dtype or compute_dtype)
        # Until the parts are computed, they keep the whole parameters alive.
        steps.sync()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Gathers the whole parameters, and calls the inner module."""
        unit, dtype = self._unit, self._unit.compute_dtype
        if dtype is not None:
            args, kwargs = map_tensors((args, kwargs), lambda x: x.to(dtype) if x.is_floating_point() else x)
        if not unit.shards:
            return self.module(*args, **kwargs)
        gathered = Gathered(unit, _device_tensors((args, kwargs))[:1])
        unit.show(gathered.full)
        try:
            result = self.module(*args, **kwargs)
        finally:
            unit.show(None)
        outputs = _device_tensors(result)
        storages = {id(x.untyped_storage()) for x in gathered.full}
        is_returned = any(id(x.untyped_storage()) in storages for x in outputs)
        outputs = [x for x in outputs if x.grad_fn is not None]
        # When checkpointing repeats this call, its results get no gradient, and the backward pass is next anyway.
        if outputs and not is_returned and not _torch_private.is_in_backward():
            for x in outputs:
                x.register_hook(gathered.before_backward)
            if self._reshards and (self._reshards_as_root or not self._is_root):
                gathered.free()
        return result

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """In this block each rank keeps whole gradients to itself. The next backward pass after it averages them."""
        before = {wrapper._unit: wrapper._unit.reduces for wrapper in _wrappers(self)}
        for unit in before:
            unit.reduces = False
        try:
            yield
        finally:
            for unit, reduces in before.items():
                unit.reduces = reduces

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0, groups: Groups = None) -> Tensor:
        """Clips by the norm of the whole model's gradient, which it returns. Every rank must call it."""
        return sharding.clip_shards_(self.parameters(), max_norm, float(norm_type), groups or self._unit.group)

    def get_shard_metadata(self) -> dict[str, Any]:
        """What `consolidate_checkpoints` needs beside this rank's `state_dict`."""
        paths: dict[nn.Module, list[str]] = {}
        for path, module in self.named_modules(remove_duplicate=False):
            paths.setdefault(module, []).append(f"{path}." if path else "")
        keys: dict[Tensor, list[str]] = {}
        for key, parameter in self.named_parameters(remove_duplicate=False):
            keys.setdefault(parameter, []).append(key)
        infix = f"{self._inner_name}."

        def describe(original: Original) -> dict[str, object]:
            names = [path + name for module, name in original.places for path in paths[module]]
            return {"names": [name.replace(infix, "") for name in names], "shape": list(original.shape)}

        shards = [
            {"keys": keys[shard.parameter], "parameters": list(map(describe, shard.originals))}
            for wrapper in _wrappers(self)
            for shard in wrapper._unit.shards
        ]
        return checkpoints.metadata(self._unit.group, shards, infix)


def _wrappers(module: nn.Module) -> list[FullyShardedDataParallel]:
    return [inner for inner in module.modules() if isinstance(inner, FullyShardedDataParallel)]


def _device_tensors(data: object) -> list[Tensor]:
    return list(filter(storage.is_xla, tensors_in(data)))


def _originals(module: nn.Module) -> dict[nn.Parameter, Original]:
    """The parameters that no inner wrapper has taken. Marks them as taken."""
    found: dict[nn.Parameter, Original] = {}
    for owner in dict.fromkeys(unwrapped(module, FullyShardedDataParallel)):
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
            if getattr(parameter, "_is_sharded", False):
                raise ValueError(
                    f"{type(owner).__name__}.{name} is tied to a parameter that another FSDP wrapper has sharded. "
                    "Put both in one wrapper."
                )
            if parameter.is_meta:
                raise ValueError(f"{type(owner).__name__}.{name} is on the meta device. Pass a param_init_fn.")
            found.setdefault(parameter, Original(tuple(parameter.shape), [])).places.append((owner, name))
    for parameter in found:
        parameter._is_sharded = True  # type: ignore[attr-defined]
    return found


def _move_buffers(module: nn.Module, dtype: torch.dtype | None) -> None:
    for owner in unwrapped(module, FullyShardedDataParallel):
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, buffer.to("xla", dtype if buffer.is_floating_point() else None))

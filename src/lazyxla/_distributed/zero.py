"""An optimizer whose state is split among the ranks."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lazyxla._distributed import groups, sharding
from lazyxla._distributed.groups import Groups

FORMAT_VERSION = 1


class ZeroRedundancyOptimizer(torch.optim.Optimizer):
    """Averages the gradients, updates this rank's part of each parameter, and gathers the parts.

    `optimizer_class` must treat each element alone, as SGD and Adam do. `step` does the averaging, so call it
    directly rather than through `optimizer_step`.

    Args:
        optimizer_dtype: the dtype of the parts and their state. By default float32, or float64 for such parameters.
        grad_clipping: whether to clip the averaged gradients' norm to `max_norm`, which is 1 by default.
        pin_layout: cannot matter, because each collective works on a flat row.
        sharding_groups: the groups within which to split and average.
        grad_norm_groups: the groups over which the norm is taken, if not those.
        lazy_init: take the parts only at `init_zero`, so that the parameters can be moved or loaded first.
        bucket_cap_mb_all_gather: the most megabytes of parts to gather in one collective. With 0, the small parts go
            together and each large one alone.
        bucket_cap_mb_reduce_scatter: the same, for the gradients.
        use_grad_acc_hook: add the gradients of several backward passes up in the parts' dtype. They are then kept in
            place of `grad` until the next `step` or `zero_grad`.
        save_master_weights: have `state_dict` give the parts under `sharded_master_weights` too, by their parameters'
            numbers. They are always saved and restored.
        higher_cc_precision: average the gradients in the parts' dtype, rather than in their own.
    """

    #: The `optimizer_class` that updates the parts. The first group of parameters makes it.
    base_optimizer: Any = None

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: type[torch.optim.Optimizer],
        optimizer_dtype: torch.dtype | None = None,
        grad_clipping: bool = True,
        max_norm: float | None = None,
        pin_layout: bool = True,
        sharding_groups: Groups = None,
        grad_norm_groups: Groups = None,
        lazy_init: bool = False,
        bucket_cap_mb_all_gather: float = 0,
        bucket_cap_mb_reduce_scatter: float = 0,
        use_grad_acc_hook: bool = False,
        save_master_weights: bool = False,
        higher_cc_precision: bool = True,
        **defaults: Any,
    ) -> None:
        if max_norm is not None and not grad_clipping:
            raise ValueError("max_norm needs grad_clipping=True")
        self._group, self._dtype = groups.resolve(sharding_groups), optimizer_dtype
        self._max_norm = (1.0 if max_norm is None else max_norm) if grad_clipping else None
        self._norm_groups = grad_norm_groups or self._group
        self._shards: dict[Tensor, Tensor] = {}
        self._make_base: Callable[..., torch.optim.Optimizer] = functools.partial(optimizer_class, **defaults)
        self._gather_cap, self._scatter_cap = bucket_cap_mb_all_gather, bucket_cap_mb_reduce_scatter
        self._accumulates, self._names_master_weights = use_grad_acc_hook, save_master_weights
        self._averages_precisely = higher_cc_precision
        #: The gradients that the hooks have added up.
        self._sums: dict[Tensor, Tensor] = {}
        super().__init__(params, defaults)
        if not lazy_init:
            self.init_zero()

    def init_zero(self) -> None:
        """Takes this rank's part of each parameter. Under `lazy_init`, call it before the first backward pass."""
        for group in self.param_groups if self.base_optimizer is None else ():
            self._shard(group)
        self.defaults = self.base_optimizer.defaults

    def _require_parts(self) -> None:
        if self.base_optimizer is None:
            raise RuntimeError("This optimizer was made with lazy_init=True. Call init_zero() first.")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, which must be on the xla device, and keeps this rank's part of each."""
        super().add_param_group(param_group)
        if self.base_optimizer is not None:
            self._shard(self.param_groups[-1])

    def _shard(self, added: dict[str, Any]) -> None:
        for parameter in added["params"]:
            if parameter.device.type != "xla":
                raise ValueError(f"The parameters must be on the xla device, but one is on {parameter.device}")
            dtype = self._dtype or torch.promote_types(parameter.dtype, torch.float32)
            self._shards[parameter] = self._own_part(parameter).to(dtype)
            if self._accumulates and parameter.requires_grad:
                hook = parameter.register_post_accumulate_grad_hook(functools.partial(_add_up, self._sums, dtype))
                weakref.finalize(self, hook.remove)
        sharded = _options(added) | {"params": [self._shards[parameter] for parameter in added["params"]]}
        if self.base_optimizer is None:
            self.base_optimizer = self._make_base([sharded])
        else:
            self.base_optimizer.add_param_group(sharded)
        added.update(_options(self.base_optimizer.param_groups[-1]))

    def _own_part(self, x: Tensor) -> Tensor:
        return sharding.own_row([x], self._group, sharding.share_of(x.numel(), self._group.size))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Averages the gradients, and updates the parameters. Every rank must call it."""
        self._require_parts()
        with torch.enable_grad():
            loss = closure() if closure else None
        if grads := self._take_gradients():
            self._update(grads)
        return loss

    def _take_gradients(self) -> dict[Tensor, Tensor]:
        grads = {parameter: self._sums.pop(parameter, parameter.grad) for parameter in self._shards}
        return {parameter: grad for parameter, grad in grads.items() if grad is not None}

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also forgets what `use_grad_acc_hook` has added up."""
        self._sums.clear()
        super().zero_grad(set_to_none)

    @torch.no_grad()
    def _update(self, grads: dict[Tensor, Tensor]) -> None:
        active = {parameter: self._shards[parameter] for parameter in grads}
        sent = {p: grads[p].to(x.dtype if self._averages_precisely else p.dtype) for p, x in active.items()}
        rows = [sharding.as_rows([sent[p]], self._group.size, len(x)) for p, x in active.items()]
        for (parameter, shard), grad in zip(
            active.items(), sharding.average_rows(rows, self._group, self._scatter_cap)
        ):
            # A part keeps its extra precision unless something else has changed the parameter.
            current = self._own_part(parameter)
            shard.copy_(torch.where(shard.to(current.dtype) == current, shard, current))
            shard.grad = grad.to(shard.dtype)
        if self._max_norm is not None:
            sharding.clip_shards_(active.values(), self._max_norm, 2.0, self._norm_groups)
        _copy_options(self, self.base_optimizer)
        self.base_optimizer.step()
        self.base_optimizer.zero_grad()
        parts = [shard.to(parameter.dtype) for parameter, shard in active.items()]
        for parameter, gathered in zip(active, sharding.gather_rows(parts, self._group, cap_mb=self._gather_cap)):
            parameter.copy_(sharding.from_rows(gathered, [parameter.shape])[0])

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the state."""
        self._require_parts()
        _copy_options(self, self.base_optimizer)
        shard = sharding.header(FORMAT_VERSION, self._group)
        state: dict[str, Any] = self.base_optimizer.state_dict()
        if self._names_master_weights:
            state["sharded_master_weights"] = dict(enumerate(self._shards.values()))
        return state | {"shard": shard, "shard_values": list(self._shards.values())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads what `state_dict` gave on the same rank, among as many ranks."""
        self._require_parts()
        shard = state_dict.get("shard", {})
        if shard.get("format_version") != FORMAT_VERSION:
            raise ValueError(f"Expected a ZeRO state of format {FORMAT_VERSION}, but got {shard.get('format_version')}")
        if (shard["rank"], shard["world_size"]) != (self._group.position, self._group.size):
            raise ValueError(
                f"This state is that of rank {shard['rank']} of {shard['world_size']}, "
                f"but this is rank {self._group.position} of {self._group.size}"
            )
        self.base_optimizer.load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        for part, saved in zip(self._shards.values(), state_dict["shard_values"], strict=True):
            part.copy_(saved)
        _copy_options(self.base_optimizer, self)


def _add_up(sums: dict[Tensor, Tensor], dtype: torch.dtype, parameter: Tensor) -> None:
    if parameter.grad is not None:
        grad, parameter.grad = parameter.grad.to(dtype), None
        sums[parameter] = sums[parameter] + grad if parameter in sums else grad


def _copy_options(source: torch.optim.Optimizer, target: torch.optim.Optimizer) -> None:
    """Schedulers change the groups of the outer optimizer, and the step uses those of the base optimizer."""
    for source_group, target_group in zip(source.param_groups, target.param_groups):
        target_group.update(_options(source_group))


def _options(param_group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in param_group.items() if key not in ("params", "param_names")}

"""PyTorch/XLA's `xm`.

`pin_layout`, `channel_id` and `use_global_device_ids` cannot matter: each collective works on a flat row, in
one order, and ranks are global.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TextIO, TypeVar

import torch

import lazyxla
import torch_xla
from lazyxla import distributed
from lazyxla._backend import dumps
from lazyxla._containers import Data
from lazyxla._diagnostics.rate import RateTracker as RateTracker
from lazyxla._distributed import buckets, messages, replication
from lazyxla._distributed.groups import Groups, resolve
from lazyxla._engine.engine import engine
from lazyxla._frontend import device_index, device_module, host, inspection
from lazyxla._frontend.device_index import DeviceLike
from lazyxla._frontend.files import File
from lazyxla._spmd import inputs as batches
from torch_xla import _left_out, runtime

_Tensors = TypeVar("_Tensors", torch.Tensor, list[torch.Tensor])
_Reduced = TypeVar("_Reduced")

REDUCE_SUM, REDUCE_MUL, REDUCE_AND, REDUCE_OR, REDUCE_MIN, REDUCE_MAX = "sum", "mul", "and", "or", "min", "max"

mark_step = torch_xla.sync
add_step_closure = lazyxla.after_step
get_local_ordinal = distributed.local_rank
broadcast_master_param = distributed.broadcast_parameters
optimization_barrier_ = lazyxla.optimization_barrier_
unlazy = host.compute
__getattr__ = _left_out.attributes_of(__name__)
_fetch_gradients = replication.gradients_of


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    """This process's device. `devkind`, if given, must be the platform's name."""
    if devkind is not None and devkind.upper() != runtime.device_type():
        raise RuntimeError(f"There is no {devkind} device: PJRT_DEVICE is {runtime.device_type()}")
    return lazyxla.device(n)


def get_xla_supported_devices(max_devices: int | None = None) -> list[str]:
    """The names of this process's devices: `["xla:0"]`."""
    return [str(device) for device in torch_xla.devices()][:max_devices]


def xla_device_hw(device: DeviceLike) -> str:
    """The device's platform, such as "CPU" or "TPU", as `PJRT_DEVICE` spells it."""
    device_index.check(device)
    return runtime.device_type()


def xla_real_devices(devices: Sequence[DeviceLike] | None = None) -> list[str]:
    """Each device by its platform and rank, such as `["CPU:1"]`."""
    for device in devices or ():
        device_index.check(device)
    return torch_xla.real_devices() * (1 if devices is None else len(devices))


def xla_device_kind(device: DeviceLike = None) -> str:
    """The make of the device's chip, such as "TPU v4", or "cpu"."""
    return device_module.get_device_name(device)


def xla_replication_devices(local_devices: Sequence[DeviceLike] | None = None) -> list[str]:
    """Every rank's device, such as `["CPU:0", "CPU:1"]`."""
    for device in local_devices or ():
        device_index.check(device)
    return [f"{runtime.device_type()}:{rank}" for rank in range(distributed.world_size())]


def is_xla_tensor(tensor: torch.Tensor) -> bool:
    """Whether the tensor is on the xla device."""
    return tensor.device.type == "xla"


def wait_device_ops(devices: Sequence[DeviceLike] = ()) -> None:
    """Waits for the programs that have been launched. Launches nothing, so call `torch_xla.sync` first."""
    for device in devices:
        device_index.check(device)
    lazyxla.wait()


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: dict[str, Any] | None = None,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    """Averages the gradients over the ranks, and steps the optimizer. With `barrier`, also ends the step."""
    loss = distributed.optimizer_step(optimizer, groups, **(optimizer_args or {}))
    if barrier:
        lazyxla.sync()
    return loss


def reduce_gradients(optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True) -> None:
    """Averages the optimizer's gradients over the ranks."""
    distributed.reduce_gradients(optimizer, groups)


def save(data: object, file_or_path: File, master_only: bool = True, global_master: bool = False) -> None:
    """`lazyxla.save`, by default only on each host's first rank. Call it on every rank."""
    if not master_only or is_master_ordinal(local=not global_master):
        lazyxla.save(data, file_or_path)
    else:
        engine.ranks.flush()


def is_master_ordinal(local: bool = True) -> bool:
    """Whether this is the first rank of its host, or with `local=False` of the whole job."""
    return (distributed.local_rank() if local else distributed.rank()) == 0


def master_print(*args: object, fd: TextIO | None = None, local: bool = False, flush: bool = False) -> None:
    """Prints only on rank 0, or with `local` on each host's first rank."""
    if is_master_ordinal(local):
        print(*args, file=fd, flush=flush)


def set_replication(device: DeviceLike, devices: Sequence[DeviceLike]) -> None:
    """The replicas are always the ranks, so this only checks that `devices` are as many."""
    device_index.check(device)
    if len(devices) > 1 and len(devices) != distributed.world_size():
        raise ValueError(f"The replicas are the {distributed.world_size()} ranks, but got {len(devices)} devices")


def rendezvous(tag: str, payload: bytes | str = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    """Waits until all ranks, or all of `replicas`, reach the same tag, and returns the payload of each."""
    return list(distributed.rendezvous(tag, payload.encode() if isinstance(payload, str) else payload, replicas))


def xla_rendezvous(payload: bytes = b"", ordinals: Sequence[int] | None = None, tag: str | None = None) -> list[bytes]:
    """`rendezvous`, with its arguments in another order."""
    return rendezvous(tag or "", payload, ordinals or ())


def mesh_reduce(tag: str, data: Data, reduce_fn: Callable[[list[Data]], _Reduced]) -> _Reduced:
    """`reduce_fn` of the list of every rank's `data`, with its tensors on the CPU. Waits for the other ranks."""
    return reduce_fn(distributed.all_gather_object(lazyxla.to_cpu(data), tag))


def all_reduce(
    reduce_type: str, inputs: _Tensors, scale: float = 1.0, groups: Groups = None, pin_layout: bool = True
) -> _Tensors:
    """The reduction over the ranks, times `scale`: a new tensor for a tensor, and in place for a list."""
    if isinstance(inputs, torch.Tensor):
        return distributed.all_reduce(inputs, reduce_type, scale, groups)
    distributed.all_reduce_(inputs, reduce_type, scale, groups)
    return inputs


def _each(run: Callable[[torch.Tensor], torch.Tensor], value: _Tensors, output: _Tensors | None) -> _Tensors:
    """Applies a collective to a tensor or to each of a list, and copies the results to `output` if there is one."""
    if not isinstance(value, torch.Tensor):
        outputs: Sequence[torch.Tensor | None] = output or [None] * len(value)
        return [_each(run, x, out) for x, out in zip(value, outputs, strict=True)]
    return _into(output, run(value))


def _into(output: torch.Tensor | None, result: torch.Tensor) -> torch.Tensor:
    if output is not None and output.shape != result.shape:
        raise ValueError(f"The output has shape {list(output.shape)}, but the result has {list(result.shape)}")
    return result if output is None else output.copy_(result)


def _check_count(name: str, count: int, groups: Groups) -> None:
    if count != resolve(groups).size:
        raise ValueError(f"{name} must be the size of the group, {resolve(groups).size}, but got {count}")


def all_gather(
    value: _Tensors,
    dim: int = 0,
    groups: Groups = None,
    output: _Tensors | None = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> _Tensors:
    """The ranks' tensors joined along `dim`, for a tensor or for each of a list. `output` gets a copy."""
    return _each(lambda x: distributed.all_gather(x, dim, groups), value, output)


def reduce_scatter(
    reduce_type: str,
    input: _Tensors,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: _Tensors | None = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> _Tensors:
    """This rank's part, along `scatter_dim`, of the reduction over the ranks, times `scale`. Takes a list too."""
    _check_count("shard_count", shard_count, groups)
    return _each(lambda x: distributed.reduce_scatter(x, reduce_type, scale, scatter_dim, groups), input, output)


def _each_into(outputs: Sequence[torch.Tensor] | None, results: list[torch.Tensor]) -> list[torch.Tensor]:
    return [_into(out, result) for out, result in zip(outputs, results, strict=True)] if outputs else results


def all_gather_bucketized(
    input_list: Sequence[torch.Tensor],
    dim: int = 0,
    groups: Groups = None,
    output: Sequence[torch.Tensor] | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> list[torch.Tensor]:
    """`all_gather` of each tensor, with one collective for up to `bucket_cap_mb` megabytes of them."""
    return _each_into(output, buckets.all_gather(input_list, dim, groups, bucket_cap_mb))


def reduce_scatter_bucketized(
    reduce_type: str,
    input_list: Sequence[torch.Tensor],
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Sequence[torch.Tensor] | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> list[torch.Tensor]:
    """`reduce_scatter` of each tensor, with one collective for up to `bucket_cap_mb` megabytes of them."""
    _check_count("shard_count", shard_count, groups)
    return _each_into(
        output, buckets.reduce_scatter(input_list, reduce_type, scale, scatter_dim, groups, bucket_cap_mb)
    )


def all_reduce_bucketized_gradients(
    gradients: Sequence[torch.Tensor],
    scale: float,
    groups: Groups = None,
    pin_layout: bool = True,
    bucket_cap_mb: float = 0,
) -> None:
    """`all_reduce` of a list's sums, with one collective for up to `bucket_cap_mb` megabytes of them."""
    buckets.all_reduce_(gradients, REDUCE_SUM, scale, groups, bucket_cap_mb)


def all_to_all(
    value: torch.Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> torch.Tensor:
    """Sends each rank its part along `split_dimension`, and joins the parts received along `concat_dimension`."""
    _check_count("split_count", split_count, groups)
    return distributed.all_to_all(value, split_dimension, concat_dimension, groups)


def collective_permute(value: torch.Tensor, pairs: Sequence[Sequence[int]]) -> torch.Tensor:
    """Sends `value` along each `(source, target)` pair. A rank that is no target gets zeros."""
    return distributed.permute(value, pairs)


def collective_broadcast(
    tensors: Sequence[torch.Tensor], root_ordinal: int = 0, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Gives the tensors the root's values. With `groups`, `root_ordinal` is the root's position in each group."""
    distributed.broadcast_(tensors, root_ordinal, groups)


def send(value: torch.Tensor, channel_id: int) -> torch.Tensor:
    """Sends `value` to the rank that calls `recv` with this channel, and returns `value`."""
    messages.send_on_channel(value, channel_id)
    return value


def recv(output: torch.Tensor, channel_id: int) -> torch.Tensor:
    """Gives `output` the next value that is sent on this channel, and returns it. A channel has one receiver."""
    messages.receive_on_channel(output, channel_id)
    return output


def do_on_ordinals(
    target: Callable[..., object], data: Sequence[object] = (), ordinals: Sequence[int] = (0,)
) -> object:
    """On the ranks in `ordinals`, `target(*data)` with the tensors on the CPU. Call it on every rank."""
    if distributed.rank() in ordinals:
        return target(*lazyxla.to_cpu(data))
    engine.ranks.flush()
    return None


class _MemoryInfo(dict[str, int]):
    """Also answers to `kb_total` and `kb_free`, the keys of PyTorch/XLA's older releases, which Lightning reads."""

    def __missing__(self, key: str) -> int:
        return {"kb_total": self["bytes_limit"], "kb_free": self["bytes_limit"] - self["bytes_used"]}[key] // 1024


def get_memory_info(device: DeviceLike = None) -> dict[str, int]:
    """The device's `bytes_used`, `bytes_limit` and `peak_bytes_used`. See `lazyxla.memory_info`."""
    device_index.check(device)
    return _MemoryInfo(lazyxla.memory_info())


def get_rng_state(device: DeviceLike = None) -> int:
    """The device's whole random state."""
    device_index.check(device)
    return lazyxla.get_rng_state()


def set_rng_state(seed: int, device: DeviceLike = None) -> None:
    """Resumes the random stream from a state that `get_rng_state` gave, or starts it from a seed."""
    device_index.check(device)
    lazyxla.set_rng_state(seed)


def fork_rng(device: DeviceLike = None, enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """A context manager that puts the device's random state back when its block ends."""
    device_index.check(device)
    return lazyxla.fork_rng() if enabled else contextlib.nullcontext()


def send_cpu_data_to_device(datas: object, device: DeviceLike, input_sharding: batches.Sharding = None) -> Any:
    """Moves the tensors in `datas` to the device. A lone tensor comes back in a list."""
    device_index.check(device)
    return batches.upload([datas] if isinstance(datas, torch.Tensor) else datas, input_sharding)


def get_stablehlo(tensors: Sequence[torch.Tensor] | None = None) -> str:
    """The program that would compute these tensors, or everything pending. Its first two arguments hold numbers."""
    return dumps.render(inspection.program_of(tensors), "stablehlo")


def get_stablehlo_bytecode(tensors: Sequence[torch.Tensor] | None = None) -> bytes:
    """The program of `get_stablehlo`, as MLIR bytecode."""
    return dumps.bytecode(inspection.program_of(tensors))


def _maybe_convert_to_cpu(data: Data, convert: bool = True) -> Data:
    return lazyxla.to_cpu(data) if convert else data

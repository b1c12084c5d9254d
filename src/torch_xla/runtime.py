"""The platform, and this process's place among the others. There is one process for each device, except under SPMD."""

import os

import lazyxla
from lazyxla import _settings, distributed, spmd
from lazyxla._backend import platform, topology
from lazyxla._distributed import launch
from lazyxla._engine.engine import engine

process_count = distributed.world_size
process_index = distributed.rank
local_ordinal = distributed.local_rank
initialize_cache = lazyxla.initialize_cache
local_device_count = launch.local_device_count
is_spmd = spmd.is_enabled


def use_spmd(auto: bool = False) -> None:
    """Makes one program span every device. Call it before the first use of the device. `auto` is refused."""
    if auto:
        raise ValueError("Automatic sharding is left out. Mark the inputs and the large weights with mark_sharding.")
    spmd.enable()


def world_size() -> int:
    """How many replicas there are. Under SPMD all processes are one."""
    return 1 if is_spmd() else process_count()


global_device_count = world_size


def global_ordinal() -> int:
    """This replica's number, from 0. Under SPMD it is always 0."""
    return 0 if is_spmd() else process_index()


def device_type() -> str:
    """What `PJRT_DEVICE` selects: "CPU", "CUDA" or "TPU"."""
    return platform.expected().upper()


def set_device_type(pjrt_device: str) -> None:
    """Sets `PJRT_DEVICE`. Once the device has been used, any other platform is refused."""
    wanted = _settings.device_type.value_for(pjrt_device)
    if platform.is_chosen() and wanted != device_type():
        raise RuntimeError(f"The xla device has been used as {device_type()}, so it cannot become {wanted}")
    os.environ[_settings.device_type.variable] = wanted


def is_bf16_supported() -> bool:
    """True on every platform."""
    return True


def local_process_count() -> int:
    """How many of the job's processes are on this host."""
    return topology.current().local_world_size


def addressable_device_count() -> int:
    """Always 1, because a process has only `xla:0`."""
    return 1


def addressable_runtime_device_count() -> int:
    """How many of the platform's devices this process drives: 1, except under SPMD."""
    return len(engine.start().devices) if is_spmd() else 1


def global_runtime_device_count() -> int:
    """How many of the platform's devices all the processes drive. Under SPMD, the size of a mesh."""
    return spmd.device_count() if is_spmd() else world_size()


def global_runtime_device_attributes() -> list[dict[str, str]]:
    """For each of the job's devices, a dict such as `{"name": "CPU:0"}`."""
    return [{"name": f"{device_type()}:{rank}"} for rank in range(global_runtime_device_count())]


def host_index() -> int:
    """This host's number among the job's hosts, from 0."""
    return topology.current().host_index


def get_master_ip() -> str:
    """The address of rank 0's host."""
    return topology.current().master_address


def get_num_cached_compilation_graph() -> int:
    """How many compiled programs are kept in memory."""
    return len(engine.programs)

"""The platform, and this process's place among the others. There is one process for each device, except under SPMD."""

import lazyxla
from lazyxla import distributed, spmd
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
    if auto:
        raise ValueError("Automatic sharding is left out. Mark the inputs and the large weights with mark_sharding.")
    spmd.enable()


def world_size() -> int:
    """How many replicas there are. Under SPMD all processes are one."""
    return 1 if is_spmd() else process_count()


def global_ordinal() -> int:
    return 0 if is_spmd() else process_index()


def device_type() -> str:
    return platform.expected().upper()


def local_process_count() -> int:
    return topology.current().local_world_size


def addressable_device_count() -> int:
    return 1


def addressable_runtime_device_count() -> int:
    return len(platform.current().devices) if is_spmd() else 1


def global_device_count() -> int:
    return world_size()


def global_runtime_device_count() -> int:
    return spmd.device_count() if is_spmd() else world_size()


def global_runtime_device_attributes() -> list[dict[str, str]]:
    return [{"name": f"{device_type()}:{rank}"} for rank in range(global_runtime_device_count())]


def host_index() -> int:
    return topology.current().host_index


def get_master_ip() -> str:
    return topology.current().master_address


def get_num_cached_compilation_graph() -> int:
    return len(engine.programs)

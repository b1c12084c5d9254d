"""The platform, and this process's place among the others. There is one process for each device."""

import lazyxla
from lazyxla import _settings, distributed
from lazyxla._distributed import launch
from lazyxla._runtime import cache, topology

world_size = process_count = distributed.world_size
global_ordinal = process_index = distributed.rank
local_ordinal = distributed.local_rank
initialize_cache = lazyxla.initialize_cache
local_device_count = launch.local_device_count


def device_type() -> str:
    return _settings.device_type.get()


def local_process_count() -> int:
    return topology.current().local_world_size


def addressable_device_count() -> int:
    return 1


addressable_runtime_device_count = addressable_device_count


def global_device_count() -> int:
    return world_size()


global_runtime_device_count = global_device_count


def global_runtime_device_attributes() -> list[dict[str, str]]:
    return [{"name": f"{device_type()}:{rank}"} for rank in range(world_size())]


def host_index() -> int:
    return topology.current().host_index


def get_master_ip() -> str:
    return topology.current().master_address


def is_spmd() -> bool:
    return False


def get_num_cached_compilation_graph() -> int:
    return cache.size()

"""The platform, and this process's place among the others."""

from lazyxla import _settings
from lazyxla._runtime import cache


def device_type() -> str:
    return _settings.device_type.get()


def world_size() -> int:
    return 1


def global_ordinal() -> int:
    return 0


def get_num_cached_compilation_graph() -> int:
    return cache.size()

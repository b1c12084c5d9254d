"""The XLA platform of this process, started on first use so that a process can still fork before then."""

import functools
import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from lazyxla import _jax_private, _settings
from lazyxla._lowering.handshake import AXIS
from lazyxla._runtime import allocator, compiler_options, topology

_SECONDS_TO_MISS_A_RANK = 20


@dataclass(frozen=True)
class Platform:
    device: Any
    sharding: jax.sharding.Sharding
    compiler_options: dict[str, Any]
    pid: int

    def put(self, host: np.ndarray[Any, Any]) -> jax.Array:
        """The result may alias `host`."""
        with jax.enable_x64(True):
            return _jax_private.put(host, self.sharding, self.device)

    def copy(self, array: jax.Array) -> jax.Array:
        with jax.enable_x64(True):
            own = jax.device_put(array.addressable_data(0), may_alias=False)
            return jax.make_array_from_single_device_arrays(array.shape, self.sharding, [own])

    def memory_usage(self) -> dict[str, int]:
        """`bytes_in_use` and `bytes_limit`, and whatever else the plugin reports."""
        return self.device.memory_stats() or {
            "bytes_in_use": sum(array.nbytes for array in jax.live_arrays(name())),
            "bytes_limit": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        }

    def on_each_rank(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Lets a function use collectives. JAX takes each rank's own arrays to be replicas, and never compares them."""
        if not isinstance(self.sharding, NamedSharding):
            return function
        spec = self.sharding.spec
        return jax.shard_map(function, mesh=self.sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)


#: Called once this process has joined the others.
after_joining: list[Callable[[], None]] = []

_lock = threading.RLock()
_started: Platform | None = None


@functools.cache
def name() -> str:
    """The platform as JAX names it. Starts nothing."""
    return _settings.device_type.get().lower()


def is_started() -> bool:
    return _started is not None


def is_forked() -> bool:
    """Whether the runtime was started in a parent process, whose threads this one lacks."""
    return _started is not None and _started.pid != os.getpid()


def current() -> Platform:
    global _started
    if _started is None:
        with _lock:
            if _started is None:
                _started = _start()
                for callback in after_joining if topology.current().world_size > 1 else ():
                    callback()
    elif _started.pid != os.getpid():
        raise RuntimeError(
            "The xla device cannot be used in a process that was forked after its parent used it. "
            "Use the 'spawn' start method, or keep the child's tensors on the CPU."
        )
    return _started


def cannot_start(cause: object) -> RuntimeError:
    plugin = {"cuda": "jax[cuda13]", "tpu": "jax[tpu]"}.get(name(), "jax")
    return RuntimeError(
        f"PJRT_DEVICE={name().upper()}, but jax {jax.__version__} cannot start that platform: {cause}\n"
        f"Install its plugin with: pip install '{plugin}=={jax.__version__}'"
    )


def _start() -> Platform:
    place = topology.current()
    options = compiler_options.for_platform(name())
    if name() == "cpu":
        allocator.keep_freed_memory()
    if place.world_size > 1:
        _join(place)
    try:
        device = jax.local_devices(backend=name())[0]
    except RuntimeError as error:
        raise cannot_start(error) from None
    # A DataLoader's workers never use JAX, and `current` refuses a child that tries.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
    if place.world_size == 1:
        return Platform(device, SingleDeviceSharding(device), options, os.getpid())
    first_of_each = {each.process_index: each for each in reversed(jax.devices(name()))}
    mesh = Mesh(np.array([first_of_each[rank] for rank in range(place.world_size)]), (AXIS,))
    return Platform(device, NamedSharding(mesh, PartitionSpec()), options, os.getpid())


def _join(place: topology.Topology) -> None:
    # JAX would swallow SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    if name() == "cpu":
        # XLA would give each rank a thread for every core, and they spin while they wait.
        os.environ.setdefault("PJRT_NPROC", str(max(1, (os.cpu_count() or 1) // place.local_world_size)))
    address = place.coordinator()
    jax.distributed.initialize(
        address,
        place.world_size,
        place.rank,
        local_device_ids=[place.local_rank] if name() == "cuda" else None,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=_SECONDS_TO_MISS_A_RANK,
    )
    _jax_private.listen_for_cpu_collectives_on(place.own_address())

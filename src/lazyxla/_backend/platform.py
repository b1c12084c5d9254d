"""The XLA platform of this process, started on first use so that a process can still fork before then."""

import functools
import os
import resource
import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from lazyxla import _installation, _jax_private, _settings
from lazyxla._backend import allocator, topology, xla_flags
from lazyxla._diagnostics.registry import metrics
from lazyxla._lowering.context import Options
from lazyxla._lowering.handshake import AXIS

_SECONDS_TO_MISS_A_RANK = 20


@dataclass(frozen=True)
class Platform:
    #: This process's devices: one, except under SPMD.
    devices: list[Any]
    #: That of an array which is whole on each device.
    sharding: jax.sharding.Sharding
    compiler_options: dict[str, Any]
    pid: int
    #: Under SPMD, the devices of all processes, by id. Otherwise empty.
    mesh_devices: tuple[Any, ...] = ()

    @property
    def device(self) -> Any:
        return self.devices[0]

    @functools.cached_property
    def has_other_processes(self) -> bool:
        return not self.sharding.is_fully_addressable

    def put(self, host: np.ndarray[Any, Any]) -> jax.Array:
        """The result may alias `host`."""
        with jax.enable_x64(True):
            return _jax_private.put(host, self.sharding, self.devices)

    def copy(self, array: jax.Array) -> jax.Array:
        with jax.enable_x64(True):
            parts = [jax.device_put(shard.data, may_alias=False) for shard in array.addressable_shards]
            return jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)

    def adopt(self, array: jax.Array) -> jax.Array:
        """One of the user's arrays as a program takes it. It is copied only to devices that lack it."""
        with jax.enable_x64(True):
            parts = [jax.device_put(array.astype(array.dtype), device) for device in self.devices]
            return jax.make_array_from_single_device_arrays(array.shape, self.sharding, parts)

    def memory_usage(self) -> dict[str, int]:
        """`bytes_in_use` and `bytes_limit`, and whatever else the plugin reports."""
        return self.device.memory_stats() or {
            "bytes_in_use": sum(array.nbytes for array in jax.live_arrays(name())),
            "peak_bytes_in_use": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            * (1 if sys.platform == "darwin" else 1024),
            "bytes_limit": host_memory(),
        }

    def on_each_rank(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Lets a function use collectives. JAX takes each rank's own arrays to be replicas, and never compares them."""
        if self.mesh_devices or not isinstance(self.sharding, NamedSharding):
            return function
        spec = self.sharding.spec
        return jax.shard_map(function, mesh=self.sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)


#: Called once this process has joined the others.
after_joining: list[Callable[[], None]] = []

_on_start: list[Callable[[], None]] = []
_lock = threading.RLock()
# A fork waits for a start that another thread is making, so that the child knows to refuse the device.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_chosen: str | None = None
_started: Platform | None = None
_spmd: Platform | None = None
_wants_spmd = False


def _requested() -> str:
    return _settings.device_type.get().lower()


def expected() -> str:
    """What `name` would answer, with the choice left open: libraries ask while they are imported."""
    return _chosen or _requested()


def name() -> str:
    """The platform as JAX names it. Starts nothing but fixes the choice, so no module calls it while it is imported."""
    global _chosen
    if _chosen is None:
        _chosen = _requested()
    return _chosen


def refuse_a_late_change() -> None:
    if _requested() != expected():
        raise RuntimeError(
            f"PJRT_DEVICE is now {_requested().upper()}, but it was {expected().upper()} when the xla device was first "
            "used, and ops have been prepared for that platform. Set PJRT_DEVICE before the first use."
        )


def host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def once_set(is_set: Callable[[], Any], action: Callable[[], Any]) -> None:
    """Acts on a setting now, or at the device's first use: a script may set it after lazyxla has been imported."""
    if is_set():
        action()
    else:
        _on_start.append(lambda: is_set() and action())


def is_started() -> bool:
    return _started is not None


def is_forked() -> bool:
    """Whether the runtime was started in a parent process, whose threads this one lacks."""
    return _started is not None and _started.pid != os.getpid()


def refuse_if_forked() -> None:
    if is_forked():
        raise RuntimeError(
            "The xla device cannot be used in a process that was forked after its parent used it. "
            "Use the 'spawn' start method, or keep the child's tensors on the CPU."
        )


def is_spmd() -> bool:
    return _wants_spmd or _spmd is not None or (_started is None and _settings.spmd.get())


def options() -> Options:
    """What the lowerings are told now. It is part of each program's key."""
    return Options(is_partitioned=is_spmd(), checks_values=_settings.value_checks.get())


def use_spmd() -> None:
    """Makes one program span every device of every process. Call it before the first use of the device."""
    global _wants_spmd, _spmd
    with _lock:
        if _started is not None and _spmd is None:
            # A rank that `spawn` started has a runtime before it has run any of the user's code.
            if topology.current().folder is None or any(name in metrics for name in ("OutboundData", "ExecuteTime")):
                raise RuntimeError("SPMD must be turned on before the xla device is first used, or with XLA_USE_SPMD=1")
            _spmd = _spanning(_started)
        _wants_spmd = True
        os.environ[_settings.spmd.variable] = "1"  # For the processes that `spawn` starts.


def current() -> Platform:
    """Where the graph runs."""
    own = of_this_rank()
    return _spmd or own


def of_this_rank() -> Platform:
    """One device for each process, even under SPMD."""
    global _started, _spmd
    if _started is None:
        with _lock:
            if _started is None:
                own = _start()
                _spmd = _spanning(own) if is_spmd() else None
                _started = own
                for callback in _on_start:
                    callback()
                for callback in after_joining if topology.current().world_size > 1 else ():
                    callback()
    refuse_if_forked()
    return _started


def _start() -> Platform:
    refuse_a_late_change()
    _settings.refuse_misspelled()
    for message in _settings.left_out():
        warnings.warn(message, stacklevel=2)
    place = topology.current()
    options = xla_flags.for_platform(name())
    if name() == "cpu":
        allocator.keep_freed_memory()
        if is_spmd():
            _make_cpu_devices()
    else:
        _installation.require_plugin(name())
    if place.world_size > 1:
        _join(place)
    try:
        device = jax.local_devices(backend=name())[0]
    except RuntimeError as error:
        raise _installation.cannot_start(name(), error) from None
    # A DataLoader's workers never use JAX, and `current` refuses a child that tries.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
    if place.world_size == 1:
        return Platform([device], make_single_device_sharding(device), options, os.getpid())
    first_of_each = {each.process_index: each for each in reversed(jax.devices(name()))}
    mesh = Mesh(np.array([first_of_each[rank] for rank in range(place.world_size)]), (AXIS,))
    return Platform([device], NamedSharding(mesh, PartitionSpec()), options, os.getpid())


def _make_cpu_devices() -> None:
    count = _settings.cpu_devices.get()
    if count > 1 and not _jax_private.backends_have_started():
        jax.config.update("jax_num_cpu_devices", count)
    elif count > 1 and jax.local_device_count("cpu") != count:
        raise RuntimeError(
            f"CPU_NUM_DEVICES={count}, but JAX has already started with {jax.local_device_count('cpu')}. "
            f"Use the xla device before JAX, or set JAX_NUM_CPU_DEVICES={count} too."
        )


def _spanning(own: Platform) -> Platform:
    devices = sorted(jax.devices(name()), key=lambda device: (device.process_index, device.id))
    everywhere = NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec())
    local = [device for device in devices if device.process_index == own.device.process_index]
    return Platform(local, everywhere, own.compiler_options, own.pid, tuple(devices))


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
        local_device_ids=[place.local_rank]
        if name() == "cuda" and (place.local_world_size > 1 or not is_spmd())
        else None,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=_SECONDS_TO_MISS_A_RANK,
    )
    _jax_private.listen_for_cpu_collectives_on(place.own_address())

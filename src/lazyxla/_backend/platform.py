"""The XLA platform of this process, started on first use so that a process can still fork before then."""

import os
import sys
import threading
import warnings
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from lazyxla import _jax_private, _requirements, _settings
from lazyxla._backend import allocator, peers, plugins, topology, tpu
from lazyxla._backend.devices import Platform
from lazyxla._diagnostics.registry import metrics
from lazyxla._jax_private import Device
from lazyxla._lowering.handshake import AXIS
from lazyxla._lowering.options import Chip

_SECONDS_TO_MISS_A_RANK = 20
#: Tells the processes that a previewed script starts.
_IN_A_PREVIEW = "_LAZYXLA_IN_A_PREVIEW"


#: Held while the platform starts. A fork waits for it, so that the child knows to refuse the device.
start_lock = threading.RLock()
_chosen: str | None = None
_started: Platform | None = None
_spmd: Platform | None = None
_wants_spmd = False


def _requested() -> str:
    if _started is not None and not _started.runs_programs:
        return _started.name  # Whatever the script has set.
    return _found() or _settings.device_type.get().lower()


def _found() -> str | None:
    """The attached accelerator, if the user has left the choice open."""
    return plugins.attached() if not _is_named() and _settings.selects_device.get() else None


def _is_named() -> bool:
    return _settings.device_type.is_set() or _settings.cpu_devices.is_set()


def is_asked_for() -> bool:
    """Whether the user has named a platform or attached an accelerator. If not, the CPU platform is only a default."""
    return _is_named() or expected() != "cpu" or topology.current().folder is not None


def expected() -> str:
    """What `name` would answer, with the choice left open: libraries ask while they are imported."""
    return _chosen or _requested()


def name() -> str:
    """The platform as JAX names it. Starts nothing but fixes the choice, so no module calls it while it is imported."""
    global _chosen
    if _chosen is None:
        _chosen = _requested()
        plugins.prepare(_chosen)
    return _chosen


def is_chosen() -> bool:
    return _chosen is not None


def refuse_a_late_change() -> None:
    """Raises if `PJRT_DEVICE` has changed since the choice was fixed."""
    if _requested() != expected():
        raise RuntimeError(
            f"PJRT_DEVICE is now {_requested().upper()}, but it was {expected().upper()} when the xla device was first "
            "used, and ops have been prepared for that platform. Set PJRT_DEVICE before the first use."
        )


def is_started() -> bool:
    return _started is not None


def chip() -> Chip | None:
    """The model of the devices, once the runtime has started."""
    return _started.chip if _started else None


def stand_in(target: Platform) -> None:
    """Has a platform that runs nothing take the place of the runtime."""
    global _chosen, _started, _spmd
    _chosen, _started, _spmd = target.name, target, target if target.mesh_devices else None
    os.environ[_IN_A_PREVIEW] = "1"
    _hide_the_warning_about_forks()


def _hide_the_warning_about_forks() -> None:
    """A DataLoader's workers never use JAX, and `current` refuses a child that tries."""
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)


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
    """Whether one program spans every device."""
    return _wants_spmd or _spmd is not None or (_started is None and _settings.spmd.get())


def use_spmd() -> None:
    """Makes one program span every device of every process. Call it before the first use of the device."""
    global _wants_spmd, _spmd
    with start_lock:
        if _started is not None and _spmd is None:
            if not _started.runs_programs:
                raise RuntimeError("To preview an SPMD program, say how many devices it has with --devices")
            # A rank that `spawn` started has a runtime before it has run any of the user's code.
            if topology.current().folder is None or any(name in metrics for name in ("OutboundData", "ExecuteTime")):
                raise RuntimeError("SPMD must be turned on before the xla device is first used, or with XLA_USE_SPMD=1")
            _spmd = _spanning(_started)
        _wants_spmd = True
        os.environ[_settings.spmd.variable] = "1"  # For the processes that `spawn` starts.
        _join_the_slice()


def _join_the_slice() -> None:
    """An SPMD program that is started on each host of a TPU slice is one job, with no launcher."""
    is_undecided = _started is None and topology.current() == topology.Topology()
    if is_undecided and is_spmd() and expected() == "tpu" and (found := tpu.current_slice()):
        topology.assume(topology.among_hosts(*found, local_rank=0, local_world_size=1))


def current() -> Platform:
    """Where the graph runs. The first call starts the runtime."""
    own = of_this_rank()
    return _spmd or own


def of_this_rank() -> Platform:
    """One device for each process, even under SPMD."""
    global _started, _spmd
    if _started is None:
        with start_lock:
            if _started is None:
                own = _start()
                _spmd = _spanning(own) if is_spmd() else None
                _started = own
                if topology.current().world_size > 1:
                    peers.join(own)
    refuse_if_forked()
    return _started


def _start() -> Platform:
    if _IN_A_PREVIEW in os.environ:
        raise RuntimeError("A preview covers one process. Pass --ranks, and start the ranks with torch_xla.launch.")
    refuse_a_late_change()
    _settings.refuse_misspelled()
    for message in _settings.left_out(name()):
        warnings.warn(message, stacklevel=2)
    _join_the_slice()
    place = topology.current()
    if _found() and place.rank == 0:
        print(f"lazyxla: using PJRT_DEVICE={name().upper()}, since that device is attached.", file=sys.stderr)
    if name() == "cpu":
        allocator.keep_freed_memory()
        if is_spmd():
            _make_cpu_devices()
    else:
        _requirements.require_plugin(name())
    if name() == "tpu" and (place.local_world_size > 1 or (place.world_size > 1 and not is_spmd())):
        tpu.take_own_chip(place)
    if place.world_size > 1:
        _join(place)
    try:
        device = jax.local_devices(backend=name())[0]
    except RuntimeError as error:
        raise _requirements.cannot_start(name(), error) from None
    _hide_the_warning_about_forks()
    if place.world_size == 1:
        return Platform(name(), [device], make_single_device_sharding(device), os.getpid())
    mesh = Mesh(np.array(devices_by_rank(place, device, jax.devices(name()))), (AXIS,))
    return Platform(name(), [device], NamedSharding(mesh, PartitionSpec()), os.getpid())


def devices_by_rank(place: topology.Topology, own: Device, devices: Sequence[Device]) -> list[Device]:
    """Each rank's device. libtpu numbers the processes by their chips' places, so a process's index is not its rank."""
    by_id = {device.id: device for device in devices}
    return [by_id[int(number)] for number in place.exchange("device", str(own.id))]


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
    of_each_rank = own.sharding.mesh.devices if isinstance(own.sharding, NamedSharding) else [own.device]
    ranks = {device.process_index: rank for rank, device in enumerate(of_each_rank)}
    # Without ranks, as on a TPU slice that nothing describes, every process must still find the same order.
    ranks = ranks if len(ranks) == jax.process_count(name()) else {}
    devices = sorted(jax.devices(name()), key=lambda x: (ranks.get(x.process_index, x.process_index), x.id))
    everywhere = NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec())
    local = [device for device in devices if device.process_index == own.device.process_index]
    return Platform(name(), local, everywhere, own.pid, tuple(devices))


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

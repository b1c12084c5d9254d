"""Makes `DeviceMesh` and DTensor treat the device like any other, in a job with one process for each device."""

import contextlib
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lazyxla._backend import platform, topology
from lazyxla._engine.engine import engine
from lazyxla._engine.random_stream import state_of
from lazyxla._frontend import device_index, files, rng, storage
from lazyxla._install.change import Wrap
from lazyxla._torch_private import distributed as private

#: How far apart in the stream two shards draw. The multiples of this number lie far from one another, modulo 2**64.
_DRAWS_BETWEEN_SHARDS = 0x9E3779B97F4A7C15


def _meshes_hold_ranks() -> bool:
    """False if a mesh names the devices of one SPMD program, or will once SPMD is on."""
    is_a_job = topology.current().world_size > 1 or dist.is_initialized() or "LOCAL_RANK" in os.environ
    return is_a_job and not platform.is_spmd()


class _XlaUnderSpmd(str):
    """Equals "xla" only while PyTorch is right to take that name for SPMD."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and not _meshes_hold_ranks()

    def __ne__(self, other: object) -> bool:
        return not self == other


def _limit_special_case_to_spmd(function: Callable[..., object]) -> None:
    """Changes what the function's `device_type == "xla"` compares with.

    A wrapper could not lead past that line, and would miss the modules that have imported the function by name.
    """
    code = function.__code__
    constants = (_XlaUnderSpmd(x) if type(x) is str and x == "xla" else x for x in code.co_consts)
    function.__code__ = code.replace(co_consts=tuple(constants))


def give_meshes_groups() -> None:
    _limit_special_case_to_spmd(DeviceMesh.__init__)


def distribute_among_ranks(api: ModuleType) -> None:
    _limit_special_case_to_spmd(api.distribute_tensor)
    _limit_special_case_to_spmd(api.distribute_module)
    Wrap(_reduce_dtensor, private.REDUCE_DTENSOR)()


def _reduce_dtensor(original: Callable[..., object], tensor: torch.Tensor, protocol: int) -> object:
    """PyTorch would store a second copy for the CPU, from which a parameter cannot be rebuilt."""
    if storage.is_xla(tensor) and not files.saves_for_cpu.get():
        return private.wrapper_recipe(tensor)
    return original(tensor, protocol)


def draw_by_shard(_: ModuleType) -> None:
    Wrap(_random_region, private.RANDOM_REGION)()
    private.take_over_random_op(_random_op, storage.DEVICE)


def _random_op(start: int, end: int, op: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Newer releases give the offsets of the shard's numbers. The start tells the shards apart."""
    with _drawing_for(start, None):
        return op(*args, **kwargs)


def _random_region(
    original: Callable[..., object], tracker: object, spec: Any, generator: torch.Generator | None = None
) -> object:
    if private.device_of_tracker(tracker).type != "xla":
        return original(tracker, spec, generator)
    if not tracker.distribute_region_enabled:  # type: ignore[attr-defined]
        return contextlib.nullcontext()
    return _drawing_for(_own_shard(spec.mesh, spec.placements), generator)


def _own_shard(mesh: DeviceMesh, placements: tuple[object, ...]) -> int:
    shard = 0
    for placement, size, position in zip(placements, mesh.shape, mesh.get_coordinate() or [0] * mesh.ndim):
        if private.is_split(placement):
            shard = shard * size + position
    return shard


@contextlib.contextmanager
def _drawing_for(shard: int, generator: torch.Generator | None) -> Iterator[None]:
    """Replicas of a shard draw the same numbers, other shards draw others, and all ranks end in one state."""
    # DTensor keeps the generator from the op, which therefore draws from the device's stream.
    seed = rng.draw(generator)
    afterwards, engine.random.state = engine.random.state, state_of(seed)
    engine.random.skip(shard * _DRAWS_BETWEEN_SHARDS - 1)
    try:
        yield
    finally:
        engine.random.state = afterwards


def init_process_group(original: Callable[..., None], backend: str | None = None, *args: Any, **options: Any) -> None:
    """Checks `device_id`, and keeps it from PyTorch. The group of a rank has only one device to be bound to."""
    device = options.get("device_id")
    if isinstance(device, int) or (device is not None and torch.device(device).type == "xla"):
        device_index.check(options.pop("device_id"))
        backend = backend or "xla"
    # Our group would replace the others, and a gloo group that is dropped can break a peer that is still connecting.
    is_ours = isinstance(backend, str) and "xla:xla" in backend.split(",")
    original("xla" if is_ours else backend, *args, **options)

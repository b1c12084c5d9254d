"""A platform that compiles programs, or only lowers them, and runs none. Its arrays have no memory."""

import functools
import math
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from lazyxla._backend import platform, topology
from lazyxla._backend.devices import HostArray, Platform
from lazyxla._backend.program import Program
from lazyxla._backend.topology import Topology
from lazyxla._engine.refitting import padded_on_host
from lazyxla._lowering.handshake import AXIS
from lazyxla._lowering.options import Chip
from lazyxla._preview import integers
from lazyxla._preview.targets import Target, devices_of, flags_without_a_card

#: Is told of each new program. Its result is called at each launch, with the bytes that tensors then hold.
Observer = Callable[[jax.stages.Lowered, jax.stages.Compiled | None], Callable[[int], None]]


@dataclass(eq=False)
class _Hollow:
    """What the engine needs of a `jax.Array`. It reads as zeros, unless it has `values`."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sharding: Sharding
    values: HostArray | None = None
    is_fully_addressable = True

    @property
    def addressable_shards(self) -> list[SimpleNamespace]:
        whole, parts = np.asarray(self), self.sharding.devices_indices_map(self.shape)
        return [SimpleNamespace(device=device, data=whole[index]) for device, index in parts.items()]

    @property
    def bytes_on_each_device(self) -> int:
        return math.prod(self.sharding.shard_shape(self.shape)) * self.dtype.itemsize

    def __array__(self, dtype: object = None, copy: bool | None = None) -> HostArray:
        return np.broadcast_to(np.zeros((), self.dtype) if self.values is None else self.values, self.shape)

    def addressable_data(self, index: int) -> jax.Array:
        with jax.enable_x64(True):
            return jax.numpy.asarray(np.asarray(self))

    def block_until_ready(self) -> None:
        pass

    def is_deleted(self) -> bool:
        return False


@dataclass(frozen=True, eq=False, kw_only=True)
class StandIn(Platform):
    """Takes the place of the target's runtime."""

    runs_programs = False

    target: Target
    observer: Observer
    _arrays: weakref.WeakSet[_Hollow] = field(default_factory=weakref.WeakSet)

    @functools.cached_property
    def chip(self) -> Chip:
        return self.target.chip

    @functools.cached_property
    def has_other_processes(self) -> bool:
        return False

    def lower(self, traced: jax.stages.Traced) -> jax.stages.Lowered:
        lowered: jax.stages.Lowered = traced.lower(lowering_platforms=(self.name,))
        return lowered

    def compile(
        self, program: Program, lowered: jax.stages.Lowered, flags: Mapping[str, object]
    ) -> jax.stages.Compiled:
        compiled = (
            super().compile(program, lowered, {**flags, **flags_without_a_card()}) if self.target.description else None
        )
        on_launch = self.observer(lowered, compiled)
        return cast(jax.stages.Compiled, _NeverRun(self, program, lowered, compiled, on_launch))

    def hollow(self, like: Any, sharding: Sharding) -> jax.Array:
        """An array of the type of `like`. Only a small one of integers keeps the values."""
        has_values = integers.is_kept(like.shape, like.dtype) and not isinstance(like, jax.ShapeDtypeStruct)
        self._arrays.add(array := _Hollow(like.shape, like.dtype, sharding, np.array(like) if has_values else None))
        return cast(jax.Array, array)

    def put(self, host: HostArray) -> jax.Array:
        return self.hollow(host, self.sharding)

    def put_divided(self, host: HostArray, sharding: NamedSharding) -> jax.Array:
        return self.hollow(host, sharding)

    def copy(self, array: jax.Array) -> jax.Array:
        return self.hollow(array, array.sharding)

    def adopt(self, array: jax.Array) -> jax.Array:
        return self.hollow(array, self.sharding)

    def memory_usage(self) -> dict[str, int]:
        used = sum(array.bytes_on_each_device for array in list(self._arrays))
        return {"bytes_in_use": used, "peak_bytes_in_use": used, "bytes_limit": self.target.memory_bytes}


class _NeverRun:
    """What `Program` needs of a `jax.stages.Compiled`."""

    def __init__(
        self,
        owner: StandIn,
        program: Program,
        lowered: jax.stages.Lowered,
        compiled: jax.stages.Compiled | None,
        on_launch: Callable[[int], None],
    ) -> None:
        self._owner, self._results, self._on_launch = owner, lowered.out_info, on_launch
        # The program holds this object, and a cycle would outlive the cache's entry.
        self._program, self._integers = weakref.proxy(program), integers.IntegerPart(program.graph)
        # Where the partitioner has not run, a result with no mark is taken to be whole on each device.
        unchosen = [result.sharding or owner.sharding for result in self._results]
        self.output_shardings: Sequence[Sharding] = compiled.output_shardings if compiled else unchosen

    def memory_analysis(self) -> None:
        pass

    def __call__(self, *arguments: jax.Array | HostArray) -> list[jax.Array]:
        self._on_launch(self._owner.memory_usage()["bytes_in_use"])
        values, results = self._integers.run(self._program.leaves_in(arguments)), list(self._results)
        for index, position in enumerate(self._program.outputs):
            if position in values:
                results[index] = padded_on_host(values[position], results[index].shape)
        return list(map(self._owner.hollow, results, self.output_shardings))


def start(target: Target, observer: Observer, ranks: int = 1, spmd_devices: int | None = None) -> None:
    """Makes this process rank 0 of `ranks` on the target, or the one process of an SPMD job with that many devices."""
    devices = devices_of(target, spmd_devices or ranks)
    sharding: Sharding = NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec())
    if ranks == 1 and not spmd_devices:
        sharding = make_single_device_sharding(devices[0])
    own, spanned = (devices, tuple(devices)) if spmd_devices else (devices[:1], ())
    topology.assume(Topology(world_size=ranks, local_world_size=ranks, is_alone=True))
    platform.stand_in(StandIn(target.platform, own, sharding, os.getpid(), spanned, target=target, observer=observer))

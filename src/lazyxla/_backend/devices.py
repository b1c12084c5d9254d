"""The devices of a started platform, and the ways of putting arrays on them."""

import functools
import os
import resource
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, ParamSpec, TypeAlias, TypeVar

import jax
import numpy as np
import numpy.typing as npt
import torch
from jax.sharding import NamedSharding

from lazyxla import _jax_private
from lazyxla._backend.peak import Peak
from lazyxla._jax_private import Device
from lazyxla._lowering.options import Chip

if TYPE_CHECKING:
    from lazyxla._backend.program import Program

HostArray: TypeAlias = npt.NDArray[np.generic]
Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


@dataclass(frozen=True, eq=False)
class Platform:
    """Where programs run. `platform.current()` starts it."""

    #: False for the stand-in of a preview, which has no memory and no peers.
    runs_programs: ClassVar[bool] = True

    #: "cpu", "cuda" or "tpu".
    name: str
    #: This process's devices: one, except under SPMD.
    devices: list[Device]
    #: That of an array which is whole on each device.
    sharding: jax.sharding.Sharding
    #: The process that started the platform.
    pid: int
    #: Under SPMD, the devices of all processes, by id. Otherwise empty.
    mesh_devices: tuple[Device, ...] = ()

    @property
    def device(self) -> Device:
        return self.devices[0]

    @functools.cached_property
    def chip(self) -> Chip:
        capability = self.device.compute_capability.split(".") if self.name == "cuda" else ()
        return Chip(self.device.device_kind, tuple(map(int, capability)))

    @functools.cached_property
    def has_other_processes(self) -> bool:
        return not self.sharding.is_fully_addressable

    @functools.cached_property
    def peak(self) -> Peak:
        return Peak(lambda: self.memory_usage()["bytes_in_use"])

    def lower(self, traced: jax.stages.Traced) -> jax.stages.Lowered:
        lowered: jax.stages.Lowered = traced.lower()
        return lowered

    def compile(
        self, program: "Program", lowered: jax.stages.Lowered, flags: Mapping[str, object]
    ) -> jax.stages.Compiled:
        return lowered.compile(dict(flags))  # type: ignore[arg-type]

    def put(self, host: HostArray) -> jax.Array:
        """An array that is whole on each device. It may share the memory of `host`."""
        self.peak.note(host.nbytes)
        return _jax_private.put(host, self.sharding, self.devices)

    def put_divided(self, host: HostArray, sharding: NamedSharding) -> jax.Array:
        """Under SPMD, sends each device its own part. The result may share the memory of `host`."""
        self.peak.note(host.nbytes)
        with jax.enable_x64(True):
            return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)

    def copy(self, array: jax.Array) -> jax.Array:
        self.peak.note(array.nbytes)
        with jax.enable_x64(True):
            parts = [jax.device_put(shard.data, may_alias=False) for shard in array.addressable_shards]
            return jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)

    def adopt(self, array: jax.Array) -> jax.Array:
        """One of the user's arrays as a program takes it. It is copied only to devices that lack it."""
        with jax.enable_x64(True):
            parts = [jax.device_put(array.astype(array.dtype), device) for device in self.devices]
            return jax.make_array_from_single_device_arrays(array.shape, self.sharding, parts)

    def is_beside(self, device: torch.device) -> bool:
        """Whether PyTorch's tensors on `device` can reach this platform's arrays without passing through the host."""
        return device.type == self.name == "cuda" and self.runs_programs and not self.mesh_devices

    def memory_usage(self) -> dict[str, int]:
        """`bytes_in_use`, `peak_bytes_in_use` and `bytes_limit`, and whatever else the plugin reports."""
        usage: dict[str, int] = self.device.memory_stats() or {
            "bytes_in_use": sum(array.nbytes for array in jax.live_arrays(self.name)),
            "peak_bytes_in_use": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            * (1 if sys.platform == "darwin" else 1024),
            "bytes_limit": host_memory(),
        }
        if self.peak.bytes is not None:
            usage["peak_bytes_in_use"] = self.peak.bytes = max(self.peak.bytes, usage["bytes_in_use"])
        return usage

    def on_each_rank(self, function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
        """Lets a function use collectives. JAX takes each rank's own arrays to be replicas, and never compares them."""
        if self.mesh_devices or not isinstance(self.sharding, NamedSharding):
            return function
        spec = self.sharding.spec
        return jax.shard_map(function, mesh=self.sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)


def host_memory() -> int:
    """The bytes of memory that the machine has."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

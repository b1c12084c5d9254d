"""Meshes of devices, and the partition specs that lay tensors over them."""

import math
import operator
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
from jax.experimental import mesh_utils

from lazyxla._backend import platform
from lazyxla._engine.engine import engine
from lazyxla._jax_private import Device
from lazyxla._lowering.placement import Placement, prime_factors

#: An axis of a mesh, by name or number.
Axis = str | int
#: For each dimension of a tensor, the axes that divide it.
PartitionSpec = Sequence[Axis | tuple[Axis, ...] | list[Axis] | None]


def devices() -> tuple[Device, ...]:
    """The devices of all processes, by id. Raises unless SPMD is on."""
    if not platform.is_spmd():
        raise RuntimeError("SPMD is off. Call torch_xla.runtime.use_spmd() or lazyxla.spmd.enable() first.")
    return engine.start().mesh_devices


def device_count() -> int:
    """How many devices all the processes have together."""
    return len(devices())


class Mesh:
    """All devices, by id, in a grid whose axes may have names: `Mesh(range(8), (4, 2), ("data", "model"))`."""

    def __init__(
        self, device_ids: npt.ArrayLike, mesh_shape: Sequence[int], axis_names: Sequence[str] | None = None
    ) -> None:
        self.device_ids = np.asarray(device_ids).reshape(-1)
        self.mesh_shape = tuple(map(operator.index, mesh_shape))
        self.axis_names = None if axis_names is None else tuple(axis_names)
        if min(self.mesh_shape, default=0) < 1 or math.prod(self.mesh_shape) != len(self.device_ids):
            raise ValueError(f"A mesh of shape {self.mesh_shape} cannot hold {len(self.device_ids)} devices")
        if self.axis_names and not len(self.mesh_shape) == len(self.axis_names) == len(set(self.axis_names)):
            raise ValueError(f"A mesh of shape {self.mesh_shape} needs a distinct name for each axis, not {axis_names}")
        if sorted(self.device_ids.tolist()) != list(range(device_count())):
            raise ValueError(
                f"A mesh must have each of the {device_count()} devices once, but got {self.device_ids.tolist()}. "
                "On the CPU platform, CPU_NUM_DEVICES sets how many there are."
            )

    def size(self) -> int:
        """How many devices the mesh has."""
        return len(self.device_ids)

    def shape(self) -> OrderedDict[Axis, int]:
        """The size of each axis, by name, or by number if the axes have no names."""
        return OrderedDict(zip(self.axis_names or range(len(self.mesh_shape)), self.mesh_shape))

    def get_logical_mesh(self) -> npt.NDArray[np.int64]:
        """The devices' ids, as an array of the mesh's shape."""
        return self.device_ids.reshape(self.mesh_shape)

    def get_axis_name_idx(self, name: str) -> int | None:
        """The number of the axis with this name, or None if there is no such axis."""
        return self.axis_names.index(name) if self.axis_names and name in self.axis_names else None

    def __repr__(self) -> str:
        fields = {"device_ids": self.device_ids.tolist(), "mesh_shape": self.mesh_shape, "axis_names": self.axis_names}
        return str(fields)

    def _axis(self, axis: Axis) -> int:
        found = self.get_axis_name_idx(axis) if isinstance(axis, str) else axis
        if not isinstance(found, int | np.integer) or not 0 <= found < len(self.mesh_shape):
            raise ValueError(f"The partition spec names the axis {axis!r}, but the mesh has {dict(self.shape())}")
        return int(found)


def placement_on(mesh: Mesh, spec: PartitionSpec, rank: int) -> Placement:
    """Checks a user's spec for a tensor of `rank` dimensions, and gives it in the engine's form."""
    if not isinstance(mesh, Mesh) or not isinstance(spec, tuple | list):
        raise TypeError(f"Expected a Mesh and a tuple with an entry for each dimension, but got {mesh!r} and {spec!r}")
    if len(spec) != rank:
        raise ValueError(f"The partition spec {spec} has {len(spec)} entries, but the tensor has {rank} dimensions")
    entries = [() if entry is None else entry if isinstance(entry, tuple | list) else (entry,) for entry in spec]
    by_dim = [list(map(mesh._axis, entry)) for entry in entries]
    used = [axis for axes in by_dim for axis in axes]
    if len(set(used)) < len(used):
        raise ValueError(f"The partition spec {spec} uses an axis of the mesh twice")
    primes = [(axis, factor) for axis, size in enumerate(mesh.mesh_shape) for factor in prime_factors(size)]
    split = tuple(
        tuple(at for axis in axes for at, (owner, _) in enumerate(primes) if owner == axis) for axes in by_dim
    )
    return Placement(tuple(mesh.device_ids.tolist()), tuple(factor for _, factor in primes) or (1,), split)


class HybridMesh(Mesh):
    """A mesh in which each axis is the product of an axis within a slice and an axis across slices.

    A slice's devices are close to one another. It is a TPU slice, or on other platforms a process.
    """

    def __init__(
        self,
        *,
        ici_mesh_shape: Sequence[int],
        dcn_mesh_shape: Sequence[int] | None = None,
        axis_names: Sequence[str] | None = None,
    ) -> None:
        inner, outer, found = tuple(ici_mesh_shape), tuple(dcn_mesh_shape or [1] * len(ici_mesh_shape)), devices()
        if len(inner) != len(outer) or math.prod(inner + outer) != len(found):
            raise ValueError(f"The shapes {inner} and {outer} must be equally long and cover {len(found)} devices")
        if platform.name() != "tpu":
            # Devices come process by process, so the outer axes vary slowest.
            order = [axis for dim in range(len(inner)) for axis in (dim, len(inner) + dim)]
            grid = np.array(found).reshape(outer + inner).transpose(order)
        elif math.prod(outer) > 1:
            grid = mesh_utils.create_hybrid_device_mesh(inner, outer, found)
        else:
            grid = mesh_utils.create_device_mesh(inner, found)
        super().__init__(list(map(found.index, grid.flat)), list(map(operator.mul, inner, outer)), axis_names)


def get_1d_mesh(axis_name: str | None = None) -> Mesh:
    """A mesh with all devices along one axis."""
    return Mesh(range(device_count()), (device_count(),), None if axis_name is None else (axis_name,))


_global_mesh: Mesh | None = None


def set_global_mesh(mesh: Mesh | None) -> None:
    """Sets the mesh that `FullyShardedDataParallel` uses when it is given none."""
    global _global_mesh
    _global_mesh = mesh


def get_global_mesh() -> Mesh | None:
    """What `set_global_mesh` has set."""
    return _global_mesh

"""The hosts of a TPU slice, and what tells libtpu in each rank which chip is its own and where the others are."""

import math
import os
import re
import socket
from typing import NamedTuple

from lazyxla import _jax_private
from lazyxla._backend.topology import Topology

#: The grid of one host's chips, by their number.
_GRIDS = {1: (1, 1, 1), 4: (2, 2, 1), 8: (4, 2, 1)}
_LAUNCH_BARRIER = "--xla_tpu_use_enhanced_launch_barrier"


class Slice(NamedTuple):
    """The hosts whose chips are wired together."""

    hosts: list[str]
    #: This host's place among them.
    host_index: int


def current_slice() -> Slice | None:
    """From the variables that Kubernetes sets, or else from what a Cloud TPU VM says of itself. None for one host."""
    if names := os.environ.get("TPU_WORKER_HOSTNAMES"):
        hosts, index = [name.strip() for name in names.split(",")], os.environ.get("TPU_WORKER_ID", "")
        if len(hosts) > 1 and not (index.isdecimal() and int(index) < len(hosts)):
            raise ValueError(f"TPU_WORKER_ID={index!r} is not valid: TPU_WORKER_HOSTNAMES names {len(hosts)} hosts")
        return Slice(hosts, int(index)) if len(hosts) > 1 else None
    found = _jax_private.cloud_tpu_workers()
    return Slice(*found) if found and len(found[0]) > 1 else None


def process_grid(place: Topology) -> tuple[int, ...]:
    """The grid of the job's chips, each of which has a rank."""
    if place.world_size == place.local_world_size:
        if place.world_size not in _GRIDS:
            raise ValueError(f"A TPU host can be divided among 1, 4 or 8 processes, not {place.world_size}")
        return _GRIDS[place.world_size]
    text = os.environ.get("TPU_TOPOLOGY") or _jax_private.cloud_tpu_setting("TOPOLOGY") or ""
    if not re.fullmatch(r"\d+x\d+(x\d+)?", text):
        raise ValueError(
            f"A job on several TPU hosts needs the slice's shape, such as TPU_TOPOLOGY=2x2x4, not {text!r}"
        )
    grid = (*map(int, text.split("x")), 1)[:3]
    if math.prod(grid) != place.world_size:
        raise ValueError(f"A TPU slice of shape {text} needs {math.prod(grid)} ranks, but there are {place.world_size}")
    return grid


def take_own_chip(place: Topology) -> None:
    """Every rank makes this call before libtpu starts, whether `spawn` or `torchrun` has started it."""
    # With that barrier a launch waits until every rank launches the same program, and ours differ.
    others = [flag for flag in os.environ.get("LIBTPU_INIT_ARGS", "").split() if not flag.startswith(_LAUNCH_BARRIER)]
    os.environ["LIBTPU_INIT_ARGS"] = " ".join([*others, f"{_LAUNCH_BARRIER}=false"])
    if "TPU_PROCESS_PORT" in os.environ and os.environ.get("TPU_VISIBLE_CHIPS", "").isdecimal():
        return  # The user's own launcher has divided the chips.
    visible = os.environ.get("TPU_VISIBLE_CHIPS")
    chips = visible.split(",") if visible else list(map(str, range(place.local_world_size)))
    if len(chips) < place.local_world_size:
        raise ValueError(f"TPU_VISIBLE_CHIPS={visible} has too few chips for {place.local_world_size} ranks on a host")
    grid = process_grid(place)
    # The port stays taken until every rank has chosen its own.
    with socket.create_server((place.own_address(), 0)) as reserved:
        address, port = reserved.getsockname()
        addresses = place.exchange("tpu address", f"{address}:{port}")
    os.environ.update(
        TPU_CHIPS_PER_PROCESS_BOUNDS="1,1,1",
        TPU_PROCESS_BOUNDS=",".join(map(str, grid)),
        TPU_PROCESS_ADDRESSES=",".join(addresses),
        TPU_PROCESS_PORT=str(port),
        TPU_VISIBLE_CHIPS=chips[place.local_rank],
        CLOUD_TPU_TASK_ID=str(place.rank),
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )

"""The `torch.distributed` backend "xla", and the init method "xla://"."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._backend import topology
from lazyxla._containers import map_tensors
from lazyxla._distributed import collectives, groups, host
from lazyxla._frontend import storage

_KINDS = {
    "SUM": "sum",
    "AVG": "sum",
    "PRODUCT": "mul",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}


def _collective(method: Callable[..., Any]) -> Callable[..., dist.Work]:
    """A collective is recorded in order with everything else, so its work is complete at once.

    The method writes its first argument. CPU tensors, which the object collectives use, go by way of the device.
    """

    @functools.wraps(method)
    def run(self: "ProcessGroupXla", outputs: Any, *args: Any, **kwargs: Any) -> dist.Work:
        staged: list[tuple[Tensor, Tensor]] = []

        def stage(x: Tensor) -> Tensor:
            staged.append((x, x.detach().to("xla")))
            return staged[-1][1]

        with torch.no_grad():
            method(self, map_tensors(outputs, stage), *map_tensors(args, lambda x: x.to("xla")), **kwargs)
            for original, moved in staged:
                if not storage.is_xla(original):
                    original.copy_(moved)
        return _torch_private.finished_work([original for original, _ in staged])

    return run


class ProcessGroupXla(dist.ProcessGroup):
    def __init__(self, ranks: Sequence[int]) -> None:
        self._group = groups.among(ranks)
        super().__init__(self._group.position, self._group.size)  # type: ignore[call-arg, arg-type]
        self._name = self._description = ""

    # PyTorch keeps these in a C++ backend, which a group written in Python does not have.

    def getBackendName(self) -> str:
        return "xla"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _reduction(self, options: Any) -> tuple[str, float]:
        op = getattr(options, "reduceOp", options) or dist.ReduceOp.SUM
        name = getattr(op, "op", op).name
        if name not in _KINDS:
            raise ValueError(f"The xla backend has no reduction {name}. The choices are {', '.join(_KINDS)}.")
        return _KINDS[name], 1 / self._group.size if name == "AVG" else 1.0

    def _gathered(self, x: Tensor) -> Tensor:
        return collectives.all_gather(x.unsqueeze(0), 0, self._group)

    @_collective
    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> None:
        collectives.all_reduce_(tensors, *self._reduction(opts), self._group)

    @_collective
    def reduce(self, tensors: list[Tensor], opts: Any) -> None:
        copies = tensors if opts.rootRank == self._group.position else [x.clone() for x in tensors]
        collectives.all_reduce_(copies, *self._reduction(opts), self._group)

    @_collective
    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> None:
        collectives.broadcast_(tensors, opts.rootRank if opts else 0, self._group)

    @_collective
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> None:
        for parts, x in zip(outputs, inputs, strict=True):
            _fill(parts, self._gathered(x))

    @_collective
    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> None:
        for parts, x in zip(zip(*outputs), inputs, strict=True):
            _fill(parts, self._gathered(x))

    @_collective
    def all_gather_single(self, output: Tensor, x: Tensor, opts: Any = None) -> None:
        _fill([output], [self._gathered(x)])

    @_collective
    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> None:
        _fill(outputs, list(map(self._gathered, inputs)))

    @_collective
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> None:
        gathered = self._gathered(inputs[0])
        if opts.rootRank == self._group.position:
            _fill(outputs[0], gathered)

    @_collective
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> None:
        is_root = opts.rootRank == self._group.position
        parts = torch.stack(inputs[0] if is_root else [outputs[0]] * self._group.size)
        collectives.broadcast_([parts], opts.rootRank, self._group)
        _fill(outputs, [parts[self._group.position]])

    def _scattered(self, x: Tensor, options: Any) -> Tensor:
        return collectives.reduce_scatter(x.reshape(-1), *self._reduction(options), 0, self._group)

    @_collective
    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> None:
        _fill(outputs, [self._scattered(torch.stack(parts), opts) for parts in inputs])

    @_collective
    def reduce_scatter_single(self, output: Tensor, x: Tensor, opts: Any = None) -> None:
        _fill([output], [self._scattered(x, opts)])

    @_collective
    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> None:
        _fill(outputs, [self._scattered(x, opts) for x in inputs])

    @_collective
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> None:
        self._exchange(outputs, inputs)

    @_collective
    def all_to_all_single(self, output: Tensor, x: Tensor, received: Any, sent: Any, opts: Any = None) -> None:
        if not received and not sent:
            _fill([output], [collectives.all_to_all(x, 0, 0, self._group)])
            return
        count = self._group.size
        self._exchange(output.split(received or len(output) // count), x.split(sent or len(x) // count))

    def _exchange(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """Parts may differ in size, so the ranks compare sizes on the host and pad to the largest."""
        own = [[x.numel() for x in side] for side in (inputs, outputs)]
        sent, expected = zip(*host.all_gather_object(own, "all_to_all", self._group.members))
        if [list(column) for column in zip(*sent)] != list(expected):
            raise RuntimeError(f"all_to_all: the ranks send parts of sizes {list(sent)}, but expect {list(expected)}")
        longest = max(itertools.chain(*sent))
        rows = torch.stack([torch.nn.functional.pad(x.reshape(-1), (0, longest - x.numel())) for x in inputs])
        _fill(outputs, [row[:size] for row, size in zip(collectives.all_to_all(rows, 0, 0, self._group), own[1])])

    def _pass(self, tensors: list[Tensor], source: int, target: int, tag: int) -> None:
        if tag:
            raise ValueError("The xla backend has no tags: it matches sends and receives in the order of the calls")
        pair = sorted(self._group.members[rank] for rank in (source, target))
        collectives.broadcast_(tensors, pair.index(self._group.members[source]), groups.among(pair))

    @_collective
    def send(self, tensors: list[Tensor], target: int, tag: int = 0) -> None:
        copies = [x.clone() for x in tensors]
        self._pass(copies, self._group.position, target, tag)

    @_collective
    def recv(self, tensors: list[Tensor], source: int, tag: int = 0) -> None:
        self._pass(tensors, source, self._group.position, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> dist.Work:
        raise ValueError("The xla backend needs the source of a receive, because it is part of the program")

    def barrier(self, opts: Any = None) -> dist.Work:  # type: ignore[override]
        host.rendezvous("barrier", ranks=self._group.members)
        return _torch_private.finished_work([])

    allreduce_coalesced = allreduce
    # The names before torch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _fill(outputs: Sequence[Tensor], values: Any) -> None:
    if len(outputs) != len(values):
        raise ValueError(f"The collective gives {len(values)} tensors, but {len(outputs)} were passed to hold them")
    for output, value in zip(outputs, values):
        if (output.numel(), output.dtype) != (value.numel(), value.dtype):
            raise ValueError(
                f"The collective gives {value.numel()} elements of {value.dtype}, which do not fit an output of "
                f"shape {list(output.shape)} and {output.dtype}"
            )
        output.copy_(value.reshape(output.shape))


def _create(options: Any, backend_options: Any) -> ProcessGroupXla:
    place = topology.current()
    ranks = options.global_ranks_in_group or range(options.group_size)
    if not options.global_ranks_in_group and (options.group_rank, options.group_size) != (place.rank, place.world_size):
        raise ValueError(
            f"init_process_group got rank {options.group_rank} of {options.group_size}, but this process is rank "
            f"{place.rank} of {place.world_size}. Start the processes with spawn or torchrun."
        )
    return ProcessGroupXla(list(ranks))


_generations = itertools.count()


def _rendezvous(url: str, **_: Any) -> Iterator[tuple[dist.Store, int, int]]:
    place = topology.current()
    yield dist.PrefixStore(f"c10d/{next(_generations)}", place.store), place.rank, place.world_size


def register() -> None:
    dist.Backend.register_backend("xla", _create, extended_api=True, devices=["xla"])
    dist.register_rendezvous_handler("xla", _rendezvous)

"""The `torch.distributed` backend "xla", and the init method "xla://"."""

import functools
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._backend import mailbox, topology
from lazyxla._backend.mailbox import Route
from lazyxla._containers import map_tensors, tensors_in
from lazyxla._distributed import collectives, groups, host, messages, short_forms
from lazyxla._distributed.object_group import ObjectGroup
from lazyxla._distributed.work import Recorded
from lazyxla._engine.engine import engine
from lazyxla._frontend import storage
from lazyxla._torch_private import distributed as private

#: Our reduction for each `ReduceOp`. An average is a scaled sum, and so is the sum of scaled values.
_KINDS = {
    "SUM": "sum",
    "AVG": "sum",
    "PREMUL_SUM": "sum",
    "PRODUCT": "mul",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}
#: How many groups each set of ranks has made.
_groups_made = Counter[tuple[int, ...]]()


def _collective(method: Callable[..., None]) -> Callable[..., dist.Work]:
    """The method writes its first argument. CPU tensors go by way of the device, except those that hold objects."""

    @functools.wraps(method)
    def run(self: "ProcessGroupXla", *args: Any, **kwargs: Any) -> dist.Work:
        outputs, *others = short_forms.in_full(method.__name__, args, kwargs)
        originals = tensors_in(outputs)
        if self._objects.takes(method.__name__, tensors_in((outputs, others))):
            self._objects.run(method.__name__, outputs, *others)
            return Recorded(originals)
        staged = map_tensors(outputs, lambda x: x.detach().to("xla"))
        with torch.no_grad():
            method(self, staged, *map_tensors(others, lambda x: x.to("xla")))
            for original, written in zip(originals, tensors_in(staged)):
                if original.is_sparse or not storage.is_xla(original):
                    original.copy_(written)
        return Recorded(originals)

    return run


class ProcessGroupXla(dist.ProcessGroup):
    """What `init_process_group("xla")` and `new_group` make. Use it through the functions of `torch.distributed`."""

    def __init__(
        self, ranks: Sequence[int], store: dist.Store | None = None, timeout: timedelta = dist.default_pg_timeout
    ) -> None:
        self._group = groups.among(ranks)
        super().__init__(self._group.position, self._group.size)  # type: ignore[call-arg]
        self._name = self._description = ""
        self._timeout = timeout
        _groups_made[self._group.members] += 1
        #: PyTorch gives a new group the name of a destroyed one, whose unread messages it must not get.
        self._serial = _groups_made[self._group.members]
        store = store or dist.PrefixStore(f"objects/{list(ranks)}", topology.current().store)
        self._objects = ObjectGroup(self._group, store, timeout)
        #: The receives that have not been waited for, by source and tag.
        self._posted: dict[tuple[int | None, int], deque[messages.Receive]] = {}
        #: The receives of the block of coalesced calls that is open, if one is.
        self._coalesced: list[messages.Receive] | None = None
        if self._group.size > 1 and not topology.current().is_alone:
            mailbox.current()  # Now, so that no send has to wait for its target to listen.

    # PyTorch keeps these in a C++ backend, which a group written in Python does not have.

    supports_coalescing = supports_splitting = False

    def _get_backend(self, device: torch.device) -> Any:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        """None while the group is being made, when torch 2.16 would attach a recorder to each device's backend."""
        return [torch.device("cpu"), torch.device("xla")] if private.is_registered(self) else []

    def getBackendName(self) -> str:
        """The backend's name, `xla`."""
        return "xla"

    def getGroupName(self) -> str:
        """The name by which functional collectives find the group."""
        return self._name

    def setGroupName(self, name: str) -> None:
        """PyTorch calls this when it makes the group."""
        self._name = name

    def getGroupDesc(self) -> str:
        """The `group_desc` that `new_group` was given."""
        return self._description

    def setGroupDesc(self, description: str) -> None:
        """PyTorch calls this when it makes the group."""
        self._description = description

    def _reduction(self, options: object) -> tuple[str, float]:
        op: Any = getattr(options, "reduceOp", options) or dist.ReduceOp.SUM
        name = getattr(op, "op", op).name
        if name not in _KINDS:
            raise ValueError(f"The xla backend has no reduction {name}. The choices are {', '.join(_KINDS)}.")
        if name == "PREMUL_SUM":
            return "sum", float(op.__getstate__()[1])
        return _KINDS[name], 1 / self._group.size if name == "AVG" else 1.0

    def _gathered(self, x: Tensor) -> Tensor:
        return collectives.all_gather(x.unsqueeze(0), 0, self._group)

    @_collective
    def allreduce(self, tensors: list[Tensor], opts: object = None) -> None:
        """For `all_reduce`, with one collective for each dtype."""
        collectives.all_reduce_(tensors, *self._reduction(opts), self._group)

    @_collective
    def reduce(self, tensors: list[Tensor], opts: dist.ReduceOptions) -> None:
        """For `reduce`. Every rank computes the result, and only the root keeps it."""
        copies = tensors if opts.rootRank == self._group.position else [x.clone() for x in tensors]
        collectives.all_reduce_(copies, *self._reduction(opts), self._group)

    @_collective
    def broadcast(self, tensors: list[Tensor], opts: dist.BroadcastOptions | None = None) -> None:
        """For `broadcast`, with one collective for each dtype."""
        collectives.broadcast_(tensors, opts.rootRank if opts else 0, self._group)

    @_collective
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: object = None) -> None:
        """For `all_gather`. `outputs[i][rank]` gets that rank's `inputs[i]`."""
        for parts, x in zip(outputs, inputs, strict=True):
            _fill(parts, self._gathered(x))

    @_collective
    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: object = None) -> None:
        """For `all_gather_coalesced`. `outputs[rank][i]` gets that rank's `inputs[i]`."""
        for parts, x in zip(zip(*outputs), inputs, strict=True):
            _fill(parts, self._gathered(x))

    @_collective
    def all_gather_single(self, output: Tensor, x: Tensor, opts: object = None) -> None:
        """For `all_gather_into_tensor`. `output` gets the ranks' tensors end to end."""
        _fill([output], [self._gathered(x)])

    @_collective
    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: object = None) -> None:
        """`all_gather_single` for each output and its input."""
        _fill(outputs, list(map(self._gathered, inputs)))

    @_collective
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: dist.GatherOptions) -> None:
        """For `gather`. Every rank receives the tensors, and only the root keeps them."""
        gathered = self._gathered(inputs[0])
        if opts.rootRank == self._group.position:
            _fill(outputs[0], gathered)

    @_collective
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: dist.ScatterOptions) -> None:
        """For `scatter`. The root sends every part to every rank."""
        is_root = opts.rootRank == self._group.position
        parts = torch.stack(inputs[0] if is_root else [outputs[0]] * self._group.size)
        collectives.broadcast_([parts], opts.rootRank, self._group)
        _fill(outputs, [parts[self._group.position]])

    def _scattered(self, x: Tensor, options: object) -> Tensor:
        return collectives.reduce_scatter(x.reshape(-1), *self._reduction(options), 0, self._group)

    @_collective
    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: object = None) -> None:
        """For `reduce_scatter`. Each output gets the reduction of the ranks' parts for this rank."""
        _fill(outputs, [self._scattered(torch.stack(parts), opts) for parts in inputs])

    @_collective
    def reduce_scatter_single(self, output: Tensor, x: Tensor, opts: object = None) -> None:
        """For `reduce_scatter_tensor`. `x` holds the parts end to end."""
        _fill([output], [self._scattered(x, opts)])

    @_collective
    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: object = None) -> None:
        """`reduce_scatter_single` for each output and its input."""
        _fill(outputs, [self._scattered(x, opts) for x in inputs])

    @_collective
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: object = None) -> None:
        """For `all_to_all`. The parts may differ in size, so this waits for the other ranks."""
        self._exchange(outputs, inputs)

    @_collective
    def all_to_all_single(
        self, output: Tensor, x: Tensor, received: list[int], sent: list[int], opts: object = None
    ) -> None:
        """For `all_to_all_single`. `received` and `sent` are the parts' lengths, or empty for equal parts."""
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

    def _route(self, position: int | None) -> Route:
        if position is not None and not 0 <= position < self._group.size:
            raise ValueError(f"There is no rank {position} in a group of {self._group.size}")
        peer = None if position is None else self._group.members[position]
        return Route(f"{self._name}/{self._serial}", peer, self._timeout.total_seconds())

    def send(self, tensors: list[Tensor], target: int, tag: int = 0) -> dist.Work:
        """For `send` and `isend`. It does not wait for the receive."""
        (x,) = tensors
        messages.send(x, self._route(target), tag)
        return Recorded(tensors)

    def recv(self, tensors: list[Tensor], source: int | None, tag: int = 0) -> dist.Work:
        """For `recv` and `irecv`. The tensor has its value after `wait`."""
        (x,) = tensors
        self._posted = {key: receives for key, receives in self._posted.items() if receives}
        posted = self._posted.setdefault((source, tag), deque())
        receive = messages.Receive(x, self._route(source), tag, self._group.members, posted)
        if self._coalesced is not None:
            self._coalesced.append(receive)
        return receive

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> dist.Work:
        """For a receive with no source. It returns the source, and so waits on the host."""
        return self.recv(tensors, None, tag)

    def barrier(self, opts: object = None) -> dist.Work:
        """Runs the pending collectives, and waits for the group's other ranks."""
        if self._objects.is_in_background():
            self._objects.run("barrier", dist.BarrierOptions())
        else:
            host.rendezvous("barrier", ranks=self._group.members)
        return Recorded([])

    def _start_coalescing(self, device: torch.device) -> None:
        """The collectives of the block are part of one program anyway."""
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        """Nothing else waits for the block's receives."""
        receives, self._coalesced = self._coalesced or [], None
        return Recorded([x for receive in receives for x in receive.result()])

    def shutdown(self) -> None:
        """For `destroy_process_group`. Runs the pending collectives and sends, which other ranks may be waiting for."""
        engine.ranks.flush()

    allreduce_coalesced = allreduce
    # The names before torch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _fill(outputs: Sequence[Tensor], values: Tensor | Sequence[Tensor]) -> None:
    if len(outputs) != len(values):
        raise ValueError(f"The collective gives {len(values)} tensors, but {len(outputs)} were passed to hold them")
    for output, value in zip(outputs, values):
        if (output.numel(), output.dtype) != (value.numel(), value.dtype):
            raise ValueError(
                f"The collective gives {value.numel()} elements of {value.dtype}, which do not fit an output of "
                f"shape {list(output.shape)} and {output.dtype}"
            )
        output.copy_(value.reshape(output.shape))


def _create(options: Any, backend_options: object) -> ProcessGroupXla:
    place = topology.current()
    ranks = options.global_ranks_in_group or range(options.group_size)
    if not options.global_ranks_in_group and (options.group_rank, options.group_size) != (place.rank, place.world_size):
        raise ValueError(
            f"init_process_group got rank {options.group_rank} of {options.group_size}, but this process is rank "
            f"{place.rank} of {place.world_size}. Start the processes with spawn or torchrun."
        )
    return ProcessGroupXla(list(ranks), options.store, options.timeout)


#: A process may make its default group several times, and each group needs keys of its own in the store.
_generations = itertools.count()


def _rendezvous(url: str, **_: object) -> Iterator[tuple[dist.Store, int, int]]:
    place = topology.current()
    yield dist.PrefixStore(f"c10d/{next(_generations)}", place.store), place.rank, place.world_size


def register() -> None:
    # Dynamo would trace these as it cannot trace the C++ of other backends, as under `torch.compile` of DDP.
    kinds = ProcessGroupXla, Recorded, messages.Receive
    _torch_private.hide_all_from_dynamo(*map(vars, kinds), but=("getBackendName", "getGroupName"))
    dist.Backend.register_backend("xla", _create, extended_api=True, devices=["xla"])
    dist.register_rendezvous_handler("xla", _rendezvous)

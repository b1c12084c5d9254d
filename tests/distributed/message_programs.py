"""Cases for `native.py`: sends and receives, objects, and the ways to make a process group."""

import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from distributed.twins import like_gloo, noise, process_group, steadily
from harness import counting
from plugins.forms import forms_of
from torch import nn

import lazyxla
import torch_xla.core.xla_model as xm


@like_gloo
def rings(device, rank, world):
    """Every rank sends first, with a new tag in each step."""
    left, right = (rank - 1) % world, (rank + 1) % world

    def step(index):
        mine, theirs = noise(3, 2, seed=rank + index).to(device), torch.zeros(3, 3, 2, device=device)
        sending = dist.isend(mine * 2, right, tag=index)
        dist.recv(theirs[0], left, tag=index)
        sending.wait()
        dist.all_reduce(mine)
        batch = [dist.P2POp(dist.isend, theirs[0] + 1, peer, tag=tag) for tag, peer in enumerate([right, left])]
        batch += [dist.P2POp(dist.irecv, theirs[1 + tag], peer, tag=tag) for tag, peer in enumerate([left, right])]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        return mine, theirs

    return steadily(step, device, warm_up=1)


@like_gloo
def messages_out_of_order(device, rank, world):
    dtypes = [torch.bool, torch.bfloat16, torch.int64, torch.complex64]
    values = [(noise(4, seed=1) * 9).relu().to(device, dtype) for dtype in dtypes]
    values += [torch.tensor(2.5, device=device), torch.ones(0, device=device)]
    got, first, second = list(map(torch.zeros_like, values)), *torch.zeros(2, 2, device=device)
    other_group, total = dist.new_group([0, 1]), torch.ones(1, device=device)
    if rank == 0:
        works = [dist.isend(-values[2], 1, other_group, tag=2)]
        works += [dist.isend(x, 1, tag=tag) for tag, x in enumerate(values)]
        works += [dist.isend(first + number, 1, tag=9) for number in (1, 2)]
    dist.all_reduce(total)
    if rank == 1:
        for tag in reversed(range(len(got))):
            dist.recv(got[tag], 0, tag=tag)
        works = [dist.irecv(x, 0, tag=9) for x in (first, second)][::-1]
        got.append(torch.zeros_like(values[2]))
        dist.recv(got[-1], 0, other_group, tag=2)
    for work in works if rank < 2 else ():
        work.wait()
    return got, first, second, total


@like_gloo
def messages_from_anyone(device, rank, world):
    x = torch.full((2,), float(rank), device=device)
    if rank:
        return dist.send(x, 0)
    return dict(sorted((dist.recv(x), x.tolist()) for _ in range(world - 1)))


@like_gloo
def two_stages(device, rank, world):
    """Each stage runs all its forward passes, and then the backward passes in reverse."""
    stage = nn.Linear(3, 3).to(device)
    optimizer, is_last = torch.optim.SGD(stage.parameters(), 0.1), rank == world - 1

    def step(index):
        optimizer.zero_grad()
        passes = []
        for x in noise(2, 4, 3, seed=index).to(device):
            x = x.clone()
            if rank:
                dist.recv(x, rank - 1)
            y = stage(x.requires_grad_()).tanh()
            if not is_last:
                dist.send(y.detach(), rank + 1)
            passes.append((x, y))
        for x, y in reversed(passes):
            grad = torch.ones_like(y)
            if not is_last:
                dist.recv(grad, rank + 1)
            y.backward(grad)
            if rank:
                dist.send(x.grad, rank - 1)
        optimizer.step()

    steadily(step, device)
    return stage.state_dict()


@like_gloo
def pipelines(device, rank, world):
    from torch.distributed import pipelining

    results = []
    for kind in pipelining.ScheduleGPipe, pipelining.Schedule1F1B:
        model = nn.Linear(3, 3).to(device)
        stage = pipelining.PipelineStage(model, rank, world, torch.device(device))
        schedule, optimizer = kind(stage, 4, nn.functional.mse_loss), torch.optim.SGD(model.parameters(), 0.1)

        def step(index, schedule=schedule, optimizer=optimizer):
            x = noise(8, 3, seed=index).to(device)
            optimizer.zero_grad()
            schedule.step(x) if rank == 0 else schedule.step(target=x)
            optimizer.step()

        steadily(step, device)
        results.append(model.state_dict())
    return results


@like_gloo
def methods_of_a_group(device, rank, world):
    """They take one tensor too, as DDP's `join` gives them."""
    group, is_root = dist.group.WORLD, rank == 1
    values = list(noise(5, 3, seed=rank).to(device).clone())
    gathered, everyones = (list(torch.zeros(world, 3, device=device)) for _ in range(2))
    group.allreduce(values[0], dist.ReduceOp.MAX).wait()
    group.broadcast(values[1], root=1).wait()
    group.allgather(everyones, values[2]).wait()
    group.gather(gathered if is_root else [], values[2], 1).wait()
    group.scatter(values[3], everyones if is_root else [], 1).wait()
    return values, gathered, dist.all_reduce(values[4], async_op=True).get_future().wait()


def objects(rank, world):
    """Pickles of new lengths compile nothing, and another thread may exchange some while this one does."""

    def exchange(length):
        gathered, shared, own = [None] * world, ["x" * length * (rank + 1)], [None]
        dist.all_gather_object(gathered, "a" * length * rank)
        dist.broadcast_object_list(shared, 1)
        dist.scatter_object_list(own, gathered if rank == 0 else None)
        dist.gather_object(own[0], gathered if rank == 1 else None, 1)
        dist.barrier()
        assert (gathered, shared) == (["a" * length * other for other in range(world)], ["x" * length * 2])
        done.append(length)

    with process_group("xla"), counting() as cost:
        done, background = [], threading.Thread(target=exchange, args=[7])
        background.start()
        for length in 1, 300, 5000:
            exchange(length)
            sent = [{"text": "b" * length * (rank + 1)}]
            dist.send_object_list(sent, 1) if rank == 0 else rank == 1 and dist.recv_object_list(sent, 0)
            assert rank > 1 or sent == [{"text": "b" * length}]
        background.join()
    assert sorted(done) == [1, 7, 300, 5000] and cost.compiles == 0


def messages_with_bad_values(rank, world):
    """The receiver learns that the sender's index was bad, and the next message is good."""
    with process_group("xla"):
        for is_known_before in False, True:
            x = torch.ones(4).to("xla")[torch.tensor([1 if rank else 9]).to("xla")]
            if is_known_before:
                lazyxla.sync()
                lazyxla.wait()
            dist.recv(x, 0, tag=5) if rank else dist.send(x, 1, tag=5)
            with pytest.raises(RuntimeError, match="Rank 0 sent") if rank else pytest.raises(IndexError, match="9"):
                lazyxla.sync(wait=True)
            x = torch.full((1,), 3.0 + rank).to("xla")
            dist.recv(x, 0, tag=5) if rank else dist.send(x, 1, tag=5)
            assert x.item() == 3
        with pytest.raises(ValueError, match="no rank 7"):
            dist.isend(x, group_dst=7)


def messages_of_a_gpu(rank, world):
    with process_group("xla"), forms_of("cuda"):
        x = noise(5, seed=rank).to("xla")
        dist.send(x, 1 - rank)
        dist.recv(x, 1 - rank)
        assert torch.equal(x.cpu(), noise(5, seed=1 - rank))


def coalesced_calls(rank, world):
    with process_group("xla"):
        mine, theirs = torch.full((2,), float(rank), device="xla"), torch.empty(2, device="xla")
        with dist._coalescing_manager(device=mine.device):
            dist.irecv(theirs, 1 - rank), dist.isend(mine, 1 - rank)
        assert theirs.tolist() == [1 - rank] * 2


def polled_and_stale_messages(rank, world):
    other, x = 1 - rank, torch.zeros(2, device="xla")
    for value in 1, 2:
        dist.init_process_group("xla", init_method="xla://")
        receive = dist.irecv(x, other)
        assert not receive.is_completed()
        dist.barrier()
        dist.isend(torch.full_like(x, value), other)
        dist.isend(torch.full_like(x, -1), other)  # Nobody receives this, not even in the next group.
        while not receive.is_completed():
            pass
        assert x.tolist() == [value, value]
        with pytest.raises(RuntimeError, match=r"has waited 0\.1 s"):
            dist.irecv(torch.zeros(1), other, tag=5).wait(timedelta(seconds=0.1))
        dist.barrier()
        dist.destroy_process_group()


def channels(rank, world):
    x = torch.full((2,), float(rank), device="xla")
    xm.send(x + 1, 10 + (rank + 1) % world)
    assert xm.recv(x, 10 + rank).tolist() == x.tolist() == [(rank - 1) % world + 1] * 2
    xm.rendezvous("claimed")
    with pytest.raises(ValueError, match="which leads to rank"):
        xm.recv(x, 10 + (rank + 1) % world)


def ways_to_start(rank, world):
    torch.accelerator.set_device_index(rank)
    own = torch.device("xla", rank)
    for backend, device_id in ("xla", own), (None, own), (None, rank), (None, None), ("cpu:gloo,xla:xla", own):
        dist.init_process_group(backend, init_method="xla://", device_id=device_id)
        totals = [torch.ones(1, device=own), torch.ones(1)]
        for total in totals:
            dist.all_reduce(total, group=dist.new_group())
        dist.barrier(device_ids=[rank])
        assert [total.item() for total in totals] == [world, world]
        dist.destroy_process_group()
    with pytest.raises(RuntimeError, match="no device xla:9"):
        dist.init_process_group(init_method="xla://", device_id=torch.device("xla", 9))

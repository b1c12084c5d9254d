"""Cases for `native.py`: meshes, DTensor and tensor parallelism."""

import io
import itertools

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from distributed.twins import Block, like_gloo, noise, process_group, steadily, train
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

import lazyxla


def grid(device, world):
    return init_device_mesh(device, (world // 2, 2), mesh_dim_names=("dp", "tp"))


@like_gloo
def meshes(device, rank, world):
    mesh, first_two, results = grid(device, world), DeviceMesh(device, [0, 1]), []
    assert mesh.device_type == mesh["tp"].device_type == device
    for part in mesh["dp"], mesh["tp"], mesh._flatten(), *[first_two] * (rank < 2):
        total = torch.full((3,), rank + 1.0, device=device)
        dist.all_reduce(total, group=part.get_group())
        results += [total, part.get_local_rank(), dist.get_process_group_ranks(part.get_group())]
    return results, mesh.get_coordinate()


@like_gloo
def functional_collectives(device, rank, world):
    mesh, x = init_device_mesh(device, (world,)), noise(2 * world, world, seed=rank).to(device).requires_grad_()
    own = x.detach()
    results = [
        functional.broadcast(own, 1, mesh),
        functional.all_reduce(own, "max", mesh),
        functional.all_gather_tensor(own, 1, mesh),
        functional.all_to_all_single(own, None, None, mesh),
        functional.permute_tensor(own.flatten(), [(other + 1) % world for other in range(world)], mesh),
        *functional.all_reduce_coalesced([own, own[0]], "sum", mesh),
        *functional.all_gather_into_tensor_coalesced([own, own[0]], mesh),
        *functional.reduce_scatter_tensor_coalesced([own, own[0]], "sum", [0, 0], mesh),
    ]
    (functional.all_gather_tensor_autograd(x, 0, mesh).sin() * rank).sum().backward()
    return [result + 0 for result in results], x.grad


@like_gloo
def redistribution(device, rank, world):
    """With uneven shards, of which some are empty on four ranks."""
    mesh, results = init_device_mesh(device, (world,)), []
    for source, target in itertools.permutations([Shard(0), Shard(1), Replicate()], 2):
        spread = distribute_tensor(noise(5, 3, seed=rank).requires_grad_(), mesh, [source])
        assert isinstance(spread, DTensor) and spread.device.type == device
        moved = spread.redistribute(placements=[target])
        (whole := moved.sin().full_tensor()).square().sum().backward()
        results += [moved, whole, spread.grad]
    partial = DTensor.from_local(noise(5, 3, seed=rank).to(device), mesh, [Partial()])
    results += [partial.redistribute(placements=[target]) for target in (Shard(0), Replicate())]
    results.append(distribute_tensor(noise(5, 3, seed=rank), mesh, [Shard(0)], src_data_rank=None))
    square = distribute_tensor(noise(5, 5, seed=0), grid(device, world), [Shard(0), Shard(1)])
    results += [(square @ square.t()).softmax(0).full_tensor(), square.mean().full_tensor()]
    return results, distribute_module(nn.Linear(2, 2), mesh).state_dict()


@like_gloo
def saved_dtensors(device, rank, world):
    spread = distribute_tensor(noise(5, 3, seed=0).requires_grad_(), init_device_mesh(device, (world,)), [Shard(0)])
    stream = io.BytesIO()
    torch.save(spread, stream)
    loaded = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    assert loaded.device.type == loaded.to_local().device.type == device and loaded.requires_grad
    return loaded.full_tensor(), torch.load(io.BytesIO(stream.getvalue()), "cpu", weights_only=False)


def random_dtensors(rank, world):
    """Replicas are equal, shards differ, and a seed brings the same numbers again."""

    def draw():
        torch.manual_seed(3)
        weight = nn.init.normal_(dtensor.empty(4, 64, device_mesh=mesh, placements=placements))
        own = torch.Generator("xla").manual_seed(5)
        drawn = [weight, dtensor.rand(4, 64, device_mesh=mesh, placements=placements)]
        drawn += [torch.empty_like(weight).uniform_(generator=own) for _ in range(2)]
        drawn += [nn.functional.dropout(torch.ones_like(weight)) for _ in range(2)]
        return torch.stack([x.to_local() for x in drawn]), torch.rand(2, device="xla")

    with process_group("xla"):
        mesh, placements = grid("xla", world), [Replicate(), Shard(0)]
        (shards, plain), (again, _) = draw(), draw()
        everyones = lazyxla.distributed.all_gather(shards[None]).cpu()
        assert torch.equal(shards, again) and lazyxla.distributed.all_gather(plain).unique().numel() == 2
        assert torch.equal(everyones[:2], everyones[-2:])
        assert len(everyones[:2].flatten(0, 2).unique(dim=0)) == 2 * 6 * 2


def split_block(block, mesh):
    return parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


@like_gloo
def tensor_parallel(device, rank, world):
    model = split_block(Block(5, 8).to(device), init_device_mesh(device, (world,)))
    return train(model, torch.optim.AdamW(model.parameters()), device, seed=0), model.state_dict()


@like_gloo
def sequence_and_loss_parallel(device, rank, world):
    mesh = init_device_mesh(device, (world,))
    model = nn.Sequential(nn.Embedding(12, 4), Block(4, 8), nn.Linear(4, 12)).to(device)
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1.norm": SequenceParallel(),
        "1.up": ColwiseParallel(input_layouts=Shard(1)),
        "1.down": RowwiseParallel(output_layouts=Shard(1)),
        "2": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
    optimizer = torch.optim.SGD(parallelize_module(model, mesh, plan).parameters(), 0.1, momentum=0.9, foreach=True)

    def step(index):
        tokens = (noise(2, 4, seed=index).sigmoid() * 12).long().to(device)
        optimizer.zero_grad()
        with loss_parallel():
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss.detach(), norm

    return steadily(step, device), model.state_dict()

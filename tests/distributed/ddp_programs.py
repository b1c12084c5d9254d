"""Cases for `native.py`: the options of `DistributedDataParallel`."""

import torch
from distributed.twins import like_gloo, network, noise, steadily, train
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel


def trained(model, device, rank, warm_up=3, programs=1):
    """DDP makes its buckets anew in the second step, so the third is the first of the steady ones."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    losses = train(model, optimizer, device, rank, steps=warm_up + 2, warm_up=warm_up, programs=programs)
    return losses, model.state_dict()


@like_gloo
def ddp_with_device_ids(device, rank, world):
    """DDP moves the inputs to the device that is named."""
    options = {"device_ids": [rank], "output_device": rank} if device == "xla" else {}
    model = DistributedDataParallel(
        nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3, affine=False)).to(device), **options
    )
    return trained(model, device, rank), model(noise(2, 5, seed=rank))


@like_gloo
def ddp_under_compile(device, rank, world):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3, affine=False)).to(device))
    model.compile(**{} if device == "xla" else {"backend": "aot_eager"})
    return trained(model, device, rank)


class Branches(nn.Module):
    """No rank uses the last branch."""

    def __init__(self, used):
        super().__init__()
        self.used, self.branches = used, nn.ModuleList(nn.Linear(5, 3) for _ in range(3))

    def forward(self, x):
        return sum(self.branches[index](x) for index in self.used)


@like_gloo
def ddp_with_unused_parameters(device, rank, world):
    """A rank that has an unused parameter reads whether the others have used it."""
    results = []
    for used, programs in ([rank % 2], 2), ([0, 1, 2], 1):
        model = DistributedDataParallel(Branches(used).to(device), find_unused_parameters=True)
        results += [trained(model, device, rank, programs=programs), [x.grad for x in model.parameters()]]
    return results


@like_gloo
def ddp_with_a_static_graph(device, rank, world):
    model = DistributedDataParallel(Branches([0, 1]).to(device), static_graph=True, gradient_as_bucket_view=True)
    return trained(model, device, rank, warm_up=4), [x.grad for x in model.parameters()]


@like_gloo(rtol=2e-3, atol=1e-4)
def ddp_with_hooks(device, rank, world):
    results = []
    for hook in default_hooks.allreduce_hook, default_hooks.fp16_compress_hook:
        model = DistributedDataParallel(network().to(device), bucket_cap_mb=1e-4)
        model.register_comm_hook(None, hook)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def step(index, model=model, optimizer=optimizer):
            first, second = noise(2, 4, 5, seed=index + 10 * rank).to(device)
            optimizer.zero_grad()
            with model.no_sync():
                model(first).square().mean().backward()
            model(second).square().mean().backward()
            optimizer.step()

        steadily(step, device, steps=5, warm_up=3)
        results.append(model.state_dict())
    return results


@like_gloo
def ddp_with_uneven_inputs(device, rank, world):
    model = DistributedDataParallel(Branches([rank % 2]).to(device), find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with model.join():
        train(model, optimizer, device, rank, steps=1 + rank, warm_up=world)
    return model.state_dict()


@like_gloo
def ddp_with_sparse_gradients(device, rank, world):
    model = DistributedDataParallel(nn.Embedding(6, 2, sparse=True).to(device))
    model(torch.tensor([0, rank + 1, 0]).to(device)).square().sum().backward()
    grad = model.module.weight.grad.coalesce()
    return grad.indices(), grad.values()

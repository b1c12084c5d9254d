"""Trains the digits network on two processes, with batch norm over both of their batches."""

import torch
import torch.nn.functional as F
from digits import BATCH, EPOCHS, accuracy, digits, network
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import lazyxla
from lazyxla import distributed


def train(rank: int) -> None:
    torch.manual_seed(rank)
    images, held_out_images, labels, held_out_labels = digits()
    model = distributed.SyncBatchNorm.convert_sync_batchnorm(network()).to("xla")
    distributed.broadcast_parameters(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

    data, ranks = TensorDataset(images, labels), distributed.world_size()
    sampler: DistributedSampler[int] = DistributedSampler(data, ranks, rank)
    loader = distributed.DeviceLoader(DataLoader(data, BATCH // ranks, sampler=sampler, drop_last=True))
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            distributed.optimizer_step(optimizer)
        schedule.step()
        if rank == 0:
            print(f"epoch {epoch + 1:2}: loss {loss.item():.3f}")
    if rank == 0:
        print(f"held-out accuracy: {accuracy(model, held_out_images, held_out_labels):.1%}")
        print(f"compiles: {lazyxla.metrics.compiles()}")


if __name__ == "__main__":
    distributed.spawn(train, processes=2)

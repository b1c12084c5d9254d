"""Programs that check themselves on every rank: `python programs.py NAME...`, by `spawn` or under `torchrun`."""

import contextlib
import copy
import functools
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from launches import run_cases
from plugins.forms import forms_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lazyxla
import torch_xla
import torch_xla.core.functions as xf
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from lazyxla._backend import cpu_transport, topology
from lazyxla._engine.engine import engine
from torch_xla.distributed import fsdp
from torch_xla.distributed.fsdp.wrap import size_based_auto_wrap_policy
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

FSDP = fsdp.XlaFullyShardedDataParallel


def close(got, want, **tolerance):
    torch.testing.assert_close(lazyxla.to_cpu(got), want, equal_nan=True, check_dtype=not tolerance, **tolerance)


def near(got, want):
    close(got, want, rtol=1e-3, atol=1e-4)


def collectives(rank, world):
    everyone = torch.randn(world, 2 * world, 3)
    everyone[-1, 0, 0] = torch.nan
    flags, own = everyone > 0, everyone[rank].to(f"xla:{xr.local_ordinal()}")
    halves = [list(range(0, world, 2)), list(range(1, world, 2))]
    uneven = [[0], list(range(world - 1, 0, -1))]
    listed = [own.clone(), flags[rank].long().to("xla"), own.double()]
    xm.all_reduce(xm.REDUCE_SUM, listed, scale=2)
    copied = [own.clone(), own.bfloat16(), flags[rank].to("xla"), torch.complex(own, -own)]
    xm.collective_broadcast(copied, root_ordinal=1)
    pairs = [
        (xm.all_reduce(xm.REDUCE_SUM, own, 0.5), everyone.sum(0) / 2),
        (xm.all_reduce(xm.REDUCE_MUL, own), everyone.prod(0)),
        (xm.all_reduce(xm.REDUCE_MIN, own), everyone.amin(0)),
        (xm.all_reduce(xm.REDUCE_MAX, own), everyone.amax(0)),
        (xm.all_reduce(xm.REDUCE_AND, flags[rank].to("xla")), flags.all(0)),
        (xm.all_reduce(xm.REDUCE_OR, flags[rank].to("xla")), flags.any(0)),
        (xm.all_reduce(xm.REDUCE_SUM, own, groups=halves), everyone[rank % 2 :: 2].sum(0)),
        (listed, [everyone.sum(0) * 2, flags.sum(0) * 2, everyone.double().sum(0) * 2]),
        (copied, [everyone[1], everyone[1].bfloat16(), flags[1], torch.complex(everyone[1], -everyone[1])]),
        (xm.all_gather(own, dim=1), torch.cat(list(everyone), 1)),
        (xm.all_gather(own[1, 1]), everyone[:, 1, 1]),
        (xm.all_gather(own, groups=uneven), everyone[uneven[rank > 0]].flatten(0, 1)),
        (xm.all_gather(own[:0]), everyone[0, :0]),
        (xm.reduce_scatter(xm.REDUCE_SUM, own.t(), 1.0, 1, world), everyone.sum(0).t().chunk(world, 1)[rank]),
        (xm.reduce_scatter(xm.REDUCE_MAX, own, 1.0, 0, world), everyone.amax(0).chunk(world)[rank]),
        (xm.all_to_all(own, 0, 1, world), torch.cat([part.chunk(world)[rank] for part in everyone], 1)),
        (
            xm.collective_permute(own, [[r, r + 1] for r in range(world - 1)]),
            everyone[rank - 1] if rank else torch.zeros(own.shape),
        ),
    ]
    close(*map(list, zip(*pairs)))

    x = everyone[rank, 1:].to("xla").requires_grad_()
    whole = everyone[:, 1:].clone().requires_grad_()
    (
        xf.all_gather(x, 1).sin().sum() * (rank + 1) + sum(xf.all_reduce(kind, x).sum() for kind in ("sum", "max"))
    ).backward()
    (whole.sin().sum() * sum(range(world + 1)) + (whole.sum() + whole.amax(0).sum()) * world).backward()
    near(x.grad, whole.grad[rank])


def uneven_graphs(rank, world):
    """Ranks agree on the order of their collectives and on nothing else."""
    sums = [xm.all_reduce(xm.REDUCE_SUM, torch.full((4,), value, device="xla")) for value in (1.0, 100.0, 7.0)]
    if rank == 0:
        assert sums[2].tolist() == [7 * world] * 4
    del sums[2]
    ranks = xm.all_gather(torch.full((1,), rank, device="xla"))
    assert [x.tolist() for x in (*sums, ranks)] == [[world] * 4, [100 * world] * 4, list(range(world))]
    read_by_one = xm.all_reduce(xm.REDUCE_SUM, torch.ones((), device="xla"))
    if rank == 0:
        assert read_by_one.item() == world
    assert xm.rendezvous("payloads", b"x" * 700 * rank) == [b"x" * 700 * other for other in range(world)]
    assert xm.xla_rendezvous(bytes([rank])) == [bytes([other]) for other in range(world)]
    assert (xm.xla_device_kind(), xm.xla_replication_devices()[rank]) == ("cpu", f"CPU:{rank}")
    assert xm.mesh_reduce("values", {"rank": rank}, lambda values: [v["rank"] for v in values]) == list(range(world))


def sync_batch_norm(rank, world):
    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")
    cases = [
        ((6,), xf.SyncBatchNorm, False),
        ((3, 5), nn.SyncBatchNorm, False),
        ((3, 8, 32, 32), xf.SyncBatchNorm, False),
    ]
    cases += [((3, *[2] * extra), xf.SyncBatchNorm, True) for extra in range(4)] + [((3,), nn.SyncBatchNorm, True)]
    for shape, kind, is_bounded in cases:
        # Unequal batches, the last of which is empty if there are many, around a large mean.
        sizes = [4, 3, 2, 0][:world]
        whole = (torch.randn(sum(sizes), *shape) + 1000).double().requires_grad_()
        target = torch.randn(whole.shape)
        reference = [nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d][len(shape) - 1](shape[0]).double()
        synced = kind.convert_sync_batchnorm(copy.deepcopy(reference).float()).to("xla")
        want = reference(whole)
        ((want * target).sum() / world + want.sum() / world).backward()
        torch.optim.SGD(reference.parameters(), lr=0.01).step()

        batch = [whole.detach().float().split(sizes)[rank], target.split(sizes)[rank]]
        x, weights = lazyxla.bounded(batch, 0, 5) if is_bounded else lazyxla.to_device(batch)
        got = synced(x.requires_grad_())
        ((got * weights).sum() + got.sum()).backward()
        xm.optimizer_step(torch.optim.SGD(synced.parameters(), lr=0.01))
        tolerance = {"rtol": 1e-3, "atol": 1e-3}
        close([got, x.grad / world], [want.split(sizes)[rank], whole.grad.split(sizes)[rank]], **tolerance)
        close(synced.state_dict(), reference.state_dict(), **tolerance)


def c10d(rank, world):
    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")
    everyone = torch.randn(world, world, 2)
    own = everyone[rank].to("xla")
    mean, root, reduced = own.clone(), own.clone(), own.clone()
    parts, whole, part, swapped = (
        [torch.empty_like(own) for _ in range(world)],
        own.new_empty(world * world, 2),
        own.new_empty(2),
        torch.empty_like(own),
    )
    dist.all_reduce(mean, dist.ReduceOp.AVG, async_op=True).wait()
    dist.broadcast(root, 1)
    dist.reduce(reduced, 1, dist.ReduceOp.MAX)
    dist.all_gather(parts, own)
    dist.all_gather_into_tensor(whole, own)
    dist.reduce_scatter(part, list(own))
    dist.all_to_all_single(swapped, own)
    close([mean, root, reduced], [everyone.mean(0), everyone[1], everyone.amax(0) if rank == 1 else everyone[rank]])
    close(
        [parts, whole, part, swapped],
        [list(everyone), everyone.flatten(0, 1), everyone.sum(0)[rank], everyone[:, rank]],
    )
    group = dist.group.WORLD
    results = [
        functional.all_reduce(own, "sum", group),
        functional.all_gather_tensor(own, 0, group),
        functional.reduce_scatter_tensor(own, "sum", 0, group),
    ]
    close(
        [result + 0 for result in results], [everyone.sum(0), everyone.flatten(0, 1), everyone.sum(0)[rank : rank + 1]]
    )

    ragged = own.new_empty(world * (rank + 1))
    dist.all_to_all_single(
        ragged, own.new_full((sum(range(world + 1)),), rank), [rank + 1] * world, list(range(1, world + 1))
    )
    assert ragged.tolist() == [other for other in range(world) for _ in range(rank + 1)]
    dist.scatter(part, list(own) if rank == 0 else None, 0)
    dist.gather(own * 2, parts if rank == 0 else None, 0)
    close([part, parts], [everyone[0, rank], list(everyone * (2 if rank == 0 else 1))])
    pair = dist.new_group([0, world - 1])
    if rank in (0, world - 1):
        dist.all_reduce(own, group=pair)
        dist.send(own * 3, world - 1) if rank == 0 else dist.recv(own, 0)
        close(own, (everyone[0] + everyone[-1]) * (3 if rank else 1))
    objects = [None] * world
    dist.all_gather_object(objects, "a" * rank)
    assert objects == ["a" * other for other in range(world)]
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("xla", init_method="xla://")
    dist.barrier()


def network():
    model = nn.Sequential(nn.Linear(5, 21), nn.Tanh(), nn.Linear(21, 21), nn.Tanh(), nn.Linear(21, 5), nn.Linear(5, 21))
    model[5].weight = model[0].weight
    return model


def trains_like_one_process(
    rank, world, wrap, make_optimizer=None, step=lambda model, optimizer: optimizer.step(), clip=None
):
    reference = network()
    model = wrap(copy.deepcopy(reference).to("xla"))
    optimizer = (make_optimizer or torch.optim.Adam)(model.parameters(), lr=0.01)
    expected = torch.optim.Adam(reference.parameters(), lr=0.01)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in (optimizer, expected)]
    for index in range(6):
        compiles = lazyxla.metrics.compiles()
        batch = torch.randn(2, world, 3, 5)
        optimizer.zero_grad(), expected.zero_grad()
        with getattr(model, "no_sync", torch.enable_grad)():
            model(batch[0, rank].to("xla")).square().mean().backward()
        model(batch[1, rank].to("xla")).square().mean().backward()
        (reference(batch).square().mean() * 2).backward()
        if clip:
            nn.utils.clip_grad_norm_(reference.parameters(), clip)
        step(model, optimizer), expected.step()
        [schedule.step() for schedule in schedules]
        assert index < 3 or lazyxla.metrics.compiles() == compiles, f"step {index} compiled"
    probe = torch.randn(4, 5)
    with torch.no_grad():
        near(model(probe.to("xla")), reference(probe))
    return model, optimizer, reference


def data_parallel(rank, world):
    def desynchronised(model):
        model[2].bias.data.add_(rank)
        xm.broadcast_master_param(model)
        return model

    before = lazyxla.metrics.counters().get("xla::all_reduce", 0)
    trains_like_one_process(rank, world, desynchronised, step=lambda model, optimizer: xm.optimizer_step(optimizer))
    assert lazyxla.metrics.counters()["xla::all_reduce"] - before == 6
    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")
    trains_like_one_process(rank, world, DistributedDataParallel)
    trains_like_one_process(rank, world, functools.partial(DistributedDataParallel, gradient_as_bucket_view=True))


def captured(rank, world):
    """The last rank runs its Python throughout, so its peers' replays must issue the very same collectives."""

    def replays(wrap, update):
        reference = network()
        model = wrap(copy.deepcopy(reference).to("xla"))
        optimizer, expected = (torch.optim.Adam(each.parameters(), 0.01) for each in (model, reference))

        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            update(optimizer)
            return xm.all_reduce("sum", loss.detach(), 1 / world)

        step, before = step if rank == world - 1 else lazyxla.capture(step), lazyxla.metrics.counters()
        for batch in torch.randn(10, world, 3, 5):
            expected.zero_grad()
            (loss := reference(batch).square().mean()).backward()
            expected.step()
            near(step(batch[rank].to("xla")), loss.detach())
        return lazyxla.metrics.counters().get("CaptureReplay", 0) - before.get("CaptureReplay", 0)

    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")
    counts = [replays(lambda model: model, xm.optimizer_step)]
    counts += [replays(wrap, lambda optimizer: optimizer.step()) for wrap in (DistributedDataParallel, FSDP)]
    assert rank == world - 1 or min(counts) >= 4, counts


def changing_shapes(rank, world):
    """Each rank has batches of its own sizes, and so its own bounds. A gather of all their rows is not padded."""
    reference = network()
    model = copy.deepcopy(reference).to("xla")
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)]
    for step, rows in enumerate([3, 9, 5, 8, 4, 7]):
        compiles, batches = lazyxla.metrics.compiles(), [torch.randn(rows * (1 + 9 * each), 5) for each in range(world)]
        [each.zero_grad() for each in optimizers]
        model(batches[rank].to("xla")).square().mean().backward()
        (sum(reference(batch).square().mean() for batch in batches) / world).backward()
        xm.optimizer_step(optimizers[0]), optimizers[1].step()
        assert step < 2 or lazyxla.metrics.compiles() == compiles, f"step {step} compiled"
    near(model.state_dict(), reference.state_dict())
    for rows in range(2, 8):
        everyone = torch.randn(world, rows, 3)
        near(xm.all_gather(everyone[rank].to("xla").cumsum(0)).softmax(0), everyone.cumsum(1).flatten(0, 1).softmax(0))


def zero(rank, world):
    make = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam, max_norm=0.1)
    model, optimizer, _ = trains_like_one_process(rank, world, lambda model: model, make, clip=0.1)
    state = lazyxla.to_cpu(optimizer.state_dict())
    assert state["state"][2]["exp_avg"].numel() == -(-21 * 21 // world)
    restored = make(model.parameters(), lr=5.0)
    restored.load_state_dict(state)
    close(restored.state_dict()["state"], state["state"])
    assert restored.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]


def zero_options(rank, world):
    def count(kind):
        return lazyxla.metrics.counters().get(f"xla::{kind}", 0)

    def lazily(params, **options):
        caps = {"bucket_cap_mb_all_gather": 1e-6, "bucket_cap_mb_reduce_scatter": 1e-6}
        made = ZeroRedundancyOptimizer(params, torch.optim.Adam, grad_clipping=False, lazy_init=True, **caps, **options)
        with pytest.raises(RuntimeError, match="init_zero"):
            made.state_dict()
        made.init_zero()
        return made

    before = count("all_gather"), count("reduce_scatter")
    model, _, _ = trains_like_one_process(rank, world, lambda model: model, lazily)
    assert count("all_gather") - before[0] == count("reduce_scatter") - before[1] == 6 * len(list(model.parameters()))

    def master_weight(grads, **options):
        """After one step from 0. The sum of 256 and 1 is 256 in bfloat16."""
        weight = nn.Parameter(torch.zeros(world, dtype=torch.bfloat16, device="xla"))
        optimizer = ZeroRedundancyOptimizer(
            [weight], torch.optim.SGD, None, False, save_master_weights=True, lr=1, **options
        )
        for grad in grads:
            (weight * grad).sum().backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        return optimizer.state_dict()["sharded_master_weights"][0].item()

    assert [master_weight([256, 1], use_grad_acc_hook=flag) for flag in (False, True)] == [-256, -257]
    assert [master_weight([2 if rank else 512], higher_cc_precision=flag) for flag in (False, True)] == [-256, -257]


def bucketized(rank, world):
    everyone = [torch.randn(world, 2, 2 * world), torch.randn(world, 3, world).double(), torch.randn(world, 1, world)]
    for cap, collectives in (160, 2), (1e-6, 3):
        own, before = [x[rank].to("xla") for x in everyone], lazyxla.metrics.counters()
        gathered = xm.all_gather_bucketized(own, 1, bucket_cap_mb=cap)
        parts = [x.new_empty(len(x), x.shape[1] // world) for x in own]
        xm.reduce_scatter_bucketized("sum", own, 0.5, -1, world, output=parts, bucket_cap_mb=cap)
        xm.all_reduce_bucketized_gradients(own, 2.0, None, True, cap)
        for name in "xla::all_gather", "xla::reduce_scatter", "xla::all_reduce":
            assert lazyxla.metrics.counters()[name] - before.get(name, 0) == collectives
        want = [(torch.cat(list(x), 1), x.sum(0).chunk(world, 1)[rank] / 2, x.sum(0) * 2) for x in everyone]
        close(list(zip(gathered, parts, own)), want)
    assert xm.do_on_ordinals(lambda x: x.device.type, [own[0]], ordinals=[1]) == ("cpu" if rank == 1 else None)


def sharded(rank, world):
    def nested(model):
        model[2] = FSDP(fsdp.checkpoint_module(model[2]), shard_param_on_dim_0=True)
        model[4] = fsdp.checkpoint_module(FSDP(model[4]))
        return FSDP(model, disable_reshard_on_root=False)

    def clipped(model, optimizer):
        model.clip_grad_norm_(0.1)
        optimizer.step()

    policy = functools.partial(size_based_auto_wrap_policy, min_num_params=100)
    for name, wrap in [
        ("nested", nested),
        ("flat", lambda model: FSDP(model, flatten_parameters=True, auto_wrap_policy=policy)),
    ]:
        model, _, reference = trains_like_one_process(rank, world, wrap, step=clipped, clip=0.1)
        held, total = (sum(p.numel() for p in each.parameters()) for each in (model, reference))
        assert held < 1.2 * total / world and isinstance(model[2], FSDP)
        prefix = Path(os.environ["FOLDER"], f"{name}{world}")
        shard = {"model": model.state_dict(), "shard_metadata": model.get_shard_metadata()}
        xm.save(shard, f"{prefix}_rank-{rank}.pth", master_only=False)
        xm.rendezvous("saved")
        near(fsdp.consolidate_sharded_model_checkpoints(str(prefix), save_model=False)[0], dict(reference.state_dict()))

    reference, x = network(), torch.randn(3, 5)
    model = FSDP(copy.deepcopy(reference), compute_dtype=torch.bfloat16, fp32_reduce_scatter=True)
    result = model(x.to("xla"))
    result.sum().backward()
    close(result, reference.bfloat16()(x.bfloat16()))
    assert {p.grad.dtype for p in model.parameters()} == {torch.float32}


def compiled_collectives(rank, world):
    def step(x):
        total = functional.all_reduce(x.sin(), "sum", dist.group.WORLD)
        return xm.all_reduce("max", total * x).cos()

    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")
    compiled = torch.compile(step, backend="openxla")
    for everyone in torch.randn(3, world, 4):
        executions = lazyxla.metrics.executions()
        close(compiled(everyone[rank].to("xla")), (everyone.sin().sum(0) * everyone).amax(0).cos())
        assert lazyxla.metrics.executions() == executions + 1


def bad_values(rank, world):
    """Rank 0 has a bad index, and no rank takes what was computed from it."""

    def picked():
        return torch.ones(4).to("xla")[torch.tensor([1 if rank else 9]).to("xla")]

    def raises():
        return pytest.raises(RuntimeError, match="Rank 0 sent") if rank else pytest.raises(IndexError, match="9")

    for is_known_before in (False, True):
        x, total = picked(), torch.ones(1).to("xla")
        if is_known_before:
            lazyxla.sync()
            lazyxla.wait()
        total += xm.all_reduce("sum", x)
        with raises():
            total.item()
        close([total, xm.all_reduce("sum", total)], [torch.ones(1), torch.full((1,), float(world))])

    def trained(labels, end_of_step, wrap=None):
        torch.manual_seed(0)
        model = nn.Linear(2, 3).to("xla")
        forward, optimizer = wrap(model) if wrap else model, torch.optim.AdamW(model.parameters(), 0.1)
        for label in labels:
            with raises() if label == 9 else contextlib.nullcontext():
                optimizer.zero_grad()
                target = torch.tensor([1 if rank else label]).to("xla")
                loss = nn.functional.cross_entropy(forward(torch.ones(1, 2).to("xla")), target)
                loss.backward()
                optimizer.step() if wrap else xm.optimizer_step(optimizer)
                end_of_step(loss.detach())
        return model.state_dict()

    # Every rank raises in the bad batch and in no other, whatever it reads.
    want = lazyxla.to_cpu(trained([0, 2], torch.Tensor.item))
    for end_of_step in lambda _: lazyxla.sync(wait=True), torch.Tensor.item, lambda x: xm.all_reduce("sum", x).item():
        close(trained([0, 9, 2], end_of_step), want)
    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")
    close(trained([9, 0, 2], torch.Tensor.item, DistributedDataParallel), want)


def collectives_of_a_gpu(rank, world):
    everyone = torch.randint(9, (world, 4 * world)).bfloat16()
    with forms_of("cuda"):
        x = everyone[rank].to("xla")
        results = [xm.all_reduce("sum", x), lazyxla.distributed.reduce_scatter(x), xm.all_reduce("max", x)]
        hlo = torch_xla._XLAC._get_xla_tensors_hlo(results)
        assert "conditional" not in hlo and "f32[" not in "".join(re.findall(r".* all-reduce\(", hlo))
        close(results, [everyone.sum(0), everyone.sum(0).chunk(world)[rank], everyone.amax(0)])


def ledgers_agree_whoever_replays(rank, world):
    def step(x):
        return xm.all_reduce("sum", x)

    run = lazyxla.capture(step) if rank == 0 else step
    for _ in range(6):
        run(torch.ones(3).to("xla")).cpu()
    xm.all_reduce("max", torch.ones(7).to("xla")).cpu()
    for _ in range(2):  # The second time, every ledger has been shown.
        xm.rendezvous("show")
        assert engine.ranks.ledger.disagreement(topology.current().store, rank, world) is None


def main(rank, names):
    def run(name):
        torch.manual_seed(0)
        globals()[name](rank, xr.world_size())
        lazyxla.sync(wait=True)

    assert (xr.global_ordinal(), xr.world_size()) == (rank, int(os.environ["CPU_NUM_DEVICES"]))
    run_cases(names, run)


if os.environ.get("OWN_TRANSPORT"):
    cpu_transport.is_needed = lambda platform: True

if __name__ == "__main__":
    torch_xla.launch(main, (sys.argv[1:],), start_method=os.environ.get("START", "spawn"))

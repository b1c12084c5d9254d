"""Programs that run under SPMD, each in processes of its own: `python programs.py PROCESSES FOLDER NAME...`."""

import copy
import functools
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerators.test_custom_kernels import scaled_sum
from harness import counting
from launches import run_cases
from plugins.forms import forms_of
from torch import nn
from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_module, distribute_tensor

import lazyxla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from benchmarks import models
from lazyxla._engine.engine import engine
from torch_xla._XLAC import _get_xla_sharding_spec as spec_of
from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.experimental import distributed_checkpoint as xc
from torch_xla.experimental.custom_kernel import flash_attention, make_kernel_from_pallas
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel


def mesh_of(*shape, names=("data", "model"), ids=None):
    ids = np.arange(xr.global_runtime_device_count()) if ids is None else np.array(ids)
    return xs.Mesh(ids, ids.reshape(shape).shape, names)


def share(tensor):
    """The part of the tensor that one device's buffer holds."""
    return lazyxla.spmd.local_shards(tensor)[0].data.numel() / tensor.numel()


def train(model, batches, clip=None):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    for x, y in batches:
        with counting() as cost:
            optimizer.zero_grad()
            loss = model(x, y)
            loss.backward()
            optimizer.step()
        losses.append(loss.item())
    return optimizer, losses, cost


def gpt(shard, mesh):
    """Trains the benchmark's model, smaller unless GPT_SIZE says otherwise, and compares it with the CPU."""
    cpu, _, make_batch = models.build("gpt", os.environ.get("GPT_SIZE", "tiny"))
    batches, model = [make_batch() for _ in range(4)], shard(copy.deepcopy(cpu))
    sharding = xs.ShardingSpec(mesh, (mesh.axis_names[0], None))
    optimizer, losses, cost = train(model, MpDeviceLoader(batches, "xla", input_sharding=sharding))
    torch.testing.assert_close(losses, train(cpu, batches)[1], rtol=1e-5, atol=1e-5)
    torch.testing.assert_close([p.cpu() for p in model.parameters()], list(cpu.parameters()), rtol=1e-4, atol=1e-5)
    assert (cost.compiles, cost.executions, cost.fallbacks) == (0, 1, {})
    return [(share(p), share(optimizer.state[p]["momentum_buffer"])) for p in model.parameters()]


def convolutions(folder):
    dense = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.MaxPool2d(3, 1, 1)
    strided = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, 40, 3, 2), nn.AvgPool2d(2), nn.Flatten()
    cpu, batches = models.Classifier(*dense, *strided), [(torch.randn(8, 3, 12, 12), torch.randint(40, (8,)))] * 2
    sharding = xs.ShardingSpec(mesh_of(2, 2), ("data", None, "model", None))
    _, losses, _ = train(copy.deepcopy(cpu).to("xla"), MpDeviceLoader(batches, "xla", input_sharding=sharding))
    assert losses == pytest.approx(train(cpu, batches)[1], rel=1e-4)


def data_parallel(folder):
    assert set(gpt(lambda model: model.to("xla"), mesh_of(-1, 1))) == {(1, 1)}


def changing_shapes(folder):
    """Batches whose divided dimension changes, evenly or not, and whose whole one does too."""
    mesh, cpu = mesh_of(2, -1), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    model = copy.deepcopy(cpu).to("xla")
    xs.mark_sharding(model[0].weight, mesh, ("model", None))
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, cpu)]
    for step, shape in enumerate([(4, 5), (8, 9), (6, 3), (7, 8), (5, 6), (4, 7), (3, 4)]):
        x = torch.randn(*shape, 4)
        with counting() as cost:
            on_device = x.to("xla")
            xs.mark_sharding(on_device, mesh, ("data", None, None))
            results = [model(on_device), cpu(x)]
            xs.mark_sharding(results[0], mesh, ("data", None, None))
            for result, optimizer in zip(results, optimizers):
                optimizer.zero_grad()
                result.flatten(0, 1).softmax(0).square().mean().backward()
                optimizer.step()
            torch.testing.assert_close(results[0].cpu(), results[1])
        assert step < 2 or cost.compiles == 0, step
    torch.testing.assert_close([p.cpu() for p in model.parameters()], list(cpu.parameters()))
    assert share(results[0]) == 2 / 3


def captured(folder):
    """The step marks its own batch. The first batches are equal, which must not make them constants."""
    mesh, cpu = mesh_of(2, -1), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    model = copy.deepcopy(cpu).to("xla")
    xs.mark_sharding(model[0].weight, mesh, ("model", None))

    def step(model, optimizer, x):
        if not x.is_cpu:
            xs.mark_sharding(x, mesh, ("data", None))
        optimizer.zero_grad()
        (result := model(x)).square().mean().backward()
        optimizer.step()
        return result.detach()

    ours, theirs = (torch.optim.Adam(each.parameters(), 0.01) for each in (model, cpu))
    replayed = lazyxla.capture(step)
    with counting() as cost:
        for x in [torch.randn(6, 4)] * 7 + [torch.randn(6, 4) for _ in range(4)]:
            result = replayed(model, ours, x.to("xla"))
            torch.testing.assert_close(result.cpu(), step(cpu, theirs, x))
    assert cost.counters["CaptureReplay"] >= 6
    weight = model[0].weight
    assert list(map(share, (weight, weight.grad, ours.state[weight]["exp_avg"], result))) == [1 / 2] * 4


def tensor_parallel(folder):
    mesh = mesh_of(2, -1)

    def shard(model):
        for name, parameter in model.to("xla").named_parameters():
            if parameter.dim() == 2:
                is_second = name.endswith(("out.weight", "3.weight"))
                xs.mark_sharding(parameter, mesh, (None, "model") if is_second else ("model", None))
        return model

    part = 1 / mesh.shape()["model"]
    assert set(gpt(shard, mesh)) == {(part, part), (1, 1)}


def fully_sharded(folder):
    mesh = mesh_of(-1, 1, names=("fsdp", "model"))
    policy = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={models.Residual})
    shares = gpt(lambda model: SpmdFullyShardedDataParallel(model, mesh=mesh, auto_wrap_policy=policy), mesh)
    assert set(shares) == {(1 / mesh.size(), 1 / mesh.size())}


def specs(folder):
    """The texts are those that PyTorch/XLA 2.9 prints."""
    x = torch.randn(5, 7)
    for ids, spec, text in [
        ([0, 1, 2, 3], ("data", "model"), "{devices=[2,2]0,1,2,3}"),
        ([0, 1, 2, 3], (None, "model"), "{devices=[1,2,2]0,2,1,3 last_tile_dim_replicate}"),
        ([0, 1, 2, 3], (("model", "data"), None), "{devices=[4,1]0,2,1,3}"),
        ([0, 1, 2, 3], (None, None), "{replicated}"),
        ([0, 2, 1, 3], (0, 1), "{devices=[2,2]0,2,1,3}"),
        ([0, 2, 1, 3], ("data", None), "{devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}"),
    ]:
        tensor = x.to("xla")
        assert spec_of(tensor) == ""
        marked = xs.mark_sharding(tensor, mesh_of(2, 2, ids=ids), spec)
        other = xs.mark_sharding(x.to("xla"), mesh_of(4, 1), (None, "data"))
        total = (other * 2).t().t().add(tensor.mul_(2))
        lazyxla.sync()
        assert spec_of(tensor) == marked.sharding_spec == text
        torch.testing.assert_close((total.cpu(), tensor.max().cpu()), (4 * x, 2 * x.max()))
        for shard in marked.local_shards:
            torch.testing.assert_close(shard.unpadded_data, 2 * x[tuple(shard.indices)])
    assert [shard.data.shape for shard in marked.local_shards] == [(3, 7)] * 4
    assert "CPU 0, 2" in xs.debugging.visualize_tensor_sharding(tensor)
    tensor.copy_(x).view(-1).add_(1)
    lazyxla.sync()
    assert share(tensor) == 3 / 5
    assert spec_of(xs.clear_sharding(tensor)) == "" and share(tensor) == 1
    torch.testing.assert_close(tensor.cpu(), x + 1)
    assert xs.HybridMesh(ici_mesh_shape=(1, 2), dcn_mesh_shape=(2, 1)).get_logical_mesh().tolist() == [[0, 1], [2, 3]]


def collectives_stay_in_order(folder):
    """One that the partitioner puts inside a call which is not inlined can deadlock with the others."""
    model = nn.Linear(1024, 1024).to("xla")
    model(torch.ones(1024, 1024, device="xla", requires_grad=True)).sum().backward()
    assert "inlineable" not in xm.get_stablehlo([model.weight.grad])


def mistakes(folder):
    mesh, x = mesh_of(2, 2), torch.zeros(4, 4, device="xla")
    for spec, message in [
        (("data",), "2 dimensions"),
        (("data", "x"), "axis 'x'"),
        ((0, "data"), "twice"),
        ((2, None), "axis 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            xs.mark_sharding(x, mesh, spec)
    with pytest.raises(TypeError, match="xla device"):
        xs.mark_sharding(x.cpu(), mesh, (0, 1))
    for ids, shape in ([0, 1], (2,)), ([0, 1, 2, 3], (3,)), ([0, 1, 1, 3], (4,)):
        with pytest.raises(ValueError, match="mesh"):
            xs.Mesh(ids, shape)
    with pytest.raises(IndexError):
        xs.mark_sharding(x, mesh, (0, 1))[torch.tensor([9]).to("xla")].cpu()


def uneven_and_bounded(folder):
    """Sizes that the mesh does not divide, a marked activation, and batches of changing size."""
    mesh, cpu = mesh_of(2, 2), nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).double()
    model = copy.deepcopy(cpu).to("xla")
    xs.mark_sharding(model[0].weight, mesh, ("model", "data"))
    model[1].register_forward_hook(lambda module, args, output: xs.mark_sharding(output, mesh, ("data", "model")))
    optimizers = [torch.optim.Adam(each.parameters()) for each in (cpu, model)]
    for rows in (3, 9, 1, 6):
        x = torch.randn(rows, 5, dtype=torch.float64)
        with counting() as cost:
            batch = xs.mark_sharding(lazyxla.bounded(x, 0, 9), mesh, ("data", None))
            for each, inputs, optimizer in zip((cpu, model), (x, batch), optimizers):
                optimizer.zero_grad()
                each(inputs).square().mean().backward()
                optimizer.step()
    assert (cost.compiles, cost.executions) == (0, 1) and "SizeRead" not in cost.counters
    assert spec_of(optimizers[1].state[model[0].weight]["exp_avg"]) == "{devices=[2,2]0,2,1,3}"
    torch.testing.assert_close(lazyxla.to_cpu(model.state_dict()), cpu.state_dict())


def dtensor(folder):
    mesh, x = DeviceMesh("xla", [[0, 1], [2, 3]]), torch.randn(4, 6)
    spread = distribute_tensor(x, mesh, [Replicate(), Shard(1)])
    assert spread.sharding_spec == "{devices=[1,2,2]0,2,1,3 last_tile_dim_replicate}"
    torch.testing.assert_close(spread.full_tensor().cpu(), x)

    def partition(name, module, mesh):
        module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [Shard(0), Shard(0)]))

    cpu = nn.Linear(6, 8)
    model = distribute_module(copy.deepcopy(cpu), mesh, partition)
    for each, inputs in (cpu, x), (model, spread):
        each(inputs).square().sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert share(model.weight) == share(copy.deepcopy(model).weight) == 1 / 4
    torch.testing.assert_close(lazyxla.to_cpu(model.double().state_dict()), cpu.double().state_dict())
    leaf = distribute_tensor(x.requires_grad_(), mesh, [Shard(0), Replicate()])
    torch.compile(lambda y: (y * 3).sum(), backend="lazyxla")(leaf).backward()
    assert leaf.grad.cpu().eq(3).all() and isinstance(leaf, xs.XLAShardedTensor) and not hasattr(x, "local_shards")
    before = spec_of(spread)
    xs.mark_sharding(spread.t(), mesh_of(4, 1), (None, "data"))
    lazyxla.sync()
    assert spec_of(spread) == before and share(spread) == 1 / 2


def sharded_state(mesh, spec):
    model = nn.Linear(5, 7).to("xla")
    xs.mark_sharding(model.weight, mesh, spec)
    return model, xc.prime_optimizer(torch.optim.Adam(model.parameters()))


def checkpoints(folder):
    if xr.process_count() > 1:
        dist.init_process_group("gloo", init_method="xla://")
    model, optimizer = sharded_state(mesh_of(2, 2), ("data", "model"))
    manager = xc.CheckpointManager(folder / "steps", save_interval=2, max_to_keep=2)
    for step in range(5):
        model(torch.ones(3, 5, device="xla")).square().sum().backward()
        optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        assert (manager.save_async if step == 2 else manager.save)(step, state) == (step % 2 == 0)
    assert manager.all_steps() == [2, 4]
    dcp.save(state, checkpoint_id=folder / "plain", planner=xc.SPMDSavePlanner())

    def plain(state):
        dcp.load(state, checkpoint_id=folder / "plain", planner=xc.SPMDLoadPlanner())

    for load in plain, functools.partial(manager.restore, 4):
        other, other_optimizer = sharded_state(mesh_of(4, 1), (None, "data"))
        loaded = {"model": other.state_dict(), "optimizer": other_optimizer.state_dict()}
        load(loaded)
        assert spec_of(other.weight) == "{devices=[1,4]0,1,2,3}" and share(other.weight) == 2 / 5
        got, want = ([each["model"], each["optimizer"]["state"]] for each in lazyxla.to_cpu([loaded, state]))
        torch.testing.assert_close(got, want, rtol=0, atol=0)
    with pytest.raises(FileNotFoundError, match="step 0"):
        manager.restore(0, loaded)


def minibatch(folder):
    rows = torch.arange(24.0).reshape(8, 3)
    sharding = xs.ShardingSpec(mesh_of(-1, 1), ("data", None), minibatch=True)
    (batch,) = MpDeviceLoader([{"x": rows.chunk(2)[xr.process_index()]}], "xla", input_sharding={"x": sharding})
    torch.testing.assert_close(batch["x"].cpu(), rows)


def killed_while_saving(folder):
    manager, x = xc.CheckpointManager(folder, 1, max_to_keep=1), torch.arange(8.0).to("xla")
    manager.save(1, {"x": xs.mark_sharding(x, xs.get_1d_mesh(), (0,))})
    xc.SPMDSavePlanner.resolve_data = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    manager.save(2, {"x": x.add_(1)})


def preempted(folder):
    manager, state = xc.CheckpointManager(folder, 100), {"x": torch.zeros(8, device="xla")}
    assert manager.all_steps() == [1]
    manager.restore(1, state)
    assert state["x"].tolist() == list(range(8)) and not manager.save(3, state)
    os.kill(os.getpid(), signal.SIGTERM)
    manager.save(4, state)
    signal.pause()


def attention_kernel(folder):
    """A TPU's kernel, interpreted. Each device gets its own batch and heads, and no others."""
    mesh, spec = mesh_of(2, 2), ("data", "model", None, None)
    operands, ids = [torch.randn(2, heads, 128, 8, requires_grad=True) for heads in (4, 2, 2)], torch.arange(128) // 50
    want = nn.functional.scaled_dot_product_attention(*operands, ids[:, None] == ids, scale=1.0, enable_gqa=True)
    with forms_of("tpu"):
        moved, ids = [x.detach().to("xla").requires_grad_() for x in operands], ids.expand(2, -1)
        output = flash_attention(*moved, False, ids, ids, partition_spec=spec, mesh=mesh)
        got = [output, *torch.autograd.grad(output.sum(), moved)]
        lazyxla.sync()
        (program, *_), want = engine.programs.latest(), [want, *torch.autograd.grad(want.sum(), operands)]
        assert "CustomSPMDPartitioning" in program.lower().as_text()
        assert "all-gather" not in program._executable.as_text() and set(map(share, got)) == {1 / 4}
        torch.testing.assert_close(lazyxla.to_cpu(got), want, rtol=1e-4, atol=1e-4)


def own_pallas_kernel(folder):
    kernel, x = make_kernel_from_pallas(scaled_sum, lambda x, y: [(x.shape, x.dtype)]), torch.randn(16, 128)
    divided = xs.mark_sharding(x.to("xla"), mesh_of(2, 2, ids=[3, 1, 2, 0]), ("data", "model"))
    torch.testing.assert_close(kernel(divided, divided, factor=2).cpu(), x * 3)


def communication():
    """The kinds of collective in the latest program."""
    text = engine.programs.latest()[0]._executable.as_text()
    return {kind for kind in ("all-gather", "all-reduce", "all-to-all", "collective-permute") if kind in text}


def manual_sharding(folder):
    mesh, spec = mesh_of(2, 2, ids=[3, 1, 2, 0]), ("data", "model")
    x, weight = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(32, 256), (128,)])

    def on_a_shard(shard, weight, kernel):
        y = (shard * weight).cumsum(1).softmax(0)
        y = y + torch.arange(len(y), device=y.device)[:, None]
        y[1:3].mul_(2)
        return y.flip(1) + kernel(shard.detach(), shard.detach(), factor=2)

    shards = [
        [on_a_shard(part, weight, lambda a, b, factor: a + b * factor) for part in rows.chunk(2, 1)]
        for rows in x.chunk(2)
    ]
    want = torch.cat([torch.cat(row, 1) for row in shards])
    kernel = make_kernel_from_pallas(scaled_sum, lambda x, y: [(x.shape, x.dtype)])
    inputs = [each.detach().to("xla").requires_grad_() for each in (x, weight)]
    for is_cut in False, True:
        local = xs.enable_manual_sharding(xs.mark_sharding(inputs[0], mesh, spec), spec, mesh=mesh).global_tensor
        assert local.shape == (16, 128)
        local = on_a_shard(local, inputs[1], kernel)
        if is_cut:
            lazyxla.sync()
        got = xs.disable_manual_sharding(local, spec, x.shape, mesh=mesh).global_tensor
        lazyxla.sync(wait=True)
        assert not communication() and share(got) == 1 / 4
        results = [
            [y, torch.autograd.grad(y.sin().sum(), of, retain_graph=True)]
            for y, of in [(got, inputs), (want, (x, weight))]
        ]
        torch.testing.assert_close(*lazyxla.to_cpu(results))
    for read in local.cpu, local.sum().item:
        with pytest.raises(RuntimeError, match="another value on each device"):
            read()
    with pytest.raises(ValueError, match=r"not \[32, 128\]"):
        xs.disable_manual_sharding(local, spec, (32, 128), mesh=mesh)
    with pytest.raises(ValueError, match="even shards"):
        xs.enable_manual_sharding(inputs[0][:3], spec, mesh=mesh)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        return None, (grad * ctx.saved_tensors[0]).sum(0)


def manual_sharding_with_a_function(folder):
    mesh, spec, x = mesh_of(2, 2), ("data", None), torch.randn(4, 3)
    weight = torch.ones(3, device="xla", requires_grad=True)
    for _ in range(2):
        local = xs.enable_manual_sharding(x.to("xla"), spec, mesh=mesh)
        xs.disable_manual_sharding(Scaled.apply(local, weight), spec, x.shape, mesh=mesh).sum().backward()
    torch.testing.assert_close(weight.grad.cpu(), x.sum(0) * 2)
    summed = torch.compile(lambda local: local.cumsum(0))(local)
    want = torch.cat([part.cumsum(0) for part in x.chunk(2)])
    torch.testing.assert_close(xs.disable_manual_sharding(summed, spec, x.shape, mesh=mesh).cpu(), want)
    for change in local.t_, lambda: setattr(local, "data", local * 2):
        with pytest.raises(NotImplementedError, match="manually sharded"):
            change()


def steering(folder):
    """A batch and a sequence that are both divided pass through linear layers, and back, with no gather."""
    import torch_xla.experimental.dynamo_mark_sharding  # noqa: F401

    mesh, spec = mesh_of(2, 2), ("data", "model", None)
    cpu, x = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)), torch.randn(4, 10, 6, requires_grad=True)
    model, given = xs.apply_xla_patch_to_nn_linear(copy.deepcopy(cpu).to("xla")), x.detach().to("xla").requires_grad_()
    model[0].forward = functools.partial(xs.xla_patched_nn_linear_forward, model[0])
    xs.apply_backward_optimization_barrier(model[2])
    output = xs.MarkShardingFunction.apply(model(xs.mark_sharding(given, mesh, spec)), mesh, spec)
    output.square().sum().backward()
    assert "optimization_barrier" in xm.get_stablehlo([model[0].weight.grad])
    lazyxla.sync(wait=True)
    assert communication() == {"all-reduce"} and share(given.grad) == 1 / 4
    cpu(x).square().sum().backward()
    gradients = [[each.grad for each in (y, *net.parameters())] for y, net in [(given, model), (x, cpu)]]
    torch.testing.assert_close(*lazyxla.to_cpu(gradients), rtol=1e-4, atol=1e-5)

    alike = xs.shard_as(given.detach(), torch.ones(4, 10, 6, device="xla"))[1]
    lazyxla.sync(wait=True)
    assert share(alike) == 1 / 4 and alike.eq(1).all()

    @torch.compile(fullgraph=True)
    def marked(x):
        y = x * 2
        torch.ops.xla.dynamo_mark_sharding(y, [0, 1, 2, 3], [2, 2], "('data', 'model')", "('model', None)")
        return y

    assert share(marked(torch.ones(4, 4, device="xla"))) == 1 / 2


def main(rank, folder, names):
    def run(name):
        torch.manual_seed(0)
        globals()[name](folder)
        lazyxla.sync(wait=True)

    run_cases(names, run)


if __name__ == "__main__":
    xr.use_spmd()
    processes, folder, *names = sys.argv[1:]
    xmp.spawn(main, (Path(folder), names), int(processes))

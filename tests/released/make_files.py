"""Writes a small file of each stored format, for `test_files.py` to open.

The files in `files/` were written by commit 1020850, and must never be written again by a later commit:

    git worktree add ../released 1020850 && pip install ../released   # in an environment of its own
    python tests/released/make_files.py NEW_FOLDER
"""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import lazyxla
import torch_xla
import torch_xla.core.xla_model as xm
from lazyxla import checkpoint, distributed, spmd
from torch_xla import amp, stablehlo
from torch_xla.distributed import fsdp, parallel_loader, xla_multiprocessing
from torch_xla.utils import utils

BATCH = torch.linspace(-1, 1, 12).reshape(4, 3)


def network():
    """The same weights in every release of torch. Two ranks do not divide their sizes."""
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    for parameter in model.parameters():
        parameter.data = (torch.arange(parameter.numel()) % 7 / 8 - 0.25).reshape(parameter.shape)
    return model


def train_step(model, optimizer):
    optimizer.zero_grad()
    model(BATCH.to(next(model.parameters()).device)).square().mean().backward()
    optimizer.step()
    return model, optimizer


def tensors(device):
    whole = torch.arange(12.0).reshape(3, 4).to(device)
    dtypes = torch.bool, torch.int64, torch.bfloat16, torch.float64, torch.complex64
    return {"whole": whole, "view": whole.t()[1:], "dtypes": [whole[0].to(dtype) for dtype in dtypes]}


def zero_optimizer(model, lr):
    return distributed.ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, grad_clipping=False, lr=lr)


def cached_program():
    return torch.arange(5.0).to("xla").mul(3).tolist()


def public_callables():
    """Those of `lazyxla` itself, and some of each public module. A pickle names the module that defines each."""
    names = [f"lazyxla.{name}" for name in lazyxla.__all__ if callable(getattr(lazyxla, name))]
    names += ["lazyxla.export.to_stablehlo", "lazyxla.export.StableHLOModule", "lazyxla.metrics.report"]
    names += [f"lazyxla.spmd.{name}" for name in spmd.__all__]
    names += [f"lazyxla.distributed.{name}" for name in distributed.__all__ if name != "differentiable"]
    return names + ["torch.xla.synchronize", "torch.xla.manual_seed", "torch.xla.Stream"]


def callable_named(name):
    root, *path = name.split(".")
    return functools.reduce(getattr, path, sys.modules[root])


def write_values():
    torch.save(tensors("xla"), "tensors.pt")
    lazyxla.save(tensors("xla"), "tensors_on_cpu.pt")
    for device in "xla", "cpu":
        generator = torch.Generator(device).manual_seed(7)
        torch.rand(3, generator=generator, device=device)
        saved = generator.clone_state()
        following = torch.randint(1000, (4,), generator=generator, device=device).tolist()
        torch.save({"generator": saved, "following": following}, f"generator_{device}.pt")
    lazyxla.manual_seed(7)
    torch.rand(3, device="xla")
    state = torch.xla.get_rng_state()
    torch.save({"state": state, "following": torch.randint(1000, (4,), device="xla").tolist()}, "random_state.pt")
    with lazyxla.dynamic_shapes():
        found = torch.tensor([1, 0, 1, 1, 0]).to("xla").nonzero()
    size = found.shape[0]
    torch.save({"int": size * 2 + 1, "float": size / 2, "bool": size > 2, "shape": found.shape}, "dynamic_size.pt")
    torch.save(found, "dynamic_tensor.pt")


def write_objects():
    model = network().to("xla")
    torch.save(train_step(model, lazyxla.amp.AdamW(model.parameters(), 0.1)), "model_and_optimizer.pt")
    torch.save(torch.compile(network().to("xla"), backend="lazyxla"), "compiled_model.pt")
    torch.save(distributed.FullyShardedDataParallel(network()), "fsdp_model.pt")
    torch.save(fsdp.XlaFullyShardedDataParallel(network(), flatten_parameters=True), "fsdp_flat_model.pt")
    torch.save(distributed.SyncBatchNorm(3, eps=0.5).to("xla"), "sync_batch_norm.pt")
    batches = [BATCH, BATCH[:2]]
    loaders = {
        "device": distributed.DeviceLoader(batches, bounds={0: 4}),
        "mp": parallel_loader.MpDeviceLoader(batches, "xla", batches_per_execution=2),
        "parallel": parallel_loader.ParallelLoader(batches, ["xla"]),
    }
    torch.save(loaders, "loaders.pt")
    with lazyxla.explain(quiet=True) as report:
        exec(compile("torch.ones(7).to('xla').sum().item()", "program.py", "exec"))
    torch.save({"report": report, "text": str(report)}, "report.pt")
    tracker = xm.RateTracker()
    tracker.add(10)
    small = {
        "tracker": (tracker, tracker.rate()),
        "scaler": amp.GradScaler(init_scale=8.0),
        "options": stablehlo.StableHLOExportOptions(save_weights=False),
        "samples": utils.SampleGenerator("batch", 2),
        "wrapper": xla_multiprocessing.MpModelWrapper(network()),
        "error": lazyxla.CompileError("too large"),
    }
    torch.save(small, "small_objects.pt")
    contexts = {
        "step": lazyxla.step(),
        "eager_mode": lazyxla.eager_mode(False),
        "dynamic_shapes": lazyxla.dynamic_shapes(False),
        "device": torch.xla.device(0),
        "stream": torch.xla.Stream(),
    }
    torch.save(contexts, "contexts.pt")
    torch.save({name: callable_named(name) for name in public_callables()}, "callables.pt")


def write_formats():
    model = network().to("xla")
    _, optimizer = train_step(model, zero_optimizer(model, lr=0.1))
    lazyxla.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "zero.pt")
    exported = torch.export.export(network(), (BATCH,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    lazyxla.export.to_stablehlo(exported).save("export", with_text=False)
    lazyxla.sync(wait=True)
    lazyxla.initialize_cache("cache")
    cached_program()
    (entry,) = Path("cache").iterdir()
    entry.rename("program.lazyxla")
    shutil.rmtree("cache")


def write_fsdp_shard(rank):
    model = network()
    model[0] = fsdp.XlaFullyShardedDataParallel(model[0], flatten_parameters=True)
    model = fsdp.XlaFullyShardedDataParallel(model)
    shard = {"model": model.state_dict(), "shard_metadata": model.get_shard_metadata()}
    xm.save(shard, f"fsdp_rank-{rank}.pth", master_only=False)


def write_under_spmd():
    spmd.enable()
    mesh = spmd.Mesh([0, 1], (2,), ("fsdp",))
    model = spmd.FullyShardedDataParallel(network(), mesh=mesh)
    manager = checkpoint.CheckpointManager("manager", save_interval=5)
    manager.save(5, {"model": model.module.state_dict(), "epoch": 3})
    rows = spmd.mark_sharding(BATCH.to("xla"), mesh, ("fsdp", None))
    objects = {
        "model": model,
        "hybrid": spmd.HybridMesh(ici_mesh_shape=(1, 2)),
        "spec": spmd.ShardingSpec(mesh, ("fsdp", None)),
        "rows": rows,
        "shards": rows.local_shards,
        "type": rows.sharding_type,
    }
    torch.save(objects, "spmd_objects.pt")


def write_all(folder):
    os.makedirs(folder)
    # Without tracebacks, a program names no file of the machine that wrote it.
    environment = os.environ | {"JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0"}
    for part, devices in ("one_device", "1"), ("two_ranks", "2"), ("spmd", "2"):
        command = [sys.executable, __file__, ".", part]
        subprocess.run(command, cwd=folder, env=environment | {"CPU_NUM_DEVICES": devices}, check=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder]:
            write_all(folder)
        case [_, "one_device"]:
            write_values()
            write_objects()
            write_formats()
        case [_, "two_ranks"]:
            torch_xla.launch(write_fsdp_shard, start_method="fork")
            distributed.consolidate_checkpoints("fsdp_rank", save_path="fsdp_consolidated.pth")
        case [_, "spmd"]:
            write_under_spmd()

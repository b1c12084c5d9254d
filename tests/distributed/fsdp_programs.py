"""Cases for `native.py`: PyTorch's own two kinds of FSDP, and their checkpoints."""

import functools
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed.dtensor_programs import grid, split_block
from distributed.twins import Block, like_gloo, network, noise, process_group, steadily, train
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import lazyxla
from lazyxla._frontend import inspection


def sharded(model, mesh, **options):
    for part in model[0], model[1], model:
        fully_shard(part, mesh=mesh, **options)
    return model


@like_gloo
def fsdp2(device, rank, world):
    model = sharded(network(), init_device_mesh(device, (world,)))
    optimizer = torch.optim.AdamW(model.parameters())
    losses = train(model, optimizer, device, rank, before_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), 1))
    return losses, model.state_dict()


@like_gloo
def fsdp2_optimizers(device, rank, world):
    results = []
    for kind, options in (
        (torch.optim.Adam, {"fused": True}),
        (torch.optim.Adam, {"foreach": False}),
        (torch.optim.SGD, {"momentum": 0.9, "foreach": True}),
        (torch.optim.RMSprop, {}),
    ):
        model = fully_shard(nn.Linear(5, 3), mesh=init_device_mesh(device, (world,)))
        optimizer = kind(model.parameters(), lr=0.01, **options)
        train(
            model,
            optimizer,
            device,
            rank,
            before_step=lambda each=optimizer: each.param_groups[0].update(lr=each.param_groups[0]["lr"] * 0.9),
        )
        results.append(model.state_dict())
    return results


@like_gloo(rtol=2e-2, atol=2e-3)
def fsdp2_in_bfloat16(device, rank, world):
    policy = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model = sharded(network(), init_device_mesh(device, (world,)), mp_policy=policy)
    return train(model, torch.optim.SGD(model.parameters(), 0.01), device, rank), model.state_dict()


@like_gloo
def fsdp2_accumulates_and_recomputes(device, rank, world):
    """On four ranks this is HSDP."""
    model = network()
    model[0] = checkpoint_wrapper(model[0])
    sharded(model, grid(device, world))
    # gloo has no reduction with a factor.
    model.set_force_sum_reduction_for_comms(device == "cpu")
    model.set_gradient_divide_factor(3.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(index):
        optimizer.zero_grad()
        for number, x in enumerate(noise(2, 4, 5, seed=index + 10 * rank)):
            model.set_requires_gradient_sync(number == 1)
            model(x.to(device)).square().mean().backward()
        optimizer.step()

    steadily(step, device)
    return model.state_dict()


@like_gloo
def fsdp2_with_tensor_parallel(device, rank, world):
    mesh, model = grid(device, world), nn.Sequential(Block(5, 8), Block(5, 8)).to(device)
    for block in model:
        block.norm = nn.Identity()
        split_block(block, mesh["tp"])
    sharded(model, mesh["dp"])
    losses = train(model, torch.optim.AdamW(model.parameters()), device, mesh["dp"].get_local_rank())
    return losses, {name: x.full_tensor() for name, x in model.state_dict().items()}


@like_gloo
def fsdp2_offloads(device, rank, world):
    """The CPU has nowhere to offload to."""
    policy = fsdp.CPUOffloadPolicy() if device == "xla" else fsdp.OffloadPolicy()
    model = sharded(network(), init_device_mesh(device, (world,)), offload_policy=policy)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return train(model, optimizer, device, rank, steps=2), model.state_dict()


def fsdp2_from_meta(rank, world):
    """With no mesh given. Random weights cannot be the CPU's, so the reference starts from the gathered ones."""
    with process_group("xla"):
        with torch.device("meta"):
            model = network()
        sharded(model, None).to_empty(device="xla")
        torch.manual_seed(0)
        for module in model.modules():
            getattr(module, "reset_parameters", lambda: None)()
        reference = network()
        reference.load_state_dict({name: x.full_tensor() for name, x in model.state_dict().items()})
        assert reference[0].up.weight.unique().numel() == 35
        x = noise(4, 5, seed=0)
        torch.testing.assert_close(model(x.to("xla")).cpu(), reference(x))


def wrapped(device, rank, **options):
    own = torch.device("cpu") if device == "cpu" else rank
    return FullyShardedDataParallel(network(), auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=own, **options)


@like_gloo
def fsdp1(device, rank, world):
    model = wrapped(device, rank)
    optimizer = torch.optim.AdamW(model.parameters())
    return train(model, optimizer, device, rank, before_step=lambda: model.clip_grad_norm_(1.0)), model.state_dict()


@like_gloo(rtol=2e-2, atol=2e-3)
def fsdp1_in_bfloat16(device, rank, world):
    precision = fsdp.MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model = wrapped(device, rank, mixed_precision=precision, sync_module_states=device == "xla", forward_prefetch=True)
    return train(model, torch.optim.SGD(model.parameters(), 0.01), device, rank), model.state_dict()


@like_gloo
def fsdp1_states(device, rank, world):
    """Each kind of state dict brings back the weights and the optimizer's state."""
    results = []
    for use_orig_params, strategy in (True, "SHARD_GRAD_OP"), (False, "FULL_SHARD"):
        model = wrapped(
            device, rank, use_orig_params=use_orig_params, sharding_strategy=fsdp.ShardingStrategy[strategy]
        )
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        results.append(train(model, optimizer, device, rank))
        # The CPU trains straight on. Its own full state of an optimizer has the second moments in place of the first.
        kinds = [kind for kind in StateDictType if kind.name != "LOCAL_STATE_DICT" or not use_orig_params]
        for kind in kinds if device == "xla" else ():
            with FullyShardedDataParallel.state_dict_type(model, kind):
                model.load_state_dict(model.state_dict())
                if kind is not StateDictType.LOCAL_STATE_DICT:
                    saved = FullyShardedDataParallel.optim_state_dict(model, optimizer)
                    optimizer.load_state_dict(
                        FullyShardedDataParallel.optim_state_dict_to_load(model, optimizer, saved)
                    )
        results.append(train(model, optimizer, device, rank, steps=1))
        with FullyShardedDataParallel.summon_full_params(model):
            results.append([x.clone() for x in model.parameters()])
    return results


def fsdp_holds_few_layers(rank, world):
    """Beside the shards of the gradients, a step needs less than half of the whole model."""
    with process_group("xla"):
        for wrap in fully_shard, functools.partial(FullyShardedDataParallel, device_id=rank):
            model = wrap(nn.Sequential(*(wrap(nn.Linear(256, 256)) for _ in range(12))))
            lazyxla.sync()
            model(torch.ones(2, 256).to("xla")).sum().backward()
            program = inspection.program_of(None)
            program.compile()
            assert program.new_bytes < 12 * 256 * 256 * 4 * (1 / world + 1 / 2)


def resumed(device, rank, first, second, save):
    """Trains the first model, saves it, and goes on with both, the second from the checkpoint."""
    folder = Path(os.environ["FOLDER"], f"{device}-{type(first).__name__}-{save.__name__}")
    optimizers = [torch.optim.Adam(each.parameters(), 0.01) for each in (first, second)]
    train(first, optimizers[0], device, rank, steps=2)
    # gloo cannot share one group between the training and a save in the background.
    group = dist.new_group() if device == "cpu" else None
    saving = save(
        dict(zip("mo", states.get_state_dict(first, optimizers[0]))), checkpoint_id=folder, process_group=group
    )
    later = train(first, optimizers[0], device, rank, steps=2)
    if save is dcp.async_save:
        saving.result()
    state = dict(zip("mo", states.get_state_dict(second, optimizers[1])))
    dcp.load(state, checkpoint_id=folder)
    states.set_state_dict(second, optimizers[1], model_state_dict=state["m"], optim_state_dict=state["o"])
    torch.testing.assert_close(train(second, optimizers[1], device, rank, steps=2), later)
    return later


@like_gloo
def checkpoint_of_fsdp2(device, rank, world):
    """The second model is divided along other dimensions. The third gets the whole weights from rank 0."""
    mesh = init_device_mesh(device, (world,))
    first, third = sharded(network(), mesh), sharded(network(), mesh)
    second = sharded(network(), grid(device, world))
    losses = resumed(device, rank, first, second, dcp.async_save)
    whole = states.get_model_state_dict(second, options=states.StateDictOptions(full_state_dict=True, cpu_offload=True))
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(third, dict(whole), options=options)
    return losses, whole, third.state_dict()


@like_gloo
def checkpoint_of_fsdp1(device, rank, world):
    """Each kind of FSDP loads what the other has saved."""
    makers = [lambda: wrapped(device, rank), lambda: sharded(network(), init_device_mesh(device, (world,)))]
    return [resumed(device, rank, first(), second(), dcp.save) for first, second in (makers, makers[::-1])]

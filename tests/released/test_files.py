"""The files that commit 1020850 stored open whole, with their values. `make_files.py` wrote them."""

import hashlib
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import counting, run_program
from jax.experimental import serialize_executable
from released.make_files import BATCH, cached_program, callable_named, network, tensors, train_step, zero_optimizer
from torch.testing import assert_close

import lazyxla
from lazyxla import checkpoint, distributed

FILES = Path(__file__).with_name("files")


def load(name):
    return torch.load(FILES / name, weights_only=False)


def assert_on_device(got, want):
    assert {x.device.type for x in torch.utils._pytree.tree_leaves(got)} == {"xla"}
    assert_close(lazyxla.to_cpu(got), want)


def assert_trains_on_as_the_cpu(model, optimizer, cpu_optimizer_class):
    """The stored model and optimizer have taken one step, and the second step needs the state of the first."""
    cpu = network()
    cpu_optimizer = cpu_optimizer_class(cpu.parameters(), 0.1)
    train_step(*train_step(cpu, cpu_optimizer))
    train_step(model, optimizer)
    assert_on_device(model.state_dict(), cpu.state_dict())


def test_device_tensors_that_share_a_storage():
    loaded = torch.load(FILES / "tensors.pt", weights_only=True)
    assert_on_device(loaded, tensors("cpu"))
    loaded["whole"].neg_()
    assert_on_device(loaded["view"], -tensors("cpu")["view"])


def test_tensors_that_were_saved_for_the_cpu():
    assert_close(torch.load(FILES / "tensors_on_cpu.pt", weights_only=True), tensors("cpu"))


@pytest.mark.parametrize("device", ["xla", "cpu"])
def test_a_generator_goes_on_with_its_stream(device):
    stored = load(f"generator_{device}.pt")
    generator = stored["generator"]
    assert (generator.device.type, generator.initial_seed()) == (device, 7)
    assert torch.randint(1000, (4,), generator=generator, device=device).tolist() == stored["following"]


def test_the_devices_random_state_goes_on_with_its_stream():
    stored = load("random_state.pt")
    torch.xla.set_rng_state(stored["state"])
    assert torch.randint(1000, (4,), device="xla").tolist() == stored["following"]


def test_a_dynamic_size_has_its_value():
    stored = load("dynamic_size.pt")
    assert (int(stored["int"]), float(stored["float"]), bool(stored["bool"])) == (7, 1.5, True)
    assert torch.zeros(stored["shape"], device="xla").tolist() == [[0]] * 3


def test_a_dynamic_tensor():
    assert_on_device(load("dynamic_tensor.pt"), torch.tensor([[0], [2], [3]]))


def test_fsdp_shards_are_consolidated():
    state, _ = distributed.consolidate_checkpoints(str(FILES / "fsdp_rank"), save_model=False)
    assert_close(state, network().state_dict(), rtol=0, atol=0)


def test_a_consolidated_checkpoint_is_not_taken_for_a_shard():
    assert_close(load("fsdp_consolidated.pth")["model"], network().state_dict(), rtol=0, atol=0)
    state, _ = distributed.consolidate_checkpoints(str(FILES / "fsdp_"), save_model=False)
    assert_close(state, network().state_dict(), rtol=0, atol=0)


def test_a_zero_state_resumes_training():
    stored, model = load("zero.pt"), network().to("xla")
    optimizer = zero_optimizer(model, lr=5.0)
    model.load_state_dict(stored["model"])
    optimizer.load_state_dict(stored["optimizer"])
    assert_trains_on_as_the_cpu(model, optimizer, torch.optim.Adam)


def test_an_export_runs_with_any_number_of_rows():
    exported = lazyxla.export.load(FILES / "export")
    for batch in BATCH, BATCH[:3]:
        assert_close(exported(batch), network()(batch))


def test_the_checkpoint_manager_restores_a_sharded_step_and_knows_it_for_the_older(tmp_path):
    folder = shutil.copytree(FILES / "manager", tmp_path / "manager")
    manager = checkpoint.CheckpointManager(folder, save_interval=1, max_to_keep=1, chkpt_on_preemption=False)
    state = {"model": {key: torch.zeros_like(x, device="xla") for key, x in network().state_dict().items()}, "epoch": 0}
    manager.restore(5, state)
    assert_on_device(state["model"], dict(network().state_dict()))
    assert state["epoch"] == 3
    manager.save(2, state)
    assert manager.all_steps() == [2]


def test_a_cached_program_reaches_jax_whole(tmp_path, monkeypatch):
    """An entry's executable is machine code for one processor and one jaxlib, and its name is a hash of both.

    So the executable cannot be run here. What holds everywhere is that the reader accepts the entry's header and
    checksum, passes all the rest to JAX, and compiles again if JAX refuses it.
    """
    load_executable = mock.Mock(side_effect=RuntimeError("another processor"))
    monkeypatch.setattr(serialize_executable, "deserialize_and_load", load_executable)
    monkeypatch.setenv("XLA_PERSISTENT_CACHE_PATH", str(tmp_path))
    monkeypatch.setenv("XLA_COMPILATION_CACHE_SIZE", "1")
    cached_program()
    (entry,) = tmp_path.iterdir()
    shutil.copy(FILES / "program.lazyxla", entry)
    torch.ones(3, 11).to("xla").cumsum(1).cpu()  # This program takes the first one's place in memory.
    with pytest.warns(UserWarning, match="not usable: another processor"):
        assert cached_program() == [0, 3, 6, 9, 12]
    payload = load_executable.call_args.args[0]
    whole = b"lazyxla program, format 1\n" + hashlib.sha256(payload).digest() + payload
    assert whole == (FILES / "program.lazyxla").read_bytes()


def test_a_whole_model_and_optimizer_resume_training():
    assert_trains_on_as_the_cpu(*load("model_and_optimizer.pt"), torch.optim.AdamW)


@pytest.mark.parametrize("name", ["compiled_model.pt", "fsdp_model.pt", "fsdp_flat_model.pt"])
def test_a_whole_wrapped_model_trains(name):
    model, cpu = load(name), network()
    for each in model, cpu:
        train_step(each, torch.optim.SGD(each.parameters(), 0.1))
    assert_on_device(model(BATCH.to("xla")), cpu(BATCH))


def test_a_whole_sync_batch_norm():
    assert_on_device(load("sync_batch_norm.pt")(BATCH.to("xla")), torch.nn.BatchNorm1d(3, eps=0.5)(BATCH))


def test_whole_loaders():
    stored = load("loaders.pt")
    for loader in stored["device"], stored["mp"], stored["parallel"].per_device_loader("xla"):
        assert_on_device(list(loader), [BATCH, BATCH[:2]])


def test_a_whole_report():
    stored = load("report.pt")
    assert str(stored["report"]) == stored["text"]
    assert {(event.kind, event.place.file) for event in stored["report"].events} == {
        ("compile", "program.py"),
        ("host read", "program.py"),
    }


def test_small_objects():
    stored = load("small_objects.pt")
    tracker, rate = stored["tracker"]
    assert tracker.rate() == rate
    assert stored["scaler"].scale(torch.ones((), device="xla")).item() == 8
    assert (stored["options"].save_weights, stored["options"].export_weights) == (False, True)
    assert list(stored["samples"]) == ["batch"] * 2
    assert_on_device(stored["wrapper"].to("xla").state_dict(), network().state_dict())
    assert type(stored["error"]) is lazyxla.CompileError and str(stored["error"]) == "too large"


def test_context_managers():
    stored = load("contexts.pt")
    assert stored.pop("stream") == torch.xla.current_stream()
    for name, context in stored.items():
        x = torch.ones(2).to("xla")
        with counting() as cost, context:
            x += 1
        assert (cost.executions, x.tolist()) == (name == "step", [2, 2])


def test_public_functions_and_classes():
    assert [name for name, value in load("callables.pt").items() if value is not callable_named(name)] == []


def test_whole_spmd_objects():
    program = f"""
        from released.make_files import BATCH, network
        from torch.testing import assert_close

        lazyxla.spmd.enable()
        stored = torch.load({str(FILES / "spmd_objects.pt")!r}, weights_only=False)
        (batch,) = lazyxla.distributed.DeviceLoader([BATCH], sharding=stored["spec"])
        output = stored["model"](batch)
        assert_close(output.cpu(), network()(BATCH))
        assert batch.sharding_spec == output.sharding_spec == "{{devices=[2,1]0,1}}"
        assert stored["hybrid"].get_logical_mesh().tolist() == [[0, 1]]
        assert_close(stored["rows"].cpu(), BATCH)
        assert_close([shard.unpadded_data for shard in stored["shards"]], list(BATCH.chunk(2)))
        assert stored["type"] is lazyxla.spmd.ShardingType.TILED
    """
    done = run_program(program, CPU_NUM_DEVICES="2")
    assert done.returncode == 0, done.stderr

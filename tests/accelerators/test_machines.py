"""Choosing an accelerator and dividing several among ranks, with stand-ins for the hardware and its runtime."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import run_program

import lazyxla
from lazyxla import _jax_private, _requirements
from lazyxla._backend import platform, plugins, topology, tpu
from lazyxla._backend.devices import Platform
from lazyxla._backend.topology import Topology
from lazyxla._distributed import launch
from lazyxla._engine import deadlocks, transfer
from lazyxla._engine.engine import engine
from lazyxla._frontend import storage


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch):
    """No test asks a real Cloud TPU VM about itself, and each gets the environment back."""
    monkeypatch.setattr(_jax_private, "cloud_tpu_workers", lambda: None)
    monkeypatch.setattr(_jax_private, "cloud_tpu_setting", lambda name: None)
    kept = {name: text for name, text in os.environ.items() if not name.startswith(("TPU_", "LIBTPU", "XLA_PYTHON"))}
    with mock.patch.dict(os.environ, kept, clear=True):
        yield


@pytest.mark.parametrize(
    ("installed", "plugged_in", "variables", "chosen"),
    [
        ("cuda", "cuda", {}, "cuda"),
        ("cuda tpu", "cuda tpu", {}, "tpu"),
        ("cuda", "tpu", {}, "cpu"),
        ("", "cuda tpu", {}, "cpu"),
        ("cuda", "cuda", {"PJRT_DEVICE": "CPU"}, "cpu"),
        ("cuda", "cuda", {"CPU_NUM_DEVICES": "1"}, "cpu"),
        ("cuda", "cuda", {"PJRT_SELECT_DEFAULT_DEVICE": "0"}, "cpu"),
        ("cuda", "cuda", {"CUDA_VISIBLE_DEVICES": ""}, "cpu"),
        ("cuda tpu", "cuda tpu", {"JAX_PLATFORMS": "cpu"}, "cpu"),
    ],
)
def test_an_attached_device_is_taken_unless_the_user_has_chosen(monkeypatch, installed, plugged_in, variables, chosen):
    for name in "PJRT_DEVICE", "JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES":
        os.environ.pop(name, None)
    os.environ.update(variables)
    monkeypatch.setattr(_requirements, "plugin_problem", lambda name: None if name in installed else "missing")
    monkeypatch.setattr(plugins, "_has_gpu_and_driver", lambda: "cuda" in plugged_in)
    monkeypatch.setattr(_jax_private, "count_tpu_chips", lambda: 4 * ("tpu" in plugged_in))
    monkeypatch.setattr(plugins, "_installed_and_plugged_in", plugins._installed_and_plugged_in.__wrapped__)
    monkeypatch.setattr(platform, "_chosen", None)
    assert platform.expected() == chosen


def test_the_choice_is_told_once_and_the_cpu_starts_no_other_plugin():
    program = """
        from jax._src import xla_bridge
        from lazyxla._backend import plugins
        xla_bridge.register_backend_factory("other", lambda: print("started another"), priority=500)
        plugins.attached = lambda: "cpu"
        print(torch.ones(2).to("xla").sum().item(), torch.ones(3).to("xla").sum().item())
    """
    done = run_program(program, PJRT_DEVICE="")
    assert (done.stdout, done.stderr.count("using PJRT_DEVICE=CPU")) == ("2.0 3.0\n", 1), done.stderr


def test_a_gpus_memory_is_taken_as_it_is_needed_unless_the_user_says_otherwise():
    def prepared(**given):
        with mock.patch.dict(os.environ, given):
            plugins.prepare("cuda")
            return [os.environ.get(f"XLA_PYTHON_CLIENT_{name}") for name in ("PREALLOCATE", "MEM_FRACTION")]

    assert prepared() == ["false", "0.95"]
    assert prepared(XLA_PYTHON_CLIENT_PREALLOCATE="true") == ["true", None]
    assert prepared(XLA_CLIENT_MEM_FRACTION="0.5") == ["false", None]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_tensors_beside_the_device_pass_without_the_host(monkeypatch, dtype):
    """Without a GPU, PyTorch's CPU tensors stand in for its CUDA tensors."""
    is_real = engine.start().name == "cuda" and torch.cuda.is_available()
    if not is_real:
        monkeypatch.setattr(Platform, "is_beside", lambda self, device: True)
    want, traffic = torch.randint(2, (3, 4)).to(dtype).T, lazyxla.metrics.report([], ["InboundData", "OutboundData"])
    source = want.to("cuda" if is_real else "cpu", copy=True)
    x = source.to("xla")
    source.zero_()
    if is_real:
        back = x[1:].to("cuda")
    else:
        transfer.download_beside(storage.read(x[1:])[1], back := torch.empty_like(want[1:]))
    x.zero_()
    lazyxla.sync(wait=True)
    assert torch.equal(back.cpu(), want[1:]) and lazyxla.metrics.report([], ["InboundData", "OutboundData"]) == traffic


def ranks_of(world_size, local_world_size):
    """Places that meet in one store, as threads."""
    places = [Topology(rank, world_size, rank % local_world_size, local_world_size) for rank in range(world_size)]
    store = dist.HashStore()
    for place in places:
        vars(place)["store"] = store
    return places


def on_each(places, function):
    with ThreadPoolExecutor(len(places)) as pool:
        return list(pool.map(function, places))


def libtpu_settings(places, monkeypatch, **given):
    class Environment(threading.local):
        def __init__(self):
            self.environ = {"LIBTPU_INIT_ARGS": "--own=1 --xla_tpu_use_enhanced_launch_barrier=true", **given}

    monkeypatch.setattr(tpu, "os", Environment())
    return on_each(places, lambda place: tpu.take_own_chip(place) or tpu.os.environ)


@pytest.mark.parametrize(
    ("world_size", "given", "grid", "chips"),
    [
        (4, {}, "2,2,1", "0 1 2 3"),
        (4, {"TPU_VISIBLE_CHIPS": "4,5,6,7"}, "2,2,1", "4 5 6 7"),
        (8, {"TPU_TOPOLOGY": "2x2x2"}, "2,2,2", "0 1 2 3 0 1 2 3"),
        (8, {"TPU_TOPOLOGY": "2x4"}, "2,4,1", "0 1 2 3 0 1 2 3"),
    ],
)
def test_each_rank_gets_a_chip_and_knows_the_others(monkeypatch, world_size, given, grid, chips):
    settings = libtpu_settings(ranks_of(world_size, 4), monkeypatch, **given)
    assert [each["TPU_VISIBLE_CHIPS"] for each in settings] == chips.split()
    addresses = [f"127.0.0.1:{each['TPU_PROCESS_PORT']}" for each in settings]
    assert len(set(addresses)) == world_size
    for rank, each in enumerate(settings):
        assert (each["TPU_PROCESS_BOUNDS"], each["TPU_PROCESS_ADDRESSES"]) == (grid, ",".join(addresses))
        assert each["LIBTPU_INIT_ARGS"] == "--own=1 --xla_tpu_use_enhanced_launch_barrier=false"
        assert each["CLOUD_TPU_TASK_ID"] == str(rank)


@pytest.mark.parametrize(
    ("sizes", "given", "message"),
    [
        ((3, 3), {}, "1, 4 or 8 processes, not 3"),
        ((8, 4), {}, "needs the slice's shape"),
        ((8, 4), {"TPU_TOPOLOGY": "4x4"}, "needs 16 ranks, but there are 8"),
        ((4, 4), {"TPU_VISIBLE_CHIPS": "0,1"}, "too few chips"),
    ],
)
def test_a_job_that_does_not_fit_the_chips_is_refused(monkeypatch, sizes, given, message):
    with pytest.raises(ValueError, match=message):
        libtpu_settings(ranks_of(*sizes), monkeypatch, **given)


def test_a_ranks_device_is_found_whatever_index_its_process_has():
    devices = [SimpleNamespace(id=number, process_index=number) for number in range(4)]
    own = [devices[number] for number in (2, 0, 3, 1)]
    assert on_each(ranks_of(4, 4), lambda place: platform.devices_by_rank(place, own[place.rank], devices)) == [own] * 4


def test_spawn_on_each_host_of_a_slice_makes_one_job(monkeypatch):
    with socket.create_server((topology.LOOPBACK, 0)) as free:
        os.environ.update(MASTER_PORT=str(free.getsockname()[1]), TPU_TOPOLOGY="2x2")
    os.environ["TPU_WORKER_HOSTNAMES"] = "127.0.0.1,localhost"
    monkeypatch.setattr(platform, "expected", lambda: "tpu")
    places = []
    for os.environ["TPU_WORKER_ID"] in "01":
        places += launch._places(2)
    said = on_each(places, lambda place: place.exchange("test", f"{place.host_index}.{place.local_rank}"))
    assert said == [["0.0", "0.1", "1.0", "1.1"]] * 4
    os.environ["TPU_WORKER_ID"] = "2"
    with pytest.raises(ValueError, match="names 2 hosts"):
        launch._places(2)


def test_an_spmd_program_on_a_slice_knows_its_host():
    program = "import torch_xla.runtime as xr; xr.use_spmd(); print(xr.process_index(), xr.process_count())"
    done = run_program(program, PJRT_DEVICE="TPU", TPU_WORKER_HOSTNAMES="127.0.0.1,localhost", TPU_WORKER_ID=1)
    assert done.stdout == "1 2\n", done.stderr


def test_ranks_that_are_stuck_find_their_disagreement(monkeypatch, capsys):
    monkeypatch.setattr(deadlocks, "_SECONDS_BETWEEN_LOOKS", 0)
    store, ledgers = dist.HashStore(), [deadlocks.Ledger() for _ in range(3)]
    ledgers[0].note((0, 2), "a send to rank 2")
    for ledger, last in zip(ledgers, ["all_reduce of [4]", "all_reduce of [5]"]):
        ledger.note((0, 1, 2), "the same")
        ledger.note((0, 1, 2), last)
    ledgers[2].note((0, 1, 2), "the same")
    assert [ledgers[rank].disagreement(store, rank, 3) for rank in (0, 2)] == [None, None]
    # It looks only when the same run has stayed unfinished.
    runs = iter([None, None, "first", "second", "second"])
    deadlocks.watch(runs.__next__, lambda: ledgers[1].disagreement(store, 1, 3))
    assert "number 2: rank 0 is at all_reduce of [4], but rank 1 is at all_reduce of [5]" in capsys.readouterr().err
    assert next(runs, "no more") == "no more"


def test_the_queue_knows_which_run_the_device_is_at():
    y = torch.ones(2, device="xla") + 1
    lazyxla.sync()
    run = storage.read(y)[1].run
    run.block()
    assert engine.runs.at_work() is None
    with mock.patch.object(type(run), "is_ready", False):
        assert engine.runs.at_work() is run

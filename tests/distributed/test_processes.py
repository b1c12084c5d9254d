"""Real processes: collectives, training, and every way in which a job can fail."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from harness import cases, counting, environment_with, recorded_ops, run_script, slow
from launches import Launch

from torch_xla.distributed import fsdp

HERE = Path(__file__).parent


def start(*command):
    environment, pipe = environment_with(CPU_NUM_DEVICES=2), subprocess.PIPE
    return subprocess.Popen([sys.executable, *map(str, command)], env=environment, stdout=pipe, stderr=pipe, text=True)


def finish(process, timeout=600):
    try:
        return process.communicate(timeout=timeout)
    finally:
        process.kill()


def launch(ranks, method):
    def run(names, folder):
        # One launch takes the transport for the newest jaxlib, whichever is installed.
        options = {"START": method, "FOLDER": folder, "OWN_TRANSPORT": "1" if method == "spawn" else ""}
        return run_script(HERE / "programs.py", *names, CPU_NUM_DEVICES=ranks, **options)

    return Launch(f"{ranks}-{method}", ranks, run)


TWO_FORKED = launch(2, "fork")


@pytest.mark.parametrize(
    "case",
    [
        *cases(TWO_FORKED, "data_parallel captured changing_shapes zero sharded bad_values"),
        *cases(TWO_FORKED, "collectives_of_a_gpu ledgers_agree_whoever_replays"),
        *cases(TWO_FORKED, "bucketized"),
        *cases(TWO_FORKED, "sync_batch_norm zero_options", pytest.mark.slow),
        *cases(launch(2, "spawn"), "collectives uneven_graphs c10d compiled_collectives"),
        *cases(launch(1, "fork"), "sync_batch_norm"),
        *cases(launch(4, "fork"), "collectives uneven_graphs c10d", pytest.mark.slow),
    ],
)
def test_program(case, verdicts):
    verdicts.check(case)


def torchrun_nodes(*command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [start("-m", "torch.distributed.run", *options, f"--node-rank={node}", *command) for node in range(2)]


@pytest.mark.slow
def test_two_torchrun_nodes():
    nodes = torchrun_nodes(HERE / "programs.py", "uneven_graphs", "c10d")
    (output, errors), _ = map(finish, nodes)
    assert [node.returncode for node in nodes] == [0, 0], errors
    assert "c10d passed" in output


def test_a_rank_that_raises_under_torchrun_ends_both_nodes():
    nodes = torchrun_nodes(HERE / "faults.py", "raises", "--exit-handler")
    _, (_, errors) = (finish(node, 120) for node in nodes)
    assert all(node.returncode for node in nodes) and "rank one gave up" in errors
    assert "the exit handler ran" not in errors  # It could have met the other rank's barrier.


def assert_gone(pids):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(is_alive, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


SUM = r"all_reduce\(sum\) of float32\[4\]"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("raises", r"(?s)Rank 1 ended with this error.*in raises.*rank one gave up"),
        ("killed", "Rank 1 was killed by signal SIGKILL"),
        ("exits", "Rank 1 exited early with code 0"),
        ("returns", rf"rank 0 is at {SUM}, but rank 1 is at the end of its program"),
        ("cached_shapes", rf"number 3: rank 0 is at {SUM}, but rank 1 is at all_reduce\(sum\) of float32\[6\]"),
        ("shapes_on_a_gpu", rf"rank 0 is at {SUM}, but rank 1 is at all_reduce\(sum\) of float32\[2, 2\]"),
        ("dtypes", rf"rank 0 is at {SUM}, but rank 1 is at all_reduce\(sum\) of int32\[4\]"),
        ("kinds_unread", rf"rank 0 is at {SUM}, but rank 1 is at all_gather"),
        ("message_sizes", "Rank 0 sent 16 bytes of float32 with tag 3, but rank 1 receives 24 bytes of float32"),
        ("never_sends", "Rank 1 waits for a message with tag 3 from rank 0, but the sender's program has ended"),
        ("host_and_device", rf"rank 0 is at {SUM}, but rank 1 is at rendezvous 'epoch'"),
    ],
)
def test_a_fault_ends_the_job_and_is_named(name, message):
    job = run_script(HERE / "faults.py", name, timeout=30, CPU_NUM_DEVICES=2)
    assert job.returncode == 1 and re.search(message, job.stderr), job.stderr
    first, second = map(int, job.stdout.splitlines()[:2])
    assert_gone([first, second])


@pytest.mark.parametrize("cause", [signal.SIGINT, signal.SIGKILL])
def test_ranks_listen_on_loopback_alone_and_end_with_their_parent(cause):
    job = start(HERE / "faults.py", "waits")
    pids = [int(job.stdout.readline()) for _ in range(2)]
    sockets = [found for pid in (job.pid, *pids) for found in psutil.Process(pid).net_connections()]
    job.send_signal(cause)
    finish(job, 30)
    assert_gone(pids)
    assert {found.laddr.ip.removeprefix("::ffff:") for found in sockets if found.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("cause", "whom"),
    [
        (signal.SIGTERM, "rank 1"),
        slow(signal.SIGTERM, "ranks"),
        slow(signal.SIGTERM, "all"),
        slow(signal.SIGINT, "all"),
    ],
)
def test_every_rank_finishes_the_save_that_a_signal_asks_for(cause, whom):
    job = start(HERE / "faults.py", "saves_when_stopped")
    lines = [job.stdout.readline() for _ in range(4)]
    pids = sorted(int(line) for line in lines if line != "ready\n")
    for pid in {"rank 1": pids[1:], "ranks": pids, "all": [job.pid, *pids]}[whom]:
        os.kill(pid, cause)
    output, errors = finish(job, 90)
    assert sorted(output.splitlines()) == ["rank 0 saved", "rank 1 saved"], errors
    assert_gone(pids)


def test_a_missing_truncated_or_newer_shard_is_named(tmp_path):
    model = fsdp.XlaFullyShardedDataParallel(torch.nn.Linear(2, 2))
    metadata, prefix = model.get_shard_metadata() | {"world_size": 2}, str(tmp_path / "run")

    def save(rank, **changes):
        torch.save(
            {"model": model.state_dict(), "shard_metadata": metadata | {"rank": rank} | changes}, f"{prefix}{rank}.pth"
        )

    save(0)
    with pytest.raises(FileNotFoundError, match=r"shard of rank 1 \(of 2 ranks\) is missing"):
        fsdp.consolidate_sharded_model_checkpoints(prefix)
    save(1, format_version=2)
    with pytest.raises(ValueError, match=r"run1\.pth has format 2"):
        fsdp.consolidate_sharded_model_checkpoints(prefix)
    os.truncate(f"{prefix}1.pth", 100)
    with pytest.raises(RuntimeError, match=r"run1\.pth is truncated"):
        fsdp.consolidate_sharded_model_checkpoints(prefix)


def test_fsdp_can_end_the_step_after_backward_and_refuses_dummy_ops():
    model = fsdp.XlaFullyShardedDataParallel(torch.nn.Linear(2, 2), sync_on_finalization=True, _debug_print=False)
    with counting() as cost:
        model(torch.ones(2, device="xla")).sum().backward()
    assert cost.executions == 1 and not recorded_ops(model.weight.grad)[1:]
    with pytest.raises(ValueError, match="no _debug_dummy_all_gather_op"):
        fsdp.XlaFullyShardedDataParallel(torch.nn.Linear(2, 2), _debug_dummy_all_gather_op=True)


def test_linear_layers_take_a_patched_forward():
    from torch_xla.distributed.fsdp.utils import apply_xla_patch_to_nn_linear

    model, x = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(2)
    want = model(x)
    assert torch.equal(apply_xla_patch_to_nn_linear(model)(x), want)
    assert torch.equal(apply_xla_patch_to_nn_linear(model, lambda layer, x: layer.bias + x)(x), model[0].bias + 1)

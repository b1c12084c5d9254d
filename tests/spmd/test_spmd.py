"""SPMD, on CPU devices. It must be on before the runtime starts, so each group of programs has its own processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lazyxla

HERE = Path(__file__).parent


def run(devices, processes, folder, names):
    paths = os.pathsep.join(filter(None, [str(HERE.parent), str(HERE.parent.parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"CPU_NUM_DEVICES": str(devices), "PYTHONPATH": paths}
    command = [sys.executable, HERE / "programs.py", str(processes), folder, *names.split()]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


@pytest.mark.parametrize(
    ("devices", "processes", "names"),
    [
        (4, 1, "collectives_stay_in_order specs mistakes uneven_and_bounded dtensor checkpoints data_parallel"),
        (8, 1, "tensor_parallel fully_sharded"),
        (2, 2, "minibatch checkpoints fully_sharded"),
    ],
)
def test_programs(devices, processes, names, tmp_path):
    done = run(devices, processes, tmp_path, names)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("passed") == processes * len(names.split())


def test_a_killed_save_leaves_the_last_good_one_and_sigterm_gets_a_last_one(tmp_path):
    assert run(4, 1, tmp_path, "killed_while_saving").returncode == -signal.SIGKILL
    done = run(2, 1, tmp_path, "preempted")
    assert done.returncode == -signal.SIGTERM, done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "4"]


def test_spmd_cannot_begin_late_and_a_mesh_needs_it():
    torch.ones(1).to("xla")
    with pytest.raises(RuntimeError, match="before the xla device is first used"):
        lazyxla.spmd.enable()
    with pytest.raises(RuntimeError, match="SPMD is off"):
        lazyxla.spmd.Mesh([0], (1,))

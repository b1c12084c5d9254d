"""SPMD, on CPU devices. It must be on before the runtime starts, so each group of programs has its own processes."""

import functools
import signal
from pathlib import Path

import pytest
import torch
from harness import cases, run_script
from launches import Launch

import lazyxla

HERE = Path(__file__).parent


def run(devices, processes, names, folder):
    return run_script(HERE / "programs.py", processes, folder, *names, CPU_NUM_DEVICES=devices)


def launch(processes, devices):
    return Launch(f"{processes}x{devices}", processes, functools.partial(run, devices, processes))


ON_FOUR_DEVICES = """collectives_stay_in_order specs mistakes uneven_and_bounded dtensor checkpoints data_parallel
changing_shapes captured convolutions attention_kernel own_pallas_kernel manual_sharding steering
manual_sharding_with_a_function"""


@pytest.mark.parametrize(
    "case",
    [
        *cases(launch(processes=1, devices=4), ON_FOUR_DEVICES),
        *cases(launch(processes=1, devices=8), "tensor_parallel fully_sharded"),
        *cases(launch(processes=2, devices=2), "minibatch checkpoints fully_sharded changing_shapes"),
    ],
)
def test_program(case, verdicts):
    verdicts.check(case)


def test_a_killed_save_leaves_the_last_good_one_and_sigterm_gets_a_last_one(tmp_path):
    assert run(4, 1, ["killed_while_saving"], tmp_path).returncode == -signal.SIGKILL
    done = run(2, 1, ["preempted"], tmp_path)
    assert done.returncode == -signal.SIGTERM, done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "4"]


def test_spmd_cannot_begin_late_and_a_mesh_needs_it():
    torch.ones(1).to("xla")
    with pytest.raises(RuntimeError, match="before the xla device is first used"):
        lazyxla.spmd.enable()
    with pytest.raises(RuntimeError, match="SPMD is off"):
        lazyxla.spmd.Mesh([0], (1,))

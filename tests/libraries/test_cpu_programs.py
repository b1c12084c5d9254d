"""Libraries import `torch_xla` wherever it is installed. A program that asks them for the CPU must not notice."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import slow


def torchrun(ranks):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]


@pytest.mark.parametrize(
    ("ranks", "names"),
    [
        (1, "ignite lightning fabric fork accelerate variables"),
        (1, "transformers"),
        slow(2, "accelerate transformers"),
    ],
)
def test_a_program_for_the_cpu_runs_there_and_starts_no_platform(ranks, names, tmp_path):
    launcher, program = torchrun(ranks) if ranks > 1 else [], Path(__file__).with_name("cpu_programs.py")
    # A platform that cannot start, so that any use of the device fails.
    environment = os.environ | {"PJRT_DEVICE": "CUDA", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, *launcher, program, tmp_path, *names.split()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    assert sorted(re.findall(r"(\w+) passed", done.stdout)) == sorted(names.split() * ranks)

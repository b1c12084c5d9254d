"""Libraries import `torch_xla` wherever it is installed. A program that asks them for the CPU must not notice."""

import socket
from pathlib import Path

import pytest
from harness import cases, run_python
from launches import Launch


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


def launch(label, ranks=1):
    def run(names, folder):
        launcher, program = torchrun(ranks) if ranks > 1 else [], Path(__file__).with_name("cpu_programs.py")
        # A platform that cannot start, so that any use of the device fails.
        return run_python(*launcher, program, folder, *names, PJRT_DEVICE="CUDA", JAX_PLATFORMS="cpu")

    return Launch(label, ranks, run)


@pytest.mark.parametrize(
    "case",
    [
        *cases(launch("together"), "ignite lightning fabric fork accelerate variables"),
        *cases(launch("alone"), "transformers"),
        *cases(launch("torchrun", ranks=2), "accelerate transformers", pytest.mark.slow),
    ],
)
def test_a_program_for_the_cpu_runs_there_and_starts_no_platform(case, verdicts):
    verdicts.check(case)

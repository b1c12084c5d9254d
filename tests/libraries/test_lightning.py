"""Lightning and Fabric with `accelerator="tpu"`, unchanged."""

from pathlib import Path

import pytest
from harness import cases, run_program, run_script
from launches import Launch


def launch(devices):
    def run(names, folder):
        return run_script(Path(__file__).with_name("lightning_programs.py"), folder, *names, CPU_NUM_DEVICES=devices)

    # Lightning starts and ends its ranks itself, within each case.
    return Launch(f"lightning-{devices}", 1, run)


ONE, TWO = launch(1), launch(2)


@pytest.mark.parametrize(
    "case",
    [
        *cases(ONE, "fit_and_resume fabric"),
        *cases(ONE, "validate_and_monitor predict bfloat16", pytest.mark.slow),
        *cases(TWO, "fit_and_resume validate_and_monitor fabric sharded", pytest.mark.slow),
    ],
)
def test_lightning_gives_the_cpus_results_and_stops_compiling(case, verdicts):
    verdicts.check(case)


def test_lightning_chooses_the_device_only_if_a_platform_is_asked_for():
    program = """
        import os
        from torch_xla._internal import tpu
        del os.environ["PJRT_DEVICE"]
        os.environ["PJRT_SELECT_DEFAULT_DEVICE"] = "0"
        print(tpu.num_available_devices())
        os.environ["CPU_NUM_DEVICES"] = "3"
        print(tpu.num_available_devices(), torch.xla.is_initialized(), tpu.get_tpu_env()["TYPE"])
    """
    done = run_program(program)
    assert done.stdout.split() == ["0", "3", "False", "CPU"], done.stderr

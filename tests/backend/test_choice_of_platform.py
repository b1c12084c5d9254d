"""`PJRT_DEVICE` is read at the device's first use, and the platform that is reported is the one that does the work."""

import pytest
from harness import run_program

from lazyxla import _requirements

#: No test may start an accelerator, even on a machine that has one.
NO_ACCELERATOR = {"JAX_PLATFORMS": "cpu"}


def printed(body, **environment):
    done = run_program(body, **NO_ACCELERATOR, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_no_import_chooses_and_a_tpu_refuses_a_dtype_that_it_lacks_before_it_starts():
    lines = printed(
        """
        import importlib, os, pkgutil, torch_xla
        for package in lazyxla, torch_xla:
            for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                importlib.import_module(module.name.removesuffix(".__main__"))
        for os.environ["PJRT_DEVICE"] in "CUDA", "TPU":
            print(torch_xla.runtime.device_type())
        try:
            torch.empty(2, dtype=torch.complex128, device="xla")
        except TypeError as error:
            print(error)
        """,
        PJRT_DEVICE="TPU",
    )
    assert lines == ["CUDA", "TPU", "The TPU platform has no torch.complex128 tensors"]


def test_a_platform_that_is_set_before_the_first_use_is_used_and_one_set_after_it_is_not_reported():
    lines = printed(
        """
        import os, torch_xla
        device = torch_xla.device()
        os.environ["PJRT_DEVICE"] = "CPU"
        x = torch.ones(2, dtype=torch.complex128).to(device)
        os.environ["PJRT_DEVICE"] = "CUDA"
        print(lazyxla.to_jax(x + 1).device.platform, torch_xla.runtime.device_type(), *torch_xla.real_devices())
        try:
            torch_xla.launch(print)
        except RuntimeError as error:
            print(str(error).partition(" when")[0])
        """,
        PJRT_DEVICE="TPU",
    )
    assert lines == ["cpu CPU CPU:0", "PJRT_DEVICE is now CUDA, but it was CPU"]


@pytest.mark.parametrize(
    ("first", "message"),
    [("", _requirements.plugin_problem("cuda") or "cannot start"), ("torch.ones(2, device='xla')", "but it was CPU")],
    ids=["before_any_op", "after_an_op"],
)
def test_a_platform_that_is_set_after_the_import_never_becomes_a_run_on_the_cpu(first, message):
    body = f"import os\n{first}\nos.environ['PJRT_DEVICE'] = 'CUDA'\nprint(torch.ones(2).to('xla') + 1)"
    done = run_program(body, PJRT_DEVICE="CPU", **NO_ACCELERATOR)
    assert done.returncode == 1 and not done.stdout and message in done.stderr, done.stderr

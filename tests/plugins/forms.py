"""Runs an accelerator's forms of the ops on the CPU platform: `pytest --forms=tpu`, or the fixture `accelerator`.

XLA still compiles for the CPU, and Pallas kernels are interpreted. cuDNN cannot run, so the blocked form stands in.
"""

import contextlib
from unittest import mock

import pytest

import lazyxla
from lazyxla._backend import platform
from lazyxla._engine.engine import engine


def pytest_addoption(parser):
    parser.addoption("--forms", choices=["cuda", "tpu"], help="record and lower every op as for this platform")


@contextlib.contextmanager
def forms_of(name):
    if engine.start().name != "cpu":
        yield  # A real accelerator has its own forms tested instead.
        return
    lazyxla.sync()
    with mock.patch.object(platform, "_chosen", name), mock.patch.object(platform, "_requested", lambda: name):
        yield
        lazyxla.sync(wait=True)


@pytest.fixture(autouse=True)
def forms_from_the_command_line(request):
    name = request.config.getoption("forms")
    with forms_of(name) if name else contextlib.nullcontext():
        yield


@pytest.fixture(params=["cuda", "tpu"])
def accelerator(request):
    """The name of each accelerator in turn, whose forms the test's ops then take."""
    with forms_of(request.param):
        yield request.param

import gc
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

import lazyxla
from lazyxla._distributed.loader import cancel_feeders
from lazyxla._engine.engine import engine
from lazyxla._frontend.sizes.interception import interception

# An attached accelerator is tested only on request, as by `make accelerator`.
os.environ.setdefault("PJRT_DEVICE", "CPU")

pytest_plugins = ["plugins.compiling", "plugins.forms", "plugins.leaks", "plugins.overhead", "plugins.scheduling"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

# A shell starts background jobs with Ctrl-C ignored, which the tests' own processes would inherit too.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def fresh_step():
    """Each test starts with nothing pending, no programs, and the kernels for fixed sizes, whatever ran before."""
    gc.collect(0)
    lazyxla.sync()
    lazyxla.wait()
    engine.forget_programs()
    interception.stop()
    torch.manual_seed(0)
    yield
    cancel_feeders()  # An unfinished pass in a reference cycle would keep its thread until some later collection.
    # An error that the test leaves unraised is its own, and not the next test's.
    lazyxla.sync(wait=True)

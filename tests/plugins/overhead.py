"""Keeps idle threads and the garbage collector from taking the time of a worker."""

import gc
import os

import pytest


def pytest_configure():
    # For the workers and the processes that tests start. PyTorch's idle threads would spin on another worker's core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The test modules import millions of objects that live to the end, and each full collection would walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()

"""What the tests share: running the same code on the CPU and on the device, and counting what that cost."""

import contextlib
import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map_only

import lazyxla

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def slow(*values):
    """A case of a parametrized test that CI leaves out, and `make slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


@contextlib.contextmanager
def counting():
    """Gives the compiles, executions, fallbacks and counters of the block, once it has ended."""
    metrics, cost = lazyxla.metrics, SimpleNamespace()
    compiles, executions, counters = metrics.compiles(), metrics.executions(), metrics.counters()
    yield cost
    cost.compiles, cost.executions = metrics.compiles() - compiles, metrics.executions() - executions
    changes = {name: count - counters.get(name, 0) for name, count in metrics.counters().items()}
    cost.counters = {name: count for name, count in changes.items() if count}
    cost.fallbacks = {name: count for name, count in cost.counters.items() if name in metrics.fallbacks()}


def matches_cpu(function, *args, fallbacks=(), **tolerance):
    """Asserts that `function(*args)` gives on the device what it gives on the CPU, and returns that.

    Tensors among `args` are copied to each device in turn. With no `args`, the function gets the device.
    Exactly the ops named in `fallbacks`, such as "aten::nonzero", may run on the CPU.
    """

    def run(device):
        def move(tensor):
            return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

        return function(*tree_map_only(torch.Tensor, move, args)) if args else function(torch.device(device))

    def check_device(tensor):
        assert tensor.device.type == "xla"
        return tensor

    want = run("cpu")
    with counting() as cost:
        got = lazyxla.to_cpu(tree_map_only(torch.Tensor, check_device, run("xla")))
    torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
    assert set(cost.fallbacks) == set(fallbacks), cost.fallbacks
    return want


def late_compiles(body, steps=10, warm_up=3):
    """How many programs `body(step)` compiles after the first few steps."""
    for step in range(warm_up):
        body(step)
        lazyxla.sync()
    with counting() as cost:
        for step in range(warm_up, steps):
            body(step)
            lazyxla.sync()
    return cost.compiles


def run_program(body, timeout=180, imports="torch, lazyxla", **environment):
    """Runs Python source, after an import of `imports`, in a process of its own."""
    source = f"import {imports}\n" + textwrap.dedent(body)
    return subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, timeout=timeout, env=os.environ | environment
    )

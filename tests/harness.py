"""What the tests share: running the same code on the CPU and on the device, and counting what that cost."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import fork_server
import pytest
import torch
from launches import Case
from torch.utils._pytree import tree_leaves, tree_map_only

import lazyxla

TESTS = Path(__file__).parent

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def slow(*values):
    """A case of a parametrized test that CI leaves out, and `make slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def cases(launch, names, marks=()):
    """Values for a test's parameter `case`, one for each name, that share the launch. See `launches.py`."""
    return [pytest.param(Case(launch, name), id=f"{launch.label}-{name}", marks=marks) for name in names.split()]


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


def recorded_ops(*tensors):
    """The names of the pending ops that these tensors need, in order."""
    from torch_xla import _XLAC  # The processes that only import the harness do without `torch_xla`.

    return re.findall(r"\w+::[\w.]+", _XLAC._get_xla_tensors_text(list(tensors)))


def strides_of(results):
    """The strides of each tensor, with None for those that cannot matter, because no index moves along them."""
    tensors = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]
    return [
        tuple(int(stride) if size > 1 and x.numel() > 0 else None for size, stride in zip(x.shape, x.stride()))
        for x in tensors
    ]


def assert_same_strides(got, want, other_strides=()):
    """`got` must still be on the device, because a copy to the CPU closes the gaps of a view.

    `other_strides` has the positions of the tensors that are known to differ, and they must still differ.
    """
    pairs = enumerate(zip(strides_of(got), strides_of(want), strict=True))
    differences = {at: f"{ours}, not {theirs}" for at, (ours, theirs) in pairs if ours != theirs}
    assert set(differences) == set(other_strides), f"The results whose strides are not the CPU's: {differences}"


def matches_cpu(function, *args, fallbacks=(), other_strides=(), **tolerance):
    """Asserts that `function(*args)` has the CPU's values and strides on the device, and returns the CPU's result.

    Tensors among `args` are copied to each device in turn. With no `args`, the function gets the device.
    Exactly the ops named in `fallbacks`, such as "aten::_add_relu", may run on the CPU.
    `other_strides` is for a known difference; see `assert_same_strides`.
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
        on_device = tree_map_only(torch.Tensor, check_device, run("xla"))
        got = lazyxla.to_cpu(on_device)
    torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
    assert_same_strides(on_device, want, other_strides)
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


def environment_with(**variables):
    """The environment for a process that a test starts, in which the tests' own modules can be imported."""
    paths = [str(TESTS), str(TESTS.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | {name: str(value) for name, value in variables.items()}


def is_read_at_start(variables):
    """Whether Python, or the import of torch or JAX, reads one of the variables. A forked process would miss it."""
    return any(name.startswith(("PYTHON", "JAX_", "TORCH_", "OMP_")) for name in variables)


def run_python(*arguments, timeout=900, **variables):
    """Runs a new interpreter with these arguments."""
    command, environment = [sys.executable, *map(str, arguments)], environment_with(**variables)
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment)


def run_script(path, *arguments, timeout=900, **variables):
    """Runs a script that imports torch before lazyxla, in a process of its own."""
    body = f"sys.argv = {list(map(str, [path, *arguments]))}; runpy.run_path(sys.argv[0], run_name='__main__')"
    return run_program(body, timeout, imports="runpy, sys, torch", **variables)


def run_program(body, timeout=180, imports="torch, lazyxla", **variables):
    """Runs Python source, after an import of `imports`, in a process of its own.

    The process is forked with torch and JAX already loaded, unless the program could tell the difference.
    """
    source, names = f"import {imports}\n" + textwrap.dedent(body), imports.split(", ")
    begins_with_torch = "torch" in names and {"lazyxla", "torch_xla"}.isdisjoint(names[: names.index("torch")])
    if begins_with_torch and not is_read_at_start(variables):
        return fork_server.run(source, environment_with(**variables), timeout)
    return run_python("-c", source, timeout=timeout, **variables)

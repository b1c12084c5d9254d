"""Most tests have XLA compile with less effort, because optimizing their small programs would take most of their time.

A test of what is recorded, cut, cached or sent does not depend on the machine code. A test of an op's values does,
since XLA's optimizer and its code generator have had faults of their own. So these compile exactly as for a user:

- the tests in `tests/lowering`;
- a test that is marked `optimized`;
- every test, under `pytest --optimized`.
"""

import functools
import os

import jax
import pytest
from jax._src import compiler

LESS_EFFORT = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    # The older generator of loops, which does not pass through MLIR.
    "xla_cpu_use_fusion_emitters": False,
}


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile in every test with the options that users get")


@functools.cache
def known_options():
    """Those of `LESS_EFFORT` that this jaxlib has. It aborts the process at an unknown name in `XLA_FLAGS`."""

    def is_known(name, value):
        try:
            jax.jit(lambda: (), compiler_options={name: value}, keep_unused=True).lower().compile()
        except jax.errors.JaxRuntimeError:
            return False
        return True

    return {name: value for name, value in LESS_EFFORT.items() if is_known(name, value)}


def is_optimized(item):
    if item.config.getoption("optimized") or item.get_closest_marker("optimized"):
        return True
    return item.path.parent.name == "lowering"


@pytest.fixture(autouse=True)
def compile_with_less_effort(request):
    if is_optimized(request.node):
        yield
        return
    # The probe also makes XLA read `XLA_FLAGS`, which it does only once. So the flags below reach only new processes.
    options, get_compile_options = known_options(), compiler.get_compile_options
    flags = [f"--{name}={str(value).lower()}" for name, value in options.items()]

    def with_less_effort(*args, env_options_overrides=None, **kwargs):
        return get_compile_options(*args, env_options_overrides=options | (env_options_overrides or {}), **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "get_compile_options", with_less_effort)
        patch.setenv("XLA_FLAGS", " ".join([*flags, os.environ.get("XLA_FLAGS", "")]).strip())
        yield

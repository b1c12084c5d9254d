"""`lazyxla doctor`: what is installed, whether it works, and what to do if not."""

import importlib.util
import os
import platform as host
from pathlib import Path

import torch

import lazyxla
from lazyxla import _requirements, _settings
from lazyxla._backend import platform
from lazyxla._engine.engine import engine

_OPTIONAL = ("jax-cuda13-pjrt", "jax-cuda12-pjrt", "libtpu", "transformers", "accelerate")


def examine() -> int:
    """Prints the findings, and returns the exit status: 1 if there is a problem."""
    print(f"lazyxla {lazyxla.__version__}, on Python {host.python_version()}, {host.system()} {host.machine()}")
    for name in ("torch", "jax", "jaxlib", "numpy", *filter(_requirements.version_of, _OPTIONAL)):
        print(f"{name} {_requirements.version_of(name)}")
    bad_settings = _show_settings()
    problems = [*_foreign_package(), *(bad_settings or [*_settings.left_out(platform.expected()), *_try_device()])]
    for note in _requirements.untested():
        print(f"\nNote: {note}")
    for problem in problems:
        print(f"\nProblem: {problem}")
    if not problems:
        print("\nNo problem found.")
    return int(bool(problems))


def _show_settings() -> list[str]:
    """Prints the valid settings, and returns a problem for each of the others."""
    print("\nSettings")
    problems = []
    for setting in _settings.SETTINGS:
        try:
            value = setting.get()
        except ValueError as error:
            problems.append(f"{error}. Correct it, or unset it.")
        else:
            shown = ":".join(sorted(value)) if isinstance(value, frozenset) else value
            print(f"  {setting.variable}={shown}{'  (set)' if os.environ.get(setting.variable) else ''}")
    return problems


def _foreign_package() -> list[str]:
    """Finds a `torch_xla` that is not ours, without importing it: PyTorch/XLA's binary may abort beside this torch."""
    spec = importlib.util.find_spec("torch_xla")
    origin = spec and spec.origin
    reinstall = "in a clone of lazyxla, run: pip install --force-reinstall --no-deps ."
    if problem := _requirements.pytorch_xla_problem():
        return [problem]
    if not origin:
        return [f"The package torch_xla is missing, as after PyTorch/XLA is uninstalled. To restore it, {reinstall}"]
    if "lazyxla" not in Path(origin).read_text(errors="replace"):
        return [f"`import torch_xla` finds {origin}, which is not lazyxla's. Remove it. Then, {reinstall}"]
    return []


def _try_device() -> list[str]:
    try:
        target = engine.start()
        print(f"\nPlatform {platform.name().upper()}")
        for device in target.mesh_devices or target.device.client.local_devices():
            print(f"  {device}: {device.device_kind}")
        x = torch.linspace(-1, 1, 16).reshape(4, 4)
        ours, theirs = (
            torch.autograd.grad((y @ y).tanh().sum(), y)[0] for y in (x.to("xla").requires_grad_(), x.requires_grad_())
        )
        torch.testing.assert_close(ours.cpu(), theirs)
    except Exception as error:
        return [f"A small computation failed. {type(error).__name__}: {error}"]
    print("  A matrix product and its gradient match the CPU's.")
    return []

"""Describes the public API as text, one name on each line. `python api.py > api.txt` lists that of the lazyxla in use.

    lazyxla.spmd:Mesh.size (self)       a function or method, without annotations
    lazyxla:CompileError RuntimeError   an exception, with its built-in base
    torch_xla.core.xla_model:REDUCE_SUM = 'sum'
    lazyxla:spmd                        any other name, which only has to exist
    $PJRT_DEVICE = 'CPU'                an environment variable, with its default
    command lazyxla run --html

What a class inherits from PyTorch or Python is left out, because it changes with their releases.
"""

import ast
import contextlib
import enum
import importlib
import inspect
import io
import operator
import pkgutil
import re
import runpy
from unittest import mock

import torch

import lazyxla
import torch_xla
from lazyxla import _settings
from torch_xla import _left_out

#: Called by PyTorch or by libraries that were written for PyTorch/XLA, although they look private.
CALLED_FROM_OUTSIDE = {"_fetch_gradients", "_initialized", "_is_in_bad_fork"}
PROTOCOLS = {f"__{name}__" for name in ("init", "call", "enter", "exit", "iter", "next", "len", "getitem")}


def is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] in ("lazyxla", "torch_xla")


def module_named(name):
    """`torch.xla` and `lazyxla.distributed.differentiable` are attributes, which cannot be imported."""
    parent, _, last = name.rpartition(".")
    if name in ("torch.xla", "lazyxla.distributed.differentiable"):
        return getattr(importlib.import_module(parent), last)
    return importlib.import_module(name)


def public_modules():
    ours = [f"lazyxla.{info.name}" for info in pkgutil.iter_modules(lazyxla.__path__) if info.name[0] != "_"]
    theirs = {info.name for info in pkgutil.walk_packages(torch_xla.__path__, "torch_xla.")} - {_left_out.__name__}
    return ["lazyxla", *ours, "lazyxla.distributed.differentiable", "torch.xla", "torch_xla", *sorted(theirs)]


def public_names(module):
    """`__all__`, or else what the module defines or imports as `x as x`."""
    if "__all__" in vars(module):
        return sorted({*module.__all__, *({"__version__"} & set(vars(module)))})
    names = set()
    for statement in ast.parse(inspect.getsource(module)).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.add(statement.name)
        elif isinstance(statement, ast.ImportFrom):
            names.update(alias.name for alias in statement.names if alias.asname == alias.name)
        elif isinstance(statement, ast.Assign):
            targets = [node for target in statement.targets for node in ast.walk(target)]
            assigned = [node.id for node in targets if isinstance(node, ast.Name)]
            names.update(name for name in assigned if not is_type_alias(getattr(module, name)))
    if module is torch_xla._XLAC:
        return sorted(names - {"__getattr__"})
    return sorted(name for name in names if name[0] != "_" or name in CALLED_FROM_OUTSIDE)


def is_type_alias(value):
    return type(value).__module__ in ("typing", "types")


def public_members(cls):
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    names = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
    return sorted(name for name in names if name[0] != "_" or name in PROTOCOLS)


class Source(str):
    """Text that `inspect.Signature` prints as it is."""

    __repr__ = str.__str__


def default_text(value):
    if isinstance(value, tuple):
        return ast.unparse(ast.Tuple([ast.Name(default_text(item)) for item in value]))
    if value is None or isinstance(value, bool | int | float | str | bytes | torch.dtype):
        return repr(value)
    return getattr(value, "__name__", "...")


def signature_text(function):
    parameters = [
        parameter.replace(
            annotation=parameter.empty,
            default=parameter.empty
            if parameter.default is parameter.empty
            else Source(default_text(parameter.default)),
        )
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def look_up(name):
    module, _, path = name.partition(":")
    return operator.attrgetter(path)(module_named(module)) if path else module_named(module)


def describe(name):
    """What follows the name on its line."""
    value, last = look_up(name), re.split("[:.]", name)[-1]
    if isinstance(value, enum.Enum):
        return f"= {value.value!r}"
    if isinstance(value, str) and last.isupper():
        return f"= {value!r}"
    if inspect.isclass(value):
        bases = [base for base in value.__mro__ if base.__module__ == "builtins"]
        return bases[0].__name__ if issubclass(value, BaseException) else ""
    return signature_text(value) if callable(value) and is_ours(value) else ""


def python_names():
    for module in public_modules():
        yield module
        for name in public_names(module_named(module)):
            yield f"{module}:{name}"
            value = look_up(f"{module}:{name}")
            if inspect.isclass(value) and is_ours(value):
                yield from (f"{module}:{name}.{member}" for member in public_members(value))
    # These repeat their parents' names, which are listed above.
    yield from (f"torch_xla.{alias}" for alias in _left_out.ALIASES)


def variables():
    return [f"${setting.variable} = {setting.default!r}" for setting in _settings.SETTINGS]


def commands(*words):
    """The command, its flags and its subcommands, as `--help` shows them."""
    with (
        mock.patch("sys.argv", ["lazyxla", *words, "--help"]),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("lazyxla", run_name="__main__")
    usage, prefix = output.getvalue().partition("\n\n")[0], " ".join(["command lazyxla", *words])
    lines = [prefix, *(f"{prefix} {flag}" for flag in re.findall(r"--[\w-]+", usage))]
    for choices in re.findall(r"\{(.*?)\}", usage):
        lines += [line for choice in choices.split(",") for line in commands(*words, choice)]
    return lines


if __name__ == "__main__":
    print(*(f"{name} {describe(name)}".strip() for name in python_names()), *variables(), *commands(), sep="\n")

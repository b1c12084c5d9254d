"""Whether torch, JAX and the platform's plugin fit this package and one another, and the commands that mend them."""

import ast
import functools
import gc
import importlib
import pkgutil
import re
import warnings
from importlib import metadata
from pathlib import Path

#: The oldest and the newest releases that the tests have passed on.
TORCH_TESTED, JAX_TESTED = ((2, 11), (2, 16)), ((0, 10, 2), (0, 12, 2))

#: For each platform, the distributions that can serve it, and the extra of JAX that installs the first.
_PLUGINS = {
    "cuda": (("jax-cuda13-pjrt", "jax-cuda12-pjrt"), "cuda13"),
    "tpu": (("libtpu", "libtpu-nightly"), "tpu"),
}

#: The file with the private names of each library that lazyxla cannot do without.
_PRIVATE_NAMES = {"torch": "_torch_private/__init__.py", "jax": "_jax_private.py"}


@functools.cache
def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def release(version: str) -> tuple[int, ...]:
    """The numbers of a version: (2, 13, 0) for "2.13.0+cpu"."""
    return tuple(map(int, re.findall(r"\d+", version.partition("+")[0])[:3]))


def jaxlib_release() -> tuple[int, ...]:
    return release(importlib.import_module("jaxlib.version").__version__)


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def library_problems() -> list[str]:
    """What is wrong with the versions of torch and JAX. It imports neither, since the import is what would fail."""
    problems = []
    for name, oldest in ("torch", TORCH_TESTED[0]), ("jax", JAX_TESTED[0]), ("jaxlib", JAX_TESTED[0]):
        found = version_of(name)
        if found is not None and release(found) < oldest:
            wanted = f"{name}>={_dotted(oldest)}"
            problems.append(f"lazyxla needs {wanted}, but {found} is installed. Run: pip install '{wanted}'")
    jax, jaxlib = version_of("jax"), version_of("jaxlib")
    if jax and jaxlib and not problems and release(jaxlib) > release(jax):
        problems.append(f"jaxlib {jaxlib} is newer than jax {jax}. Run: pip install 'jax=={jaxlib}'")
    return problems


def install_command(platform: str) -> str:
    extra = f"[{_PLUGINS[platform][1]}]" if platform in _PLUGINS else ""
    return f"pip install 'jax{extra}=={version_of('jax')}'"


def plugin_problem(platform: str) -> str | None:
    """A message if JAX's plugin for the platform is missing, or is of another release than JAX needs."""
    if platform not in _PLUGINS:
        return None
    installed = {name: found for name in _PLUGINS[platform][0] if (found := version_of(name))}
    start = f"PJRT_DEVICE={platform.upper()}, but"
    if not installed:
        return f"{start} jax {version_of('jax')} has no plugin for it. Run: {install_command(platform)}"
    for name, found in installed.items():
        wanted = _pinned_by_jax(name) if platform == "tpu" else version_of("jaxlib")
        if wanted and release(found)[: len(release(wanted))] != release(wanted):
            mismatch = f"{name} is {found}, where jax {version_of('jax')} needs {wanted}"
            return f"{start} {mismatch}. Run: {install_command(platform)}"
    return None


def _pinned_by_jax(name: str) -> str | None:
    pins = (re.match(rf"{re.escape(name)}==([\d.]*\d)", line) for line in metadata.requires("jax") or ())
    return next((pin[1] for pin in pins if pin), None)


def require_plugin(platform: str) -> None:
    if problem := plugin_problem(platform):
        raise RuntimeError(problem)


def cannot_start(platform: str, cause: object) -> RuntimeError:
    return RuntimeError(
        f"PJRT_DEVICE={platform.upper()}, but jax {version_of('jax')} cannot start that platform: {cause}\n"
        f"Check the driver and JAX_PLATFORMS, or install the plugin again with: {install_command(platform)}\n"
        "To do without the accelerator, set PJRT_DEVICE=CPU."
    )


def untested() -> list[str]:
    """A note for each of torch and JAX that is newer than the tests have seen."""
    found = [(name, version_of(name), newest) for name, newest in (("torch", TORCH_TESTED[1]), ("jax", JAX_TESTED[1]))]
    return [
        f"{name} {version} is newer than {_dotted(newest)}, the newest that lazyxla has been tested with."
        for name, version, newest in found
        if version and release(version)[: len(newest)] > newest
    ]


def missing_private_names(source: str) -> list[str]:
    """The names of torch and JAX that this source of ours uses, and that the installed ones lack."""
    tree, roots, used = ast.parse(source), {"torch": "torch", "jax": "jax", "_C": "torch._C"}, set()
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(("torch", "jax")):
            roots |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    for part in ast.walk(tree):
        match part:
            case ast.Attribute():
                used.add(ast.unparse(part))
            case ast.Constant(str() as text) if text.startswith("torch."):  # The name of a function that is patched.
                used.add(text)
    chains = (chain.partition(".") for chain in used if re.fullmatch(r"[\w.]+", chain))
    names = {*roots.values(), *(f"{roots[root]}.{rest}" for root, _, rest in chains if root in roots)}
    return sorted(name for name in names if not resolves(name))


def resolves(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def pytorch_xla_problem() -> str | None:
    """A message if PyTorch/XLA is installed too. Whichever came later has overwritten files of the other."""
    theirs = [found.version for found in metadata.distributions(name="torch_xla") if "+lazyxla" not in found.version]
    if not theirs:
        return None
    # While lazyxla's own record is there, pip may remove that one in place of PyTorch/XLA.
    return (
        f"PyTorch/XLA {theirs[0]} is installed beside lazyxla, and both provide the package torch_xla. "
        "Run `pip uninstall lazyxla`, then `pip uninstall torch_xla`, and then install lazyxla again."
    )


def check() -> None:
    """Refuses a library that is too old, or an untested release that lacks a private name which lazyxla uses."""
    if problem := pytorch_xla_problem():
        warnings.warn(problem, RuntimeWarning, stacklevel=3)
    if problems := library_problems():
        raise ImportError("\n".join(problems))
    for note in untested():
        library, newest = ("torch", TORCH_TESTED[1]) if note.startswith("torch") else ("jax", JAX_TESTED[1])
        if missing := missing_private_names(Path(__file__).parent.joinpath(_PRIVATE_NAMES[library]).read_text()):
            command = f"pip install '{library}=={_dotted(newest)}.*'"
            raise ImportError(f"{note} It lacks {', '.join(missing)}. Upgrade lazyxla, or run: {command}")


def import_libraries() -> None:
    """Imports torch and JAX with the garbage collector paused."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        for name in "torch", "jax":
            importlib.import_module(name)
    finally:
        if was_enabled:
            gc.enable()

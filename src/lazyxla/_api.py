"""The public functions that a single-process program uses."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TypedDict, TypeVar, Unpack, overload

import torch

from lazyxla._backend import platform, xla_flags
from lazyxla._containers import Data, map_tensors, tensors_in
from lazyxla._engine.engine import engine
from lazyxla._frontend import device_index, files, host, steps, storage
from lazyxla._frontend.region import Region
from lazyxla._lowering.options import Precision

Function = TypeVar("Function", bound=Callable[..., object])
#: XLA's options, by their flags' names.
Options = Mapping[str, str | int | float | bool]

_PRECISIONS = ("default", "high", "highest")


class _CompileKeywords(TypedDict, total=False):
    full_graph: bool
    name: str | None
    max_different_graphs: int | None
    options: Options | None


def device(index: int | None = None) -> torch.device:
    """This process's xla device."""
    platform.expected()  # Raises for a bad PJRT_DEVICE.
    device_index.check(index)
    return torch.device("xla", 0)


@overload
def compile(function: Function, **keywords: Unpack[_CompileKeywords]) -> Function: ...
@overload
def compile(function: None = None, **keywords: Unpack[_CompileKeywords]) -> Region: ...
def compile(
    function: Function | None = None,
    *,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    options: Options | None = None,
) -> Function | Region:
    """Makes each call of `function` one step. Its Python runs on every call.

    With no function, the result is a context manager and a decorator.

    Args:
        full_graph: raise if anything inside, such as a read or a fallback, would split the step.
        name: what errors call the region.
        max_different_graphs: raise if the region records more graphs than this.
        options: XLA's options for the region's programs, as for `set_compile_options`.
    """
    region = Region(full_graph, name or getattr(function, "__name__", None), max_different_graphs, options)
    return region if function is None else region(function)


def step() -> Region:
    """A context manager and a decorator that makes its code one step, however many optimizers step in it."""
    return Region()


def manual_seed(seed: int) -> None:
    """Seeds the device's random ops. `torch.manual_seed` does this too."""
    engine.random.seed(int(seed))


def get_rng_state() -> int:
    """The device's whole random state."""
    return engine.random.state


def set_rng_state(state: int) -> None:
    """Resumes the random stream from a state that `get_rng_state` gave, or starts it from a seed."""
    manual_seed(state)


@contextlib.contextmanager
def fork_rng() -> Iterator[None]:
    """Puts the device's random state back when the block ends."""
    state = get_rng_state()
    try:
        yield
    finally:
        engine.random.state = state


def set_matmul_precision(precision: str | None) -> None:
    """How exactly accelerators multiply float32: "highest", as the CPU does, or the faster "high" or "default".

    It overrides PyTorch's own flags and `XLA_USE_BF16`, until it is given None. On the CPU platform all three are
    exact. What is already pending runs first, at the earlier precision.
    """
    if precision is not None and precision not in _PRECISIONS:
        raise ValueError(f"Unknown precision {precision!r}. The choices are {', '.join(_PRECISIONS)}.")
    steps.sync()
    engine.precision.own = None if precision is None else Precision(precision, precision)


def get_matmul_precision() -> str:
    """The precision of float32 products, whoever has set it. Under `XLA_USE_BF16` it is "default"."""
    products = engine.precision.on(platform.expected()).products
    return products if products in _PRECISIONS else "default"


def set_compile_options(options: Options | None) -> None:
    """XLA's options, by their flags' names, for the programs from now on. What is already pending runs first."""
    engine.launch_all()
    engine.xla_flags = xla_flags.from_user(options)


def memory_info() -> dict[str, int]:
    """`bytes_used` by the device's arrays and their `bytes_limit`, and `peak_bytes_used`.

    The CPU platform keeps no peak. Until `torch.xla.reset_peak_memory_stats()` it gives that of the whole process.
    """
    names = {"bytes_in_use": "bytes_used", "bytes_limit": "bytes_limit", "peak_bytes_in_use": "peak_bytes_used"}
    return {names[name]: value for name, value in engine.start().memory_usage().items() if name in names}


def to_cpu(data: Data) -> Data:
    """`data` with a CPU copy of each device tensor in its containers. Runs at most one program."""
    with host.reading(filter(storage.is_xla, tensors_in(data))):
        return map_tensors(data, _cpu_copy)


def _cpu_copy(tensor: torch.Tensor) -> torch.Tensor:
    if not storage.is_xla(tensor):
        return tensor
    return tensor.detach().cpu().requires_grad_(tensor.requires_grad)


def to_device(data: Data) -> Data:
    """`data` with each tensor in its containers moved to the device."""
    return map_tensors(data, lambda tensor: tensor.to("xla"))


def save(data: object, file: files.File) -> None:
    """`torch.save` with every tensor written as a CPU tensor, so that the file loads anywhere.

    A regular file is replaced in one move and keeps its mode, so it is never left half written. Links are followed,
    and a pipe or a device is written directly.
    """
    engine.ranks.flush()
    files.save(data, file)

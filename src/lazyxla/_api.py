"""The public functions that a single-process program uses, beside those of `_device.steps`."""

import contextlib
import copy
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch

from lazyxla._device import host, indices, rng, steps, storage
from lazyxla._runtime import platform


def device(index: int | None = None) -> torch.device:
    """This process's xla device."""
    platform.name()
    indices.check(index)
    return torch.device("xla", 0)


def compile(function: Callable[..., Any] | None = None) -> Any:
    """Makes each call of `function` one step. Its Python runs on every call. With no function, this is `step()`."""
    return steps.step() if function is None else steps.step()(function)


def manual_seed(seed: int) -> None:
    """Seeds the device's random ops. `torch.manual_seed` does this too."""
    rng.default.seed(int(seed))


def get_rng_state() -> int:
    """The device's whole random state."""
    return rng.default.state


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
        rng.default.state = state


def to_cpu(data: Any) -> Any:
    """`data` with a CPU copy of each device tensor in its containers. Runs at most one program."""
    found: list[torch.Tensor] = []
    _map_tensors(data, found.append)
    host.compute(filter(storage.is_xla, found))
    return _map_tensors(data, _cpu_copy)


def _cpu_copy(tensor: torch.Tensor) -> torch.Tensor:
    if not storage.is_xla(tensor):
        return tensor
    return tensor.detach().cpu().requires_grad_(tensor.requires_grad)


def to_device(data: Any) -> Any:
    """`data` with each tensor in its containers moved to the device."""
    return _map_tensors(data, lambda tensor: tensor.to("xla"))


def _map_tensors(data: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    done: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if id(item) not in done:
            done[id(item)] = (item, rebuild(item))
        return done[id(item)][1]

    def rebuild(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return function(item)
        if isinstance(item, tuple):
            return type(item)(*map(visit, item)) if hasattr(item, "_fields") else type(item)(map(visit, item))
        if isinstance(item, list | set):
            return type(item)(map(visit, item))
        if isinstance(item, Mapping) and hasattr(item, "__setitem__"):
            # A copy keeps the type, and attributes such as a state dict's `_metadata`.
            mapping: Any = copy.copy(item)
            for key, value in item.items():
                mapping[key] = visit(value)
            return mapping
        if hasattr(item, "__dataclass_fields__") and not isinstance(item, type):
            record = copy.copy(item)
            for name in item.__dataclass_fields__:
                object.__setattr__(record, name, visit(getattr(item, name)))
            return record
        return item

    return visit(data)


def save(data: Any, file: str | os.PathLike[str] | IO[bytes]) -> None:
    """`torch.save` with the tensors on the CPU, so that the file loads anywhere. A path is never left half written."""
    data = to_cpu(data)
    if not isinstance(file, str | os.PathLike):
        torch.save(data, file)
        return
    path = Path(file).resolve()
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as stream:
            torch.save(data, stream)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)

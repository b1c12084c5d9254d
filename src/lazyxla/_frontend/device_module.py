"""`torch.xla`: what PyTorch's own code asks of a device's module, after the pattern of `torch.cuda`."""

import contextlib

import torch

from lazyxla._backend import allocator, platform
from lazyxla._engine.engine import engine
from lazyxla._frontend import device_index, steps
from lazyxla._frontend.device_index import DeviceLike

#: Checkpointing saves the random state only if this is set, and the state exists before the runtime does.
_initialized = True


def is_available() -> bool:
    """True, since XLA's CPU platform comes with JAX."""
    return True


def is_initialized() -> bool:
    """Whether the runtime has started, which it does at the device's first use."""
    return platform.is_started()


def _is_in_bad_fork() -> bool:
    return platform.is_forked()


def device_count() -> int:
    """1: a process has one device, which under SPMD spans all of the platform's."""
    return 1


def current_device() -> int:
    """0, the index of the only device."""
    return 0


def set_device(device: DeviceLike) -> None:
    """Only checks that `device` names this process's device."""
    device_index.check(device)


class device(contextlib.nullcontext[None]):
    """Selects a device for a block. There is only one, so this just checks it."""

    def __init__(self, device: DeviceLike) -> None:
        super().__init__()
        if device != -1:
            device_index.check(device)


def synchronize(device: DeviceLike = None) -> None:
    """Runs everything that is pending and waits for it."""
    device_index.check(device)
    steps.sync(wait=True)


class Stream:
    """The device runs its programs in order, so all streams are one, and none has to wait for another."""

    def __init__(self, device: DeviceLike = None) -> None:
        device_index.check(device)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream)

    def __hash__(self) -> int:
        return 0

    def wait_stream(self, other: "Stream") -> None:
        """Cannot matter."""

    def synchronize(self) -> None:
        """Waits for the programs that have been launched. It ends no step, as background threads call it."""
        engine.runs.wait()


current_stream = default_stream = Stream
stream = contextlib.nullcontext


def empty_cache() -> None:
    """Hands freed memory back to the system. An accelerator's plugin keeps its own pool, which has no such call."""
    allocator.release_freed_memory()


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    """What the device's arrays take, under the names of `torch.cuda`. On the CPU platform the peak is the process's."""
    device_index.check(device)
    usage = engine.start().memory_usage()
    names = {"bytes_in_use": "allocated_bytes.all.current", "peak_bytes_in_use": "allocated_bytes.all.peak"}
    return {theirs: usage[ours] for ours, theirs in names.items() if ours in usage}


def manual_seed(seed: int) -> None:
    """Seeds the device's random ops. `torch.manual_seed` does this too."""
    engine.random.seed(int(seed))


manual_seed_all = manual_seed


def initial_seed(device: DeviceLike = None) -> int:
    """The seed that was last set."""
    device_index.check(device)
    return engine.random.initial_seed


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    """The device's random state, as a tensor of 8 bytes on the CPU."""
    device_index.check(device)
    return engine.random.save()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    """Resumes from a state that `get_rng_state` gave."""
    device_index.check(device)
    engine.random.restore(new_state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    """The dtypes that `torch.autocast` accepts for the device."""
    return [torch.bfloat16, torch.float16]


def is_bf16_supported() -> bool:
    """True, since XLA has bfloat16 on every platform."""
    return True

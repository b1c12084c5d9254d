"""`torch.xla`: what PyTorch's own code asks of a device's module, after the pattern of `torch.cuda`."""

import contextlib
import secrets
from collections.abc import Iterable

import torch

from lazyxla._backend import allocator, platform
from lazyxla._engine.engine import engine
from lazyxla._frontend import device_index, steps
from lazyxla._frontend.device_index import DeviceLike
from lazyxla._frontend.streams import Event as Event
from lazyxla._frontend.streams import Stream as Stream
from lazyxla._lowering.dtypes import TO_NUMPY

#: Checkpointing saves the random state only if this is set, and the state exists before the runtime does.
_initialized = True


def is_available() -> bool:
    """True, since XLA's CPU platform comes with JAX."""
    return True


def is_initialized() -> bool:
    """Whether the runtime has started, which it does at the device's first use."""
    return platform.is_started()


def init() -> None:
    """Starts the runtime."""
    engine.start()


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


current_stream = default_stream = Stream
stream = StreamContext = contextlib.nullcontext


def set_stream(stream: torch.Stream) -> None:
    """Only checks that the stream is the device's, since all of those are one."""
    device_index.check(stream.device)


def is_current_stream_capturing() -> bool:
    """False, since no stream records a CUDA graph."""
    return False


def get_device_name(device: DeviceLike = None) -> str:
    """The model of the device, as its plugin names it."""
    device_index.check(device)
    return engine.start().chip.kind


def get_device_capability(device: DeviceLike = None) -> dict[str, set[torch.dtype]]:
    """The dtypes that the device holds, in the form that `torch.accelerator` gives them."""
    device_index.check(device)
    return {"supported_dtypes": set(TO_NUMPY)}


def empty_cache() -> None:
    """Hands freed memory back to the system. An accelerator's plugin keeps its own pool, which has no such call."""
    allocator.release_freed_memory()


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    """What the device's arrays take, under the names of `torch.cuda`. A value that is pending takes nothing yet.

    Until `reset_peak_memory_stats`, the CPU platform's peak is that of the whole process.
    """
    usage = _memory_usage(device)
    used, peak = usage["bytes_in_use"], usage.get("peak_bytes_in_use", usage["bytes_in_use"])
    pool = usage.get("pool_bytes", 0)
    return {
        "allocated_bytes.all.current": used,
        "allocated_bytes.all.peak": peak,
        "reserved_bytes.all.current": max(pool, used),
        "reserved_bytes.all.peak": max(pool, peak),
    }


def _memory_usage(device: DeviceLike) -> dict[str, int]:
    device_index.check(device)
    return engine.start().memory_usage()


def memory_allocated(device: DeviceLike = None) -> int:
    """The bytes that the device's arrays take."""
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device: DeviceLike = None) -> int:
    """The most bytes that arrays and a running program have taken, since the start or `reset_peak_memory_stats`."""
    return memory_stats(device)["allocated_bytes.all.peak"]


def memory_reserved(device: DeviceLike = None) -> int:
    """The bytes in the plugin's pool, or those in use if it has no pool."""
    return memory_stats(device)["reserved_bytes.all.current"]


def max_memory_reserved(device: DeviceLike = None) -> int:
    """The most that `memory_reserved` has been."""
    return memory_stats(device)["reserved_bytes.all.peak"]


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    """`memory_stats` as text. It is always short, so `abbreviated` cannot matter."""
    return "\n".join(f"{name:<28}{nbytes / 2**20:>12,.1f} MiB" for name, nbytes in memory_stats(device).items())


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Starts the peak again from what is in use now."""
    device_index.check(device)
    engine.start().peak.reset()


reset_max_memory_allocated = reset_peak_memory_stats


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    """Only checks `device`, since none of `memory_stats` is a running total."""
    device_index.check(device)


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The bytes that the device's arrays leave free, and those that it has in all."""
    usage = _memory_usage(device)
    return max(usage["bytes_limit"] - usage["bytes_in_use"], 0), usage["bytes_limit"]


def manual_seed(seed: int) -> None:
    """Seeds the device's random ops. `torch.manual_seed` does this too."""
    engine.random.seed(int(seed))


def seed() -> None:
    """Seeds the device's random ops with a random number."""
    manual_seed(secrets.randbits(63))


manual_seed_all, seed_all = manual_seed, seed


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


def get_rng_state_all() -> list[torch.Tensor]:
    """A list with the state of the one device."""
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    """Resumes from what `get_rng_state_all` gave."""
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def get_amp_supported_dtype() -> list[torch.dtype]:
    """The dtypes that `torch.autocast` accepts for the device."""
    return [torch.bfloat16, torch.float16]


def is_bf16_supported() -> bool:
    """True, since XLA has bfloat16 on every platform."""
    return True

"""Every setting, declared once with its default, environment name and help."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

SETTINGS: list["Setting[Any]"] = []


@dataclass
class Setting(Generic[Value]):
    variable: str
    default: Value
    parse: Callable[[str], Value]
    help: str

    def __post_init__(self) -> None:
        SETTINGS.append(self)

    def get(self) -> Value:
        text = os.environ.get(self.variable, "").strip()
        if not text:
            return self.default
        try:
            return self.parse(text)
        except ValueError as error:
            raise ValueError(f"{self.variable}={text!r} is not valid: {error}") from None


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ValueError("expected a positive integer")
    return int(text)


def _flag(text: str) -> bool:
    return _one_of("0", "1", "FALSE", "TRUE")(text) in ("1", "TRUE")


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.upper() not in choices:
            raise ValueError(f"the choices are {', '.join(choices)}")
        return text.upper()

    return parse


device_type = Setting("PJRT_DEVICE", "CPU", _one_of("CPU", "CUDA", "TPU"), "The platform that runs the programs.")
cpu_devices = Setting("CPU_NUM_DEVICES", 1, _positive, "How many processes `spawn` starts on the CPU platform.")
cache_size = Setting("XLA_COMPILATION_CACHE_SIZE", 2048, _positive, "How many compiled programs are kept in memory.")
disk_cache_path = Setting("XLA_PERSISTENT_CACHE_PATH", "", str, "A private folder in which compiled programs are kept.")
disk_cache_read_only = Setting("XLA_PERSISTENT_CACHE_READ_ONLY", False, _flag, "Whether that folder is only read.")
disk_cache_bytes = Setting("LAZYXLA_PERSISTENT_CACHE_BYTES", 1 << 30, _positive, "How large that folder may grow.")
sync_wait = Setting("XLA_SYNC_WAIT", False, _flag, "Whether every `sync()` waits for its program to finish.")
experimental: Setting[frozenset[str]] = Setting(
    "XLA_EXPERIMENTAL",
    frozenset(),
    lambda text: frozenset(name.strip() for name in text.split(":")),
    "Which of `nonzero`, `masked_select` and `masked_scatter`, joined by colons, give bounded dynamic sizes.",
)
max_pending_ops = Setting(
    "LAZYXLA_MAX_PENDING_OPS", 2000, _positive, "How many ops a loop without `sync()` records before they run."
)
max_steps_in_flight = Setting(
    "LAZYXLA_MAX_STEPS_IN_FLIGHT", 2, _positive, "How many programs may be unfinished while Python records the next."
)
keep_freed_memory = Setting(
    "LAZYXLA_KEEP_FREED_MEMORY", True, _flag, "Whether, on the CPU platform, glibc keeps up to 1 GiB of freed memory."
)
value_checks = Setting(
    "LAZYXLA_VALUE_CHECKS", True, _flag, "Whether programs look for bad values, such as an index out of range."
)

"""Every setting, declared once with its default, environment name and help."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

SETTINGS: list["Setting[Any]"] = []


@dataclass
class Setting(Generic[Value]):
    """An environment variable. It is read at each use, so a script may set it after its imports."""

    variable: str
    default: Value
    parse: Callable[[str], Value]
    help: str

    def __post_init__(self) -> None:
        # Some settings are read several times in each step.
        self.parse = functools.cache(self.parse)
        SETTINGS.append(self)

    def get(self) -> Value:
        return self.value_for(os.environ.get(self.variable, ""))

    def is_set(self) -> bool:
        return bool(os.environ.get(self.variable, "").strip())

    def value_for(self, text: str) -> Value:
        """The value that the setting would have if its variable held `text`."""
        if not (text := text.strip()):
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


def _letters(text: str) -> str:
    """Equal for spellings that differ only in case and separators."""
    return re.sub(r"[\W_]", "", text.upper())


#: PyTorch/XLA also knows `nms`, which here always gives its exact size.
_EXPERIMENTS = {_letters(name): name for name in ("nonzero", "masked_select", "masked_scatter", "nms")}


def _experiments(text: str) -> frozenset[str]:
    return frozenset(name for letters, name in _EXPERIMENTS.items() if letters in _letters(text))


device_type = Setting(
    "PJRT_DEVICE",
    "CPU",
    _one_of("CPU", "CUDA", "TPU"),
    "The platform that runs the programs. Without it, an attached accelerator is taken.",
)
selects_device = Setting("PJRT_SELECT_DEFAULT_DEVICE", True, _flag, "Whether an attached accelerator may be taken.")
cpu_devices = Setting(
    "CPU_NUM_DEVICES",
    1,
    _positive,
    "On the CPU platform, how many processes `spawn` starts, or each one's devices under SPMD.",
)
cache_size = Setting("XLA_COMPILATION_CACHE_SIZE", 2048, _positive, "How many compiled programs are kept in memory.")
disk_cache_path = Setting("XLA_PERSISTENT_CACHE_PATH", "", str, "A private folder in which compiled programs are kept.")
disk_cache_read_only = Setting("XLA_PERSISTENT_CACHE_READ_ONLY", False, _flag, "Whether that folder is only read.")
disk_cache_bytes = Setting("LAZYXLA_PERSISTENT_CACHE_BYTES", 1 << 30, _positive, "How large that folder may grow.")
sync_wait = Setting("XLA_SYNC_WAIT", False, _flag, "Whether every `sync()` waits for its program to finish.")
eager = Setting("XLA_USE_EAGER_DEBUG_MODE", False, _flag, "Whether the process starts in eager mode.")
experimental: Setting[frozenset[str]] = Setting(
    "XLA_EXPERIMENTAL",
    frozenset(),
    _experiments,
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
collect_between_steps = Setting(
    "LAZYXLA_COLLECT_BETWEEN_STEPS", True, _flag, "Whether Python's garbage collections wait for the end of a step."
)
value_checks = Setting(
    "LAZYXLA_VALUE_CHECKS", True, _flag, "Whether programs look for bad values, such as an index out of range."
)
auto_padding = Setting(
    "LAZYXLA_AUTO_PADDING", True, _flag, "Whether graphs that keep changing are padded to bounds, or run in pieces."
)
use_bfloat16 = Setting(
    "XLA_USE_BF16", False, _flag, "Whether accelerators run float32 products and convolutions in bfloat16."
)
downcast_bfloat16 = Setting("XLA_DOWNCAST_BF16", False, _flag, "The same.")
spmd = Setting("XLA_USE_SPMD", False, _flag, "Whether one program spans all devices, as after `spmd.enable()`.")
debug = Setting("PT_XLA_DEBUG", False, _flag, "The same as level 2.")
debug_level = Setting(
    "PT_XLA_DEBUG_LEVEL",
    0,
    lambda text: int(_one_of("0", "1", "2")(text)),
    "At 1, each compile, read and fallback is explained as it happens. At 2, each execution is too.",
)
debug_file = Setting("PT_XLA_DEBUG_FILE", "", str, "A file to add those explanations to, in place of standard error.")
check_ops = Setting(
    "LAZYXLA_CHECK_OPS", False, _flag, "Whether every op is compared with the CPU's, as under `check_ops`."
)
dump_file = Setting("XLA_SAVE_TENSORS_FILE", "", str, "A file to which the graph of every execution is added.")
dump_format = Setting("XLA_SAVE_TENSORS_FMT", "TEXT", _one_of("TEXT", "HLO", "STABLEHLO"), "The form of those graphs.")
hlo_debug = Setting(
    "XLA_HLO_DEBUG", False, _flag, "Whether dumps of HLO and StableHLO name the op behind each instruction."
)
metrics_file = Setting("XLA_METRICS_FILE", "", str, "A file to which the metrics report is added at each `sync()`.")

#: PyTorch/XLA's variables that would change a program's results or placement, with what to use instead.
LEFT_OUT = {
    "XLA_USE_F16": 'use `torch.autocast("xla", torch.float16)`',
    "XLA_USE_32BIT_LONG": "make the tensors `torch.int32`",
    "XLA_AUTO_SPMD": "mark the inputs and the large weights with `mark_sharding`",
    "PJRT_ALLOCATOR_PREALLOCATE": "set XLA_PYTHON_CLIENT_PREALLOCATE",
    "PJRT_ALLOCATOR_FRACTION": "set XLA_CLIENT_MEM_FRACTION",
    "PJRT_LIBRARY_PATH": "install the platform's JAX plugin",
}
_FOR_ACCELERATORS = dict.fromkeys(
    (use_bfloat16.variable, downcast_bfloat16.variable),
    'only accelerators follow it, and only in capitals. Use `torch.autocast("xla")`, or convert the model',
)


def refuse_misspelled() -> None:
    """Raises for a variable such as `pjrt_device`, if the setting that it means has another value."""
    settings = {
        _letters(setting.variable): setting
        for setting in SETTINGS
        if setting.variable not in {*os.environ, *_FOR_ACCELERATORS}
    }
    for name, text in os.environ.items():
        if (meant := settings.get(_letters(name))) and meant.value_for(text) != meant.default:
            raise ValueError(f"{name} is set, but the setting is spelled {meant.variable}")


def left_out(platform: str) -> list[str]:
    """A message for each thing that the environment asks of this platform in vain."""
    remedies = {_letters(name): remedy for name, remedy in (LEFT_OUT | _FOR_ACCELERATORS).items()}
    given = {name: text for name, text in os.environ.items() if text.strip().lower() not in ("", "0", "false")}
    messages = [
        f"{name} is set, but has no effect in lazyxla: {remedies[_letters(name)]}."
        for name in given
        if _letters(name) in remedies and (platform == "cpu" or name not in _FOR_ACCELERATORS)
    ]
    text = given.get(experimental.variable, "")
    if re.sub("|".join(_EXPERIMENTS), "", _letters(text)):
        choices = ", ".join(_EXPERIMENTS.values())
        messages.append(f"{experimental.variable}={text!r} has an unknown name. The choices are {choices}.")
    return messages

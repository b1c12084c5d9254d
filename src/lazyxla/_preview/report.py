"""What a preview finds out about each program, as data and as text."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import jax

from lazyxla._preview import hlo_text
from lazyxla._preview.targets import DISGUISE, Target


@dataclass
class ProgramReport:
    """An entry of the JSON file. Sizes are for one device, and are None if the program was only lowered."""

    #: The line of the script that first launched it.
    place: str | None
    launches: int = 0
    #: The most that the device holds during a launch: every live tensor, the new results and the temporaries.
    peak_bytes: int | None = None
    temp_bytes: int | None = None
    argument_bytes: int | None = None
    output_bytes: int | None = None
    #: The part of the outputs that overwrites arguments.
    alias_bytes: int | None = None
    custom_calls: dict[str, int] = field(default_factory=dict)
    #: The ops that ran on the CPU between this program's first launch and that of the next.
    fallbacks: collections.Counter[str] = field(default_factory=collections.Counter)
    wide_ops: dict[str, int] = field(default_factory=dict)
    hlo: str = ""

    @classmethod
    def of(cls, lowered: jax.stages.Lowered, compiled: jax.stages.Compiled | None, place: str | None) -> Self:
        before = lowered.as_text("hlo")
        hlo = ((compiled and compiled.as_text()) or before).replace(DISGUISE, "")
        report = cls(place, custom_calls=hlo_text.kernels(hlo), wide_ops=hlo_text.wide_ops(before), hlo=hlo)
        if memory := compiled and compiled.memory_analysis():
            report.temp_bytes, report.argument_bytes = memory.temp_size_in_bytes, memory.argument_size_in_bytes
            report.output_bytes, report.alias_bytes = memory.output_size_in_bytes, memory.alias_size_in_bytes
        return report

    def note_launch(self, live_bytes: int) -> None:
        self.launches += 1
        if self.temp_bytes is not None:
            new_bytes = self.temp_bytes + (self.output_bytes or 0) - (self.alias_bytes or 0)
            self.peak_bytes = max(self.peak_bytes or 0, live_bytes + new_bytes)


def render(target: Target, programs: Sequence[ProgramReport], notes: Sequence[str]) -> str:
    """The whole report."""
    done = "compiled" if target.description else "lowered, and not compiled"
    lines = [f"Preview for {target.label}: {_counted(len(programs), 'program')} {done}."]
    lines += [
        "Nothing was run. Reads returned zeros, but for small integers, so the script may act otherwise for real."
    ]
    for number, program in enumerate(programs, 1):
        lines += [
            "",
            f"Program {number}, {_counted(program.launches, 'launch')}, first at {program.place or 'the end'}",
        ]
        lines += [f"  {name:<12} {text}" for name, text in _rows(target, program)]
    if peak := max((program.peak_bytes or 0 for program in programs), default=0):
        verdict = "fits in" if peak <= target.memory_bytes else "does NOT fit in"
        notes = [f"The peak is {_size(peak)}, which {verdict} {target.label}'s {_size(target.memory_bytes)}.", *notes]
    return "\n".join([*lines, *([""] if notes else []), *notes])


def _rows(target: Target, program: ProgramReport) -> list[tuple[str, str]]:
    rows = [("kernels", _listed(program.custom_calls)), ("fallbacks", _listed(program.fallbacks))]
    if target.platform == "tpu":
        rows.append(("64-bit work", _listed(program.wide_ops)))
    if program.temp_bytes is None:
        return rows
    sizes = {
        "peak": program.peak_bytes,
        "temporary": program.temp_bytes,
        "arguments": program.argument_bytes,
        "results": program.output_bytes,
    }
    return [("memory", ", ".join(f"{name} {_size(size or 0)}" for name, size in sizes.items())), *rows]


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith('h') else 's'}"


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"

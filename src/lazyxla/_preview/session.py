"""One preview, from the stand-in's start to the report."""

import collections
import contextlib
import importlib.util
import json
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TextIO

import jax
import torch

from lazyxla import _settings, metrics
from lazyxla._diagnostics import events, places
from lazyxla._engine.ranks import end_now
from lazyxla._preview import confinement, report, stand_in
from lazyxla._preview.report import ProgramReport
from lazyxla._preview.shadow import Shadow
from lazyxla._preview.targets import Target

#: With a limit on programs, a loop that has launched this many with no new one is taken to have no more.
_STEADY_LAUNCHES = 500
_FILES_SHOWN = 3


class Session:
    """Changes the process for good, and ends it.

    Args:
        limit: how many different programs to stop after.
        output: an open file for the JSON.
    """

    def __init__(self, target: Target, limit: int | None, output: TextIO | None) -> None:
        self._target, self._limit, self._output = target, limit, output
        self._programs: list[ProgramReport] = []
        self._notes: list[str] = []
        self._launches_of_known_programs = 0
        self._has_read = False
        self._scratch = Path(tempfile.mkdtemp(prefix="lazyxla-preview-"))
        self._exempt = [self._scratch, *_folders_without_results()]
        self._shadow = Shadow(self._scratch / "shadow", self._exempt)

    def start(self, ranks: int, spmd_devices: int | None) -> None:
        os.environ[_settings.device_type.variable] = self._target.platform.upper()
        os.environ["TMPDIR"] = tempfile.tempdir = str(self._scratch)
        # The shared memory of a DataLoader's workers lies in /dev.
        if not confinement.allow_writes_only_in([*self._exempt, Path("/dev")]):
            self._notes.append("This system has no Landlock, so native code and child processes could write files.")
        stand_in.start(self._target, self.add_program, ranks, spmd_devices)
        self._shadow.install()
        events.listeners.append(self._note_event)

    def add_program(self, lowered: jax.stages.Lowered, compiled: jax.stages.Compiled | None) -> Callable[[int], None]:
        """The stand-in's `Observer`."""
        self._count_fallbacks()
        place = places.current()
        self._programs.append(program := ProgramReport.of(lowered, compiled, place and str(place)))
        self._launches_of_known_programs = 0

        def note_launch(live_bytes: int) -> None:
            program.note_launch(live_bytes)
            self._launches_of_known_programs += 1
            if len(self._programs) == self._limit:
                self.finish(0, f"The script was stopped after program {self._limit}.")
            if self._limit and self._launches_of_known_programs > _STEADY_LAUNCHES:
                self.finish(0, f"The script was stopped, as its last {_STEADY_LAUNCHES} launches had no new program.")

        return note_launch

    def _count_fallbacks(self) -> None:
        """Gives the latest program those since the last count. Earlier ones wait for the first program."""
        if self._programs:
            counted = sum((program.fallbacks for program in self._programs), collections.Counter[str]())
            self._programs[-1].fallbacks += collections.Counter(metrics.fallbacks()) - counted

    def _note_event(self, event: events.Event) -> None:
        if event.kind in (events.HOST_READ, events.SIZE_READ, events.FALLBACK) and not self._has_read:
            self._has_read = True
            confinement.refuse_new_connections()

    def finish(self, status: int, *notes: str) -> NoReturn:
        """Reports, and ends the process at once, so that no handler of the script's goes on or saves."""
        self._count_fallbacks()
        sys.stdout.flush()
        print(f"\n{report.render(self._target, self._programs, [*self._last_notes(), *notes])}", file=sys.__stdout__)
        if self._output:
            with self._output as file:
                if file.seekable():
                    file.truncate(0)
                json.dump(list(map(vars, self._programs)), file, indent=1)
        for child in multiprocessing.active_children():
            child.terminate()
        shutil.rmtree(self._scratch, ignore_errors=True)
        sys.stdout = sys.__stdout__
        end_now(status)

    def _last_notes(self) -> list[str]:
        notes = list(self._notes)
        if not self._programs:
            notes.append("The script launched nothing. A read, `sync()` or an optimizer's step launches a program.")
            notes += [f"{name} ran on the CPU {count} times." for name, count in metrics.fallbacks().items()]
        if files := self._shadow.files():
            more = f" and {len(files) - _FILES_SHOWN} more" if len(files) > _FILES_SHOWN else ""
            notes.append(
                f"Nothing was saved. The script would have written {', '.join(map(str, files[:_FILES_SHOWN]))}{more}."
            )
        return notes


def _folders_without_results() -> list[Path]:
    """Where pretrained models are kept, and where XLA was asked to dump its programs."""
    dumps = re.findall(r"--xla_dump_to=(\S+)", os.environ.get("XLA_FLAGS", ""))
    folders = [Path(torch.hub.get_dir()), *map(Path, dumps)]
    if importlib.util.find_spec("huggingface_hub"):
        home = Path(os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
        folders += [Path(os.environ.get("HF_HUB_CACHE") or home / "hub"), home / "xet", home / "modules"]
    made = []
    for folder in (each.expanduser().absolute() for each in folders):
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            made.append(folder)
    return made

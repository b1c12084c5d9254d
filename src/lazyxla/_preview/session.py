"""One preview, from the stand-in's start to the report."""

import collections
import contextlib
import importlib.util
import json
import multiprocessing
import os
import re
import shutil
import signal
import stat
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn, TextIO

import jax
import torch

from lazyxla import _settings, metrics
from lazyxla._diagnostics import events, places
from lazyxla._install.change import Wrap
from lazyxla._preview import confinement, report, stand_in
from lazyxla._preview.overlay import Overlay
from lazyxla._preview.redirection import Redirection, unredirected
from lazyxla._preview.report import ProgramReport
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
        self._overlay = Overlay(self._scratch / "overlay")
        # The script may close or replace its own.
        self._stdout = open(os.dup(1), "w", errors="replace")  # noqa: SIM115
        self._pid = os.getpid()
        # This thread starts before the confinement, and so may delete the scratch folder.
        self._has_ended = threading.Event()
        self._janitor = threading.Thread(target=self._delete_scratch_at_the_end, daemon=True)
        self._janitor.start()

    def start(self, ranks: int, spmd_devices: int | None) -> None:
        os.environ[_settings.device_type.variable] = self._target.platform.upper()
        os.environ["TMPDIR"] = tempfile.tempdir = str(self._scratch)
        exempt = [self._scratch, *_made(_download_folders())]
        dumps = _made(map(Path, re.findall(r"--xla_dump_to=(\S+)", os.environ.get("XLA_FLAGS", ""))))
        # The shared memory of a DataLoader's workers lies in /dev.
        if not confinement.allow_writes_only_in([*exempt, *dumps, Path("/dev")]):
            self._notes.append("This system has no Landlock, so native code and child processes could write files.")
        stand_in.start(self._target, self.add_program, ranks, spmd_devices)
        Redirection(self._overlay, exempt).install()
        events.listeners.append(self._note_event)
        Wrap(self._exit, "os._exit")()
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))

    def _exit(self, original: Callable[[int], NoReturn], status: int) -> NoReturn:
        """Every way of ending comes here, and reports unless the process is a fork of the script's."""
        if os.getpid() == self._pid:
            self._pid = 0
            try:
                with unredirected():
                    self._report(status)
            except Exception:
                traceback.print_exc()
                status = 1
        original(status)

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
        self._notes += notes
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)

    def _report(self, status: int) -> None:
        self._count_fallbacks()
        notes = [*self._last_notes(), *([f"The script ended early, with status {status}."] if status else [])]
        for child in multiprocessing.active_children():
            child.terminate()
        self._has_ended.set()
        self._janitor.join()
        print(f"\n{report.render(self._target, self._programs, notes)}", file=self._stdout, flush=True)
        if self._output:
            with self._output as file:
                if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    file.truncate(0)
                json.dump(list(map(vars, self._programs)), file, indent=1)

    def _delete_scratch_at_the_end(self) -> None:
        self._has_ended.wait()
        with unredirected():
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _last_notes(self) -> list[str]:
        notes = list(self._notes)
        if not self._programs:
            notes.append("The script launched nothing. A read, `sync()` or an optimizer's step launches a program.")
            notes += [f"{name} ran on the CPU {count} times." for name, count in metrics.fallbacks().items()]
        if files := self._overlay.files():
            more = f" and {len(files) - _FILES_SHOWN} more" if len(files) > _FILES_SHOWN else ""
            notes.append(
                f"Nothing was saved. The script would have written {', '.join(map(str, files[:_FILES_SHOWN]))}{more}."
            )
        return notes


def _download_folders() -> list[Path]:
    """Where pretrained models are kept. One that holds the working folder may hold checkpoints too, and is left out."""
    folders = [Path(torch.hub.get_dir())]
    if importlib.util.find_spec("huggingface_hub"):
        home = Path(os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
        folders += [Path(os.environ.get("HF_HUB_CACHE") or home / "hub"), home / "xet", home / "modules"]
    return [folder for folder in folders if not Path.cwd().is_relative_to(folder.expanduser().resolve())]


def _made(folders: Iterable[Path]) -> list[Path]:
    """Those that exist or can be made."""
    made = []
    for folder in (Path(os.path.abspath(each.expanduser())) for each in folders):
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            made.append(folder)
    return made

"""Lets several tests share one launch of processes, which is slow to start, while each can be selected alone.

A launch runs a program that takes the names of its cases, and in which each process calls `run_cases`. The first test
of a launch to run starts it with every case that pytest has selected, and the others find their verdicts ready.
"""

import gc
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Launch:
    label: str
    #: How many processes must report each case.
    processes: int
    #: Runs the cases with these names, in this order, with a folder for their files.
    run: Callable[[list[str], Path], subprocess.CompletedProcess]


@dataclass(frozen=True)
class Case:
    launch: Launch
    name: str


def run_cases(names, run):
    """For the launched program. One write for each report keeps the lines of several processes apart."""
    gc.freeze()  # The imported modules live to the end, and each full collection would walk them.
    for name in names:
        run(name)
        os.write(1, f"\n{name} passed\n".encode())


class Verdicts:
    """The outcomes of the selected cases, found out on demand."""

    def __init__(self, selected, make_folder):
        self._selected, self._make_folder = selected, make_folder
        #: What the launch wrote to standard error, or None if the case passed.
        self._errors = {}

    def check(self, case):
        # A failure ends its launch, so the cases after the failure need another launch.
        while case not in self._errors:
            self._run(case.launch)
        if error := self._errors[case]:
            raise AssertionError(error)

    def _run(self, launch):
        waiting = [case for case in self._selected if case.launch is launch and case not in self._errors]
        done = launch.run([case.name for case in waiting], self._make_folder())
        for case in waiting:
            has_passed = done.stdout.splitlines().count(f"{case.name} passed") == launch.processes
            # A job that fails on its way out fails its last case.
            if not has_passed or (case is waiting[-1] and done.returncode):
                self._errors[case] = f"The launch ended with status {done.returncode}:\n{done.stderr[-8000:]}"
                return
            self._errors[case] = None

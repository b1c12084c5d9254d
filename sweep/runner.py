"""Runs cases in workers that may crash, and keeps their outcomes in a file."""

import gc
import json
import multiprocessing
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from sweep.entries import Case, Outcome, run

_SECONDS_FOR_A_CASE = 300
#: A new worker gives back the memory of the compiled programs.
_CASES_FOR_A_WORKER = 700


def _work(cases: list[Case], results: Connection) -> None:
    for case in cases:
        results.send(run(case))


def outcomes(cases: list[Case]) -> Iterator[tuple[Case, Outcome]]:
    """Runs the cases in a forked worker, and carries on with a new one if it dies or hangs."""
    context, done = multiprocessing.get_context("fork"), 0
    gc.freeze()  # The database is large, and every full collection would walk it.
    while done < len(cases):
        batch = cases[done : done + _CASES_FOR_A_WORKER]
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(batch, sender), daemon=True)
        worker.start()
        sender.close()
        for case in batch:
            done += 1
            try:
                if not receiver.poll(_SECONDS_FOR_A_CASE):
                    raise EOFError
                yield case, receiver.recv()
            except EOFError:
                worker.join(1)
                yield case, Outcome("crashes", f"exit code {worker.exitcode}")
                break
        worker.kill()


def load(path: Path) -> dict[Case, Outcome]:
    """The latest outcome of each case in a file with a line of JSON for each run."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {Case(*case): Outcome(*outcome) for case, outcome in map(json.loads, lines)}


def append(path: Path, case: Case, outcome: Outcome) -> None:
    with path.open("a") as file:
        print(json.dumps([case, outcome]), file=file)

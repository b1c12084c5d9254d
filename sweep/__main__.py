"""Runs PyTorch's OpInfo database on the device, against the CPU, and prints the entries that fall short."""

import argparse
import multiprocessing
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from multiprocessing.connection import Connection

from sweep.entries import ENTRIES, Case, Outcome, run
from sweep.modes import MODES

DTYPES = ["float32", "float64", "bfloat16", "float16", "int64", "int32", "uint8", "bool", "complex64"]
_SECONDS_FOR_A_CASE = 300
#: A new worker gives back the memory of the compiled programs.
_CASES_FOR_A_WORKER = 300


def _work(cases: list[Case], samples: int, seed: int, results: Connection) -> None:
    for case in cases:
        results.send(run(case, samples, seed))


def outcomes(cases: list[Case], samples: int, seed: int) -> Iterator[tuple[Case, Outcome]]:
    """Runs the cases in a forked worker, and carries on with a new one if it dies or hangs."""
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(cases):
        batch = cases[done : done + _CASES_FOR_A_WORKER]
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(batch, samples, seed, sender), daemon=True)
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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m sweep", description=__doc__)
    parser.add_argument("--ops", default=".*", help="a regular expression that must match an entry's whole name")
    parser.add_argument("--dtypes", default="float32", help=f"'all', or some of {','.join(DTYPES)}")
    parser.add_argument("--modes", default="values", help=f"some of {','.join(MODES)},errors")
    parser.add_argument("--samples", type=int, default=6, help="how many samples of each entry to run, at most")
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples")
    parser.add_argument("--list", action="store_true", help="print the names of the entries and stop")
    options = parser.parse_args()
    names = [name for name in ENTRIES if re.fullmatch(options.ops, name)]
    if options.list:
        print(*names)
        return
    dtypes = DTYPES if options.dtypes == "all" else options.dtypes.split(",")
    modes = options.modes.split(",")
    if unknown := set(modes) - {*MODES, "errors"}:
        parser.error(f"unknown modes: {', '.join(unknown)}")
    cases = [Case(name, mode, dtype) for mode in modes for dtype in dtypes for name in names]

    tallies: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for case, outcome in outcomes(cases, options.samples, options.seed):
        if outcome.verdict != "skipped":
            tallies[case.mode, case.dtype][outcome.verdict] += 1
        if outcome.verdict not in ("device", "skipped"):
            print(f"{outcome.verdict:7} {case.name} {case.mode} {case.dtype}: {outcome.detail}", flush=True)
    for (mode, dtype), tally in tallies.items():
        right, total = tally["device"] + tally["slow"], tally.total()
        print(f"{mode} {dtype}: {total} entries, {right / total:.1%} right, {tally['device'] / total:.1%} on device")


if __name__ == "__main__":
    main()

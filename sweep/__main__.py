"""Runs PyTorch's OpInfo database on the device, against the CPU, and prints the entries that fall short."""

import argparse
import re
from pathlib import Path

from sweep import runner, table
from sweep.entries import DTYPES, ENTRIES, MODE_NAMES, Case


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m sweep", description=__doc__)
    add = parser.add_argument
    add("--ops", default=".*", help="a regular expression that must match an entry's whole name")
    add("--dtypes", help=f"'all', or some of {','.join(DTYPES)} (default: float32, or the table's)")
    add("--modes", help=f"some of {','.join(MODE_NAMES)} (default: values, or the table's)")
    add("--samples", type=int, help="how many samples of each entry to run, at most (default: as in the table)")
    add("--seed", type=int, default=0, help="chooses the samples")
    add("--table", type=Path, metavar="FILE", help="run every row of the support table, and write it here")
    add("--results", type=Path, metavar="FILE", help="keep outcomes here, and reuse those that it has")
    add("--only-failed", action="store_true", help="run again what --results has as not right or not on device")
    add("--again", action="store_true", help="run again whatever --results has")
    add("--list", action="store_true", help="print the names of the entries and stop")
    options = parser.parse_args()
    if options.only_failed and not options.results:
        parser.error("--only-failed needs --results")
    if options.table and (options.modes or options.dtypes or options.ops != ".*"):
        parser.error("--table covers every entry, mode and dtype")
    options.modes = (options.modes or "values").split(",")
    options.dtypes = DTYPES if options.dtypes == "all" else (options.dtypes or "float32").split(",")
    if unknown := {*options.modes} - {*MODE_NAMES} | {*options.dtypes} - {*DTYPES}:
        parser.error(f"unknown modes or dtypes: {', '.join(unknown)}")
    return options


def main() -> None:
    options = _options()
    names = [name for name in ENTRIES if re.fullmatch(options.ops, name)]
    if options.list:
        print(*names)
        return
    rows = table.ROWS if options.table else [(mode, dtype) for mode in options.modes for dtype in options.dtypes]
    cases = [Case(name, *row, options.samples or table.samples(*row), options.seed) for row in rows for name in names]

    known = runner.load(options.results) if options.results and not options.again else {}
    if options.only_failed:
        pending = [case for case in cases if case in known and known[case].falls_short]
    else:
        pending = [case for case in cases if case not in known]
    for case, outcome in runner.outcomes(pending):
        known[case] = outcome
        if options.results:
            runner.append(options.results, case, outcome)
        if outcome.falls_short:
            print(f"{outcome.verdict:7} {case.name} {case.mode} {case.dtype}: {outcome.detail}", flush=True)

    results = {case: known[case] for case in cases if case in known}
    print(table.summary(results))
    if options.table:
        options.table.parent.mkdir(parents=True, exist_ok=True)
        options.table.write_text(table.page(results))


if __name__ == "__main__":
    main()

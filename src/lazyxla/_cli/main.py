"""Parses the command line, and runs a script under `explain`."""

import argparse
import contextlib
import os
import runpy
import sys
import traceback
from pathlib import Path

import lazyxla
from lazyxla._cli import doctor
from lazyxla._diagnostics import page


def main() -> int:
    """Runs the command in `sys.argv`, and returns its exit status."""
    parser = argparse.ArgumentParser(prog="lazyxla", description="PyTorch on the XLA compiler.")
    parser.add_argument("--version", action="version", version=f"lazyxla {lazyxla.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check the installation, and say how to mend it")
    run = commands.add_parser("run", help="run a script, and explain its compiles, reads and fallbacks")
    run.add_argument("--html", type=Path, metavar="FILE", help="also write the report as a page, with a timeline")
    run.add_argument("--check", action="store_true", help="compare every op with the CPU's, which is slow")
    run.add_argument("script", type=Path)
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own, apart from --html FILE at the end")
    options = parser.parse_args()
    if options.command == "doctor":
        return doctor.examine()
    if options.html is None and options.arguments[-2:-1] == ["--html"]:
        *options.arguments, _, last = options.arguments
        options.html = Path(last)
    if not options.script.is_file():
        run.error(f"there is no script {options.script}")
    if options.html:
        options.html = options.html.resolve()
        if options.html.is_dir() or not options.html.parent.is_dir() or options.html == options.script.resolve():
            run.error(f"cannot write the page to {options.html}")
    return _run(options)


def _run(options: argparse.Namespace) -> int:
    script = os.path.abspath(options.script)
    sys.argv, sys.path[0] = [script, *options.arguments], os.path.dirname(script)
    with lazyxla.explain(quiet=True) as report, lazyxla.check_ops() if options.check else contextlib.nullcontext():
        status = _status_of(script)
    sys.stdout.flush()
    print(f"\n{report}", file=sys.stderr)
    if options.html:
        options.html.write_text(page.render(report, options.script.name), encoding="utf-8", errors="replace")
        print(f"\nThe page is {options.html}", file=sys.stderr)
    return status


def _status_of(script: str) -> int:
    """Runs a script as `python` would, with none of our frames in its traceback."""
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(error.with_traceback(frames))
        sys.last_value = error  # As after an uncaught error, so that a failed rank does not wait for its peers.
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0

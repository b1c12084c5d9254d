"""Parses the command line, and carries out `run` and `preview`."""

import argparse
import contextlib
import re
import sys
from pathlib import Path
from typing import NoReturn

import lazyxla
from lazyxla._cli import doctor, scripts
from lazyxla._diagnostics import page
from lazyxla._preview import targets
from lazyxla._preview.session import Session

_MOST_DEVICES = 1024


def main() -> int:
    """Runs the command in `sys.argv`, and returns its exit status."""
    parser = argparse.ArgumentParser(prog="lazyxla", description="PyTorch on the XLA compiler.")
    parser.add_argument("--version", action="version", version=f"lazyxla {lazyxla.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check the installation, and say how to mend it")
    run = commands.add_parser("run", help="run a script, and explain its compiles, reads and fallbacks")
    _add_run_arguments(run)
    preview = commands.add_parser("preview", help="compile a script's programs for an accelerator, and run none")
    _add_preview_arguments(preview)
    options = parser.parse_args()
    if options.command == "doctor":
        return doctor.examine()
    if not options.script.is_file():
        commands.choices[options.command].error(f"there is no script {options.script}")
    return _run(run, options) if options.command == "run" else _preview(preview, options)


def _add_run_arguments(run: argparse.ArgumentParser) -> None:
    run.add_argument("--html", type=Path, metavar="FILE", help="also write the report as a page, with a timeline")
    run.add_argument("--check", action="store_true", help="compare every op with the CPU's, which is slow")
    run.add_argument("script", type=Path)
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own, apart from --html FILE at the end")


def _add_preview_arguments(preview: argparse.ArgumentParser) -> None:
    preview.add_argument("--target", required=True, type=str.lower, choices=targets.TARGETS)
    preview.add_argument("--programs", type=_positive, metavar="N", help="stop after N different programs")
    preview.add_argument("--json", type=Path, metavar="FILE", help="also write each program's figures and HLO")
    preview.add_argument("--lower-only", action="store_true", help="do not compile, which needs no cuda extra")
    job = preview.add_mutually_exclusive_group()
    job.add_argument("--ranks", type=_positive, default=1, metavar="N", help="be rank 0 of N processes")
    job.add_argument("--devices", type=_positive, metavar="N", help="use SPMD on N devices")
    preview.add_argument("script", type=Path)
    preview.add_argument(
        "arguments", nargs=argparse.REMAINDER, help="the script's own, apart from --json and --programs at the end"
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def _take_from_the_end(parser: argparse.ArgumentParser, options: argparse.Namespace, *names: str) -> None:
    """Options of ours may follow the script's arguments. One that was given before the script is then the script's."""
    missing = {f"--{name}" for name in names if getattr(options, name) is None}
    while len(options.arguments) > 1 and (flag := options.arguments[-2]) in missing:
        *options.arguments, _, text = options.arguments
        missing.remove(flag)
        required = ["--target", options.target] if "target" in options else []
        setattr(options, flag[2:], getattr(parser.parse_args([*required, flag, text, "script"]), flag[2:]))


def _output_path(parser: argparse.ArgumentParser, path: Path, script: Path, what: str) -> Path:
    path = path.absolute()
    if path.is_dir() or not path.parent.is_dir() or path.resolve() == script.resolve():
        parser.error(f"cannot write the {what} to {path}")
    return path


def _is_a_report(path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(rb'\Z|\[\]\Z|\[\s*\{\s*"place":', file.read(64)) is not None


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    _take_from_the_end(parser, options, "html")
    html = options.html and _output_path(parser, options.html, options.script, "page")
    with lazyxla.explain(quiet=True) as report, lazyxla.check_ops() if options.check else contextlib.nullcontext():
        status = scripts.status_of(options.script, options.arguments)
    sys.stdout.flush()
    print(f"\n{report}", file=sys.stderr)
    if html:
        html.write_text(page.render(report, options.script.name), encoding="utf-8", errors="replace")
        print(f"\nThe page is {html}", file=sys.stderr)
    return status


def _preview(parser: argparse.ArgumentParser, options: argparse.Namespace) -> NoReturn:
    is_surely_ours = options.json is not None
    _take_from_the_end(parser, options, "json", "programs")
    if options.json and not is_surely_ours and options.json.is_file() and not _is_a_report(options.json):
        parser.error(f"{options.json} may be the script's own. To overwrite it, put --json before the script.")
    target = targets.TARGETS[options.target]
    target = target._replace(description=None) if options.lower_only else target
    if problem := targets.problem_with(target):
        parser.error(problem)
    if (options.devices or options.ranks) > _MOST_DEVICES:
        parser.error(f"a preview can have at most {_MOST_DEVICES} devices")
    output = None
    if options.json:
        try:
            # Now, while files can still be opened. It is emptied only when there is a report.
            output = _output_path(parser, options.json, options.script, "report").open("a", encoding="utf-8")
        except OSError as error:
            parser.error(f"cannot write the report: {error}")
    session = Session(target, options.programs, output)
    session.start(options.ranks, options.devices)
    status = scripts.status_of(options.script, options.arguments)
    scripts.wait_for_threads()
    session.finish(status)

"""Runs each step in a process of its own, within ten minutes in all, and writes one report."""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.running import ROOT

#: With two models, they add up to under ten minutes. What a step leaves unused goes to the next.
_SECONDS = {"machine": 30, "checks": 80, "lazyxla": 105, "torch": 100, "pytest": 60}
#: The suite's own tests, for a Python that happens to have what they import.
_TESTS = ["accelerators/test_attention_forms.py", "accelerators/test_custom_kernels.py", "lowering/test_rounding.py"]
_TEST_PACKAGES = ("pytest", "xdist", "hypothesis")
_CONTENDERS = ("eager", "torch.compile", "plain", "captured")
#: Each of lazyxla's contenders, with the one whose step time is its goal.
_GOALS = {"plain": "eager", "captured": "torch.compile"}
_LINES_OF_AN_ERROR = 25


class Step(NamedTuple):
    #: The lines of JSON that it printed, which it keeps even if it then fails.
    records: list[dict[str, Any]]
    output: str
    problem: str | None


class Runner:
    def __init__(self) -> None:
        paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
        self._deadline = time.monotonic()

    def run(self, name: str, *arguments: str) -> Step:
        self._deadline += _SECONDS[name]
        print(*arguments[:3], "...", file=sys.stderr, flush=True)
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            command = [sys.executable, "-u", "-m", *arguments]
            process = subprocess.Popen(
                command, cwd=ROOT, env=self.environment, stdout=log, stderr=log, start_new_session=True
            )
            try:
                status = process.wait(self._deadline - time.monotonic())
                problem = f"ended with status {status}" if status else None
            except subprocess.TimeoutExpired:
                problem = "ran out of time"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # With the workers of a compiler or of pytest.
                process.wait()
            log.seek(0)
            lines = log.read().splitlines()
        records = [json.loads(line) for line in lines if line.startswith('{"name": ')]
        return Step(records, "\n".join(line for line in lines if not line.startswith('{"name": ')), problem)


def _quoted(text: str) -> list[str]:
    return ["", *(f"    {line}" for line in text.splitlines()[-_LINES_OF_AN_ERROR:]), ""]


def _troubles(name: str, step: Step) -> list[str]:
    lines = [f"`{name}` {step.problem}:", *_quoted(step.output)] if step.problem else []
    for record in step.records:
        lines += [f"`{name}`, {record['name']}:", *_quoted(record["error"])] if "error" in record else []
    return lines


def _speed_rows(model: str, records: list[dict[str, Any]]) -> list[str]:
    found = {record["name"]: record for record in records if "error" not in record}
    rows = []
    for name in _CONTENDERS:
        cells = ["no result", "", "", ""]
        if record := found.get(name):
            goal = found.get(_GOALS.get(name, ""))
            ratio = f"{record['step_ms'] / goal['step_ms']:.2f} of {goal['name']}" if goal else ""
            cells = [f"{record['step_ms']:.1f}", ratio, f"{record['warm_up_s']:.0f}", f"{record['loss']:.3f}"]
        rows.append(f"| {model} | {name} | {' | '.join(cells)} |")
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("accelerator.md"), metavar="FILE")
    report = parser.parse_args().report
    report.touch()  # A bad path must not cost the ten minutes.
    runner, start = Runner(), time.monotonic()
    steps = {"machine": runner.run("machine", "benchmarks.accelerator.machine")}
    lines = ["# lazyxla on this machine", ""]
    for machine in steps["machine"].records:
        runner.environment["PJRT_DEVICE"] = machine["platform"]
        lines += [machine["name"], ""]
        steps["checks"] = runner.run("checks", "benchmarks.accelerator.checks")
        passed = [record["name"] for record in steps["checks"].records if "error" not in record]
        lines += ["## Checks against PyTorch on the CPU", "", f"{len(passed)} passed: {', '.join(passed)}.", ""]
        lines += [
            "## Training steps in bfloat16",
            "",
            "| model | how | ms a step | against its goal | warm-up, s | loss |",
        ]
        lines += ["| --- " * 6 + "|"]
        for model in "gpt", "resnet":
            sides = {
                side: runner.run(side, "benchmarks.accelerator.speed", model, side) for side in ("lazyxla", "torch")
            }
            steps |= {f"{model} with {side}": step for side, step in sides.items()}
            lines += _speed_rows(model, [record for step in sides.values() for record in step.records])
        lines += ["", "## Tests of the suite", ""]
        if all(map(importlib.util.find_spec, _TEST_PACKAGES)):
            options = "-q", "--optimized", "--tb=line", "-p", "no:cacheprovider", "-n", str(min(8, os.cpu_count() or 1))
            steps["pytest"] = runner.run("pytest", "pytest", *options, *(f"tests/{path}" for path in _TESTS))
            lines += [steps["pytest"].output.rpartition("\n")[2], ""]
        else:
            lines += [f"Not run, since they need {', '.join(_TEST_PACKAGES)}.", ""]
    troubles = [line for name, step in steps.items() for line in _troubles(name, step)]
    lines += ["## Failures", "", *(troubles or ["None.", ""]), f"This took {time.monotonic() - start:.0f} s."]
    report.write_text(text := "\n".join(lines) + "\n", encoding="utf-8")
    print(f"{text}\nThe report is {report.resolve()}")
    return int(bool(troubles))


sys.exit(main())

"""Runs contenders in processes of their own."""

import contextlib
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.tables import Results

ROOT = Path(__file__).parent.parent
PEER_PACKAGES = ["torch==2.9.0", "torch_xla==2.9.0", "numpy", "transformers", "accelerate"]
#: For the threads of the contender before to stop spinning.
_SECONDS_BETWEEN_TURNS = 0.25


@contextlib.contextmanager
def worker(module: str, *args: str, python: str = sys.executable, **environment: str) -> Iterator[Callable[[], Any]]:
    """Gives a function that asks the process for its next line of JSON."""
    command = [python, "-m", f"benchmarks.{module}", *args]
    options: dict[str, Any] = {"cwd": ROOT, "env": os.environ | environment, "text": True, "bufsize": 1}
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, **options) as process,
    ):

        def ask() -> Any:
            time.sleep(_SECONDS_BETWEEN_TURNS)
            with contextlib.suppress(BrokenPipeError):
                os.write(process.stdin.fileno(), b"\n")
            for line in process.stdout:
                if line.startswith("{"):
                    return json.loads(line)
            errors.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")

        yield ask


def run(module: str, *args: str, **environment: str) -> dict[str, Any]:
    with worker(module, *args, **environment) as ask:
        return ask()


def interleaved(rounds: int, contenders: dict[str, Callable[[], dict[str, Any]]]) -> dict[str, Results]:
    results: dict[str, Results] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            results[name].append(measure())
    return results


def peer_options(folder: Path) -> dict[str, str]:
    """What `worker` needs to run under PyTorch/XLA, which this installs if it must."""
    python = folder / "bin" / "python"
    if not python.exists():
        print(f"Installing PyTorch/XLA in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    if subprocess.run([python, "-m", "pip", "show", "-q", "accelerate"], capture_output=True).returncode:
        subprocess.run([python, "-m", "pip", "install", "-q", *PEER_PACKAGES], check=True)
    libraries = os.pathsep.join(filter(None, [sysconfig.get_config_var("LIBDIR"), os.environ.get("LD_LIBRARY_PATH")]))
    return {"python": str(python), "LD_LIBRARY_PATH": libraries}

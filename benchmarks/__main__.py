"""Runs the benchmarks, each contender in a process of its own and in turn, and prints ratios within this run."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.models import WORKLOADS

ROOT = Path(__file__).parent.parent
PEER_PACKAGES = ["torch==2.9.0", "torch_xla==2.9.0", "numpy"]

Results = list[dict[str, Any]]


def run(module: str, *args: str, python: str = sys.executable, **environment: str) -> dict[str, Any]:
    command = [python, "-m", f"benchmarks.{module}", *args]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def interleaved(rounds: int, contenders: dict[str, Callable[[], dict[str, Any]]]) -> dict[str, Results]:
    results: dict[str, Results] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            results[name].append(measure())
    return results


def median(results: Results, key: str = "step_ms") -> str:
    return f"{statistics.median(result[key] for result in results):.1f}"


def ratio(above: Results, below: Results, key: str = "step_ms") -> str:
    """The median over the rounds, and the range."""
    ratios = [a[key] / b[key] for a, b in zip(above, below)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def peer_python(folder: Path) -> str:
    python = folder / "bin" / "python"
    if not python.exists():
        print(f"Installing PyTorch/XLA in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    if subprocess.run([python, "-m", "pip", "show", "-q", "torch_xla"], capture_output=True).returncode:
        subprocess.run([python, "-m", "pip", "install", "-q", *PEER_PACKAGES], check=True)
    return str(python)


def training(options: argparse.Namespace, names: Sequence[str]) -> None:
    peer = peer_python(options.peer)
    libraries = os.pathsep.join(filter(None, [sysconfig.get_config_var("LIBDIR"), os.environ.get("LD_LIBRARY_PATH")]))
    header(
        *("workload", "lazyxla, ms", "torch_xla, ms", "eager, ms", "times faster than torch_xla", "time over eager's"),
        *("warm-up, s (torch_xla)", "compiles, then later (torch_xla)", "fallbacks", "loss less eager's"),
    )
    for name in names:
        switches = {"PJRT_DEVICE": "CPU", "XLA_EXPERIMENTAL": "nonzero:masked_select" if name == "ragged" else ""}
        ours, theirs, eager = interleaved(
            options.rounds,
            {
                "lazyxla": lambda: run("training", "lazy", name, **switches),  # noqa: B023
                "torch_xla": lambda: run("training", "lazy", name, python=peer, LD_LIBRARY_PATH=libraries, **switches),  # noqa: B023
                "eager": lambda: run("training", "eager", name),  # noqa: B023
            },
        ).values()
        compiles = ["{compiles}, {later_compiles}".format(**side[-1]) for side in (ours, theirs)]
        row(
            *(name, median(ours), median(theirs), median(eager), ratio(theirs, ours), ratio(ours, eager)),
            f"{median(ours, 'warm_up_s')} ({median(theirs, 'warm_up_s')})",
            *("{} ({})".format(*compiles), len(ours[-1]["fallbacks"]), f"{ours[-1]['loss'] - eager[-1]['loss']:.0e}"),
        )


def memory(options: argparse.Namespace) -> None:
    first, last = run("memory").values()
    header("`mlp`, resident at step 100, MB", "at step 2,000, MB", "growth")
    row(f"{first:.0f}", f"{last:.0f}", f"{last / first - 1:.1%}")


def encoder(options: argparse.Namespace) -> None:
    modes = {mode: lambda mode=mode: run("encoder", mode) for mode in ("bounded", "by_hand")}
    bounded, by_hand = interleaved(options.rounds, modes).values()  # type: ignore[arg-type]
    error = max(abs(a - b) for a, b in zip(bounded[-1]["losses"], run("encoder", "eager")["losses"]))
    header("encoder, `bounded`, ms", "padded by hand, ms", "ratio", "compiles", "largest loss less eager's")
    row(median(bounded), median(by_hand), ratio(bounded, by_hand), bounded[-1]["compiles"], f"{error:.0e}")


def parallel(options: argparse.Namespace) -> None:
    modes = {mode: lambda mode=mode: run("parallel", "speed", mode) for mode in ("xla", "gloo")}
    ours, theirs = interleaved(options.rounds, modes).values()  # type: ignore[arg-type]
    header("`mlp` on 2 processes, ms", "DDP over gloo, ms", "ratio", "later compiles", "loss less DDP's")
    error = ours[-1]["loss"] - theirs[-1]["loss"]
    row(median(ours), median(theirs), ratio(ours, theirs), ours[-1]["later_compiles"], f"{error:.0e}")

    sharded, whole = (run("parallel", "memory", mode) for mode in ("xla", "gloo"))
    header("FSDP on 4 processes, share held between steps", "peak, MB", "DDP's peak, MB", "ratio")
    peaks = sharded["peak_mb"], whole["peak_mb"]
    row(f"{sharded['held_share']:.1%}", *(f"{peak:.0f}" for peak in peaks), f"{peaks[0] / peaks[1]:.2f}")


def main() -> None:
    others = {"memory": memory, "encoder": encoder, "parallel": parallel}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join([*WORKLOADS, *others])}; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="how often each contender runs")
    parser.add_argument("--peer", type=Path, default=ROOT / ".venv-peer", help="PyTorch/XLA's environment")
    options = parser.parse_args()
    names = options.names or [*WORKLOADS, *others]
    if unknown := set(names) - {*WORKLOADS, *others}:
        parser.error(f"unknown benchmarks: {', '.join(sorted(unknown))}")
    if workloads := [name for name in names if name in WORKLOADS]:
        training(options, workloads)
    for name in names:
        if name in others:
            others[name](options)


if __name__ == "__main__":
    main()

"""Runs the benchmarks, each contender in a process of its own and in turn, and prints ratios within this run."""

import argparse
from pathlib import Path

import torch

from benchmarks import comparison
from benchmarks.models import ARCHITECTURES, WORKLOADS
from benchmarks.running import ROOT, interleaved, peer_options, run, worker
from benchmarks.tables import Results, header, median, ratio, row

_LAUNCHES = 3
#: PyTorch/XLA compiles for every new shape, and would take hours over some jobs.
_PEER_SECONDS = 120
_JOBS = ("generate", "trainer", "pipeline", "graphs")


def overhead(options: argparse.Namespace) -> None:
    rounds = [run("overhead", "recording") for _ in range(options.rounds)]
    header("recording, µs an op", "a bare `torch.library` kernel", "ratio")
    row(median(rounds, "op_us"), median(rounds, "bare_us"), ratio(rounds, rounds, "op_us", "bare_us"))
    header("recording", "at a new size, ms", "at a known size, ms", "ratio")
    for name, sizes in run("overhead", "new_sizes").items():
        row(name, median(sizes, "new_ms"), median(sizes, "known_ms"), ratio(sizes, sizes, "new_ms", "known_ms"))
    header("`deep`, host's ms a step", "at 10 times the depth", "ratio")
    scaling = run("overhead", "scaling")["rounds"]
    row(median(scaling, "usual_ms"), median(scaling, "deeper_ms"), ratio(scaling, scaling, "deeper_ms", "usual_ms"))
    imports = sorted(run("overhead", "importing")["seconds"] for _ in range(options.rounds + 1))[:-1]
    header("`import torch_xla` after `import torch`, s")
    row(f"{imports[len(imports) // 2]:.2f} ({imports[0]:.2f} to {imports[-1]:.2f})")


def scan(options: argparse.Namespace) -> None:
    depths = {depth: lambda depth=depth: run("scan", depth) for depth in ("4", "48")}
    few, many = interleaved(min(options.rounds, 3), depths).values()  # type: ignore[arg-type]
    header("`scan_layers` over 4 transformer layers, s to compile", "over 48", "ratio")
    row(median(few, "seconds"), median(many, "seconds"), ratio(many, few, "seconds"))


def changing(options: argparse.Namespace) -> None:
    # With the Hub's kernels on, Transformers refuses to train on PyTorch/XLA's device.
    peer = peer_options(options.peer) | {"USE_HUB_KERNELS": "0"}
    header("job", "compiles", "cold, s", "eager, s", "warm, over eager", "compiles once warm", "torch_xla")
    for name in options.jobs:
        with worker("changing_jobs", "xla", name) as ours, worker("changing_jobs", "cpu", name) as eager:
            cold, reference = ours(), eager()
            warm, warm_eager = interleaved(options.rounds, {"ours": ours, "eager": eager}).values()
        if name != "trainer":  # Its dropout draws other numbers on the CPU.
            torch.testing.assert_close(cold["results"], reference["results"], rtol=1e-3, atol=1e-4)
        theirs = run("changing_jobs", "xla", name, str(_PEER_SECONDS), PJRT_DEVICE="CPU", **peer)
        outcome = f"{theirs['compiles']} compiles in {theirs['seconds']:.0f} s" + ", unfinished" * (
            not theirs["is_whole"]
        )
        times = f"{cold['seconds']:.0f}", f"{reference['seconds']:.0f}", ratio(warm, warm_eager, "seconds")
        row(f"`{name}`", cold["compiles"], *times, sum(turn["compiles"] for turn in warm), outcome)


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


def against(options: argparse.Namespace) -> None:
    """This checkout beside another, in turns. A process keeps its luck for life, so each side starts several times."""

    def in_turns(*command: str, **switches: str) -> tuple[Results, Results]:
        results: tuple[Results, Results] = [], []
        for _ in range(_LAUNCHES):
            with (
                worker(*command, PYTHONPATH=str(ROOT / "src"), **switches) as ours,
                worker(*command, PYTHONPATH=str(options.against.resolve() / "src"), **switches) as theirs,
            ):
                ours(), theirs()  # The warm-up.
                for turn in range(options.rounds):
                    for side in (0, 1) if turn % 2 else (1, 0):
                        results[side].append((ours, theirs)[side]())
        return results

    header("", "this checkout", "the other", "ratio")
    ours, theirs = in_turns("overhead", "recording")
    row("recording, µs an op", median(ours, "op_us"), median(theirs, "op_us"), ratio(ours, theirs, "op_us"))
    for name in options.workloads:
        ours, theirs = in_turns("training", "lazy", name, "first", **comparison.switches_for(name))
        row(f"`{name}`, ms a step", median(ours), median(theirs), ratio(ours, theirs))


def main() -> None:
    tables = {each.__name__: each for each in (comparison.training, comparison.second, comparison.inference)}
    tables |= {each.__name__: each for each in (comparison.architectures, comparison.peers, comparison.warm_up)}
    tables |= {each.__name__: each for each in (overhead, scan, changing, memory, encoder, parallel)}
    # For each model or job, the table that its name alone selects.
    homes = dict.fromkeys(WORKLOADS, "training") | dict.fromkeys(ARCHITECTURES, "architectures")
    homes |= dict.fromkeys(_JOBS, "changing")
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join([*tables, *homes])}; by default all")
    parser.add_argument("--rounds", type=int, default=5, help="how often each contender is timed")
    parser.add_argument("--peer", type=Path, default=ROOT / ".venv-peer", help="PyTorch/XLA's environment")
    parser.add_argument("--chart", type=Path, default=ROOT / "speed.svg", help="where to draw the training figures")
    parser.add_argument("--against", type=Path, help="another checkout, to time beside this one instead")
    options = parser.parse_args()
    if unknown := set(options.names) - {*homes, *tables}:
        parser.error(f"unknown benchmarks: {', '.join(sorted(unknown))}")
    options.workloads = [name for name in options.names if name in WORKLOADS] or list(WORKLOADS)
    options.architectures = [name for name in options.names if name in ARCHITECTURES] or list(ARCHITECTURES)
    options.jobs = [name for name in options.names if name in _JOBS] or list(_JOBS)
    if options.against:
        if not (options.against / "src" / "lazyxla").is_dir():
            parser.error(f"{options.against} is not a checkout of lazyxla")
        return against(options)
    chosen = [name for name in options.names if name in tables] or list(map(homes.get, options.names))
    for name in dict.fromkeys(chosen or tables):
        tables[name](options)


if __name__ == "__main__":
    main()

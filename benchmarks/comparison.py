"""lazyxla beside PyTorch/XLA, eager PyTorch and Inductor. All stay warm, and are timed in turn."""

import argparse
import contextlib
import statistics
import tempfile
import timeit
from collections.abc import Sequence

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import chart
from benchmarks.models import SIZES, build
from benchmarks.running import interleaved, peer_options, worker
from benchmarks.tables import Results, header, median, ratio, row

CONTENDERS = ("lazy", "dynamo", "torch_xla", "eager", "inductor")

#: For each contender, its warm-up and then its rounds.
Runs = dict[str, Results]


def switches_for(name: str) -> dict[str, str]:
    return {"PJRT_DEVICE": "CPU", "XLA_EXPERIMENTAL": "nonzero:masked_select" if name == "ragged" else ""}


def compare(options: argparse.Namespace, name: str, size: str, contenders: Sequence[str]) -> Runs:
    """The contender "cached" is `lazy` again, with the disk cache that the first run filled."""
    switches = switches_for(name)
    with contextlib.ExitStack() as stack:
        cache = {"XLA_PERSISTENT_CACHE_PATH": stack.enter_context(tempfile.TemporaryDirectory())}
        workers, warm_ups = {}, {}
        for each in contenders:
            own = peer_options(options.peer) if each == "torch_xla" else cache if each in ("lazy", "cached") else {}
            mode = "lazy" if each in ("torch_xla", "cached") else each
            workers[each] = stack.enter_context(worker("training", mode, name, size, **switches, **own))
            warm_ups[each] = workers[each]()
        return {each: [warm_ups[each], *rounds] for each, rounds in interleaved(options.rounds, workers).items()}


def seconds_per_flop() -> float:
    x = torch.randn(1536, 1536)
    return min(timeit.repeat(lambda: x @ x, number=1, repeat=100)) / (2 * len(x) ** 3)


def matrix_flops(name: str, size: str) -> int:
    """Those of the step's matrix products and convolutions."""
    model, _, make_batch = build(name, size)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*make_batch()).backward()
    return counter.get_total_flops()


def _print_speed(title: str, table: dict[str, Runs], limits: dict[str, float] | None = None) -> None:
    shown = [each for each in CONTENDERS if all(each in runs for runs in table.values())]
    header(title, *shown, *["matrix work"] * bool(limits), "torch_xla over lazy", "the better of ours over eager")
    for name, runs in table.items():
        timed = {each: results[1:] for each, results in runs.items()}
        ours = min(timed["lazy"], timed["dynamo"], key=lambda rounds: statistics.median(r["step_ms"] for r in rounds))
        limit = [f"{limits[name]:.1f}"] if limits else []
        row(
            f"`{name}`",
            *(median(timed[each]) for each in shown),
            *limit,
            ratio(timed["torch_xla"], timed["lazy"]),
            ratio(ours, timed["eager"]),
        )
    ours = [(runs[each], runs["eager"]) for runs in table.values() for each in ("lazy", "dynamo")]
    later = sum(result["compiles"] for results, _ in ours for result in results[1:])
    fallbacks = sum(results[-1]["fallbacks"] for results, _ in ours)
    error = max(abs(results[1]["loss"] - eager[1]["loss"]) for results, eager in ours)
    print(f"\nAfter warm-up: {later} compiles, {fallbacks} fallbacks, and losses within {error:.0e} of eager's.")


def training(options: argparse.Namespace) -> None:
    table = {name: compare(options, name, "first", [*CONTENDERS, "cached"]) for name in options.workloads}
    rate = seconds_per_flop()
    limits = {name: matrix_flops(name, "first") * rate * 1e3 for name in table}
    _print_speed("ms a step", table, limits)
    columns = ("lazy", "cached", "dynamo", "torch_xla", "inductor")
    header("warm-up, s (compiles)", "lazy", "lazy, disk cache warm", *columns[2:])
    for name, runs in table.items():
        cells = [f"{runs[each][0]['seconds']:.1f} ({runs[each][0]['compiles']})" for each in columns[:-1]]
        row(f"`{name}`", *cells, f"{runs['inductor'][0]['seconds']:.1f}")
    columns = ("lazy", "cached", "torch_xla", "eager")
    header("peak less idle, MB", "lazy", "lazy, disk cache warm", *columns[2:], "lazy over eager", "warm over eager")
    for name, runs in table.items():
        last = {each: runs[each][-1:] for each in columns}
        peaks = (f"{results[0]['peak_mb']:.0f}" for results in last.values())
        row(f"`{name}`", *peaks, *(ratio(last[each], last["eager"], "peak_mb") for each in columns[:2]))
    chart.draw(
        {name: {each: runs[each][1:] for each in CONTENDERS} for name, runs in table.items()}, limits, options.chart
    )


def _at_size(options: argparse.Namespace, size: str, title: str) -> None:
    names = [name for name in options.workloads if name in SIZES[size]]
    _print_speed(title, {name: compare(options, name, size, CONTENDERS[:-1]) for name in names})


def second(options: argparse.Namespace) -> None:
    _at_size(options, "second", "second size, ms a step")


def inference(options: argparse.Namespace) -> None:
    _at_size(options, "single", "batch of 1, ms")

"""lazyxla beside PyTorch/XLA, eager PyTorch and Inductor. All stay warm, and are timed in turn."""

import argparse
import contextlib
import functools
import itertools
import statistics
import subprocess
import tempfile
import timeit
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count

from benchmarks import chart
from benchmarks.models import SIZES, build
from benchmarks.running import ROOT, interleaved, peer_options, run, worker
from benchmarks.tables import Results, header, median, ratio, ratios, row

CONTENDERS = ("lazy", "capture", "program", "dynamo", "torch_xla", "eager", "inductor")
#: A machine's speed drifts, so the two sides of each ratio run one right after the other.
_TURNS = ("torch_xla", "lazy", "eager", "capture", "program", "dynamo", "inductor", "cached")
_OURS = ("lazy", "capture", "dynamo")
#: Those for which a table has both contenders.
_RATIOS = (("torch_xla", "lazy"), ("lazy", "eager"), ("capture", "eager"), ("capture", "program"))
_RELEASE = "1020850"

#: For each contender, its warm-up and then its rounds.
Runs = dict[str, Results]


def switches_for(name: str) -> dict[str, str]:
    return {"PJRT_DEVICE": "CPU", "XLA_EXPERIMENTAL": "nonzero:masked_select" if name == "ragged" else ""}


def compare(
    options: argparse.Namespace, name: str, size: str, contenders: Sequence[str], precision: str = "float32"
) -> Runs:
    """`lazy` fills a disk cache. The contender "cached" is `lazy` again with that cache, which "program" has too."""
    switches = switches_for(name)
    with contextlib.ExitStack() as stack:
        cache = {"XLA_PERSISTENT_CACHE_PATH": stack.enter_context(tempfile.TemporaryDirectory())}
        workers, warm_ups = {}, {}
        for each in contenders:
            own = cache if each in ("lazy", "cached", "program") else {}
            if each == "torch_xla":
                own = peer_options(options.peer) | {"USE_HUB_KERNELS": "0"}
            mode = "lazy" if each in ("torch_xla", "cached") else each
            workers[each] = stack.enter_context(worker("training", mode, name, size, precision, **switches, **own))
            warm_ups[each] = workers[each]()
        rounds = interleaved(options.rounds, {each: workers[each] for each in _TURNS if each in workers})
        return {each: [warm_ups[each], *rounds[each]] for each in contenders}


@functools.cache
def _seconds_per_flop() -> float:
    """That of one large product, in whichever of PyTorch and XLA is faster on this processor."""
    import jax

    x = torch.randn(1536, 1536)
    array, square = jax.numpy.asarray(x.numpy()), jax.jit(lambda a: a @ a)
    products = (lambda: x @ x), (lambda: square(array).block_until_ready())
    return min(min(timeit.repeat(each, number=1, repeat=30)) for each in products) / (2 * len(x) ** 3)


def _convolution_backward_flops(gradient: torch.Size, x: torch.Size, weight: torch.Size, *rest: Any, **_: Any) -> int:
    """Each gradient costs what the convolution did. PyTorch's own formula takes no account of groups."""
    is_transposed, wanted = rest[4], rest[7]
    return conv_flop_count(list(x), list(weight), list(gradient), is_transposed) * sum(wanted[:2])


def matrix_ms(name: str, size: str) -> float:
    """What the step's matrix products and convolutions would take at the speed of one large product."""
    model, _, make_batch = build(name, size)
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward_flops}
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        model(*make_batch()).backward()
    return counter.get_total_flops() * _seconds_per_flop() * 1e3


def _print_speed(title: str, table: dict[str, Runs], limits: dict[str, float] | None = None) -> None:
    shown = [each for each in CONTENDERS if all(each in runs for runs in table.values())]
    header(title, *shown, *["matrix work"] * bool(limits))
    for name, runs in table.items():
        row(f"`{name}`", *(median(runs[each][1:]) for each in shown), *([f"{limits[name]:.1f}"] if limits else []))
    pairs = [pair for pair in _RATIOS if set(pair) <= set(shown)]
    header("ratio", *(f"{above} over {below}" for above, below in pairs))
    for name, runs in table.items():
        row(f"`{name}`", *(ratio(runs[above][1:], runs[below][1:]) for above, below in pairs))
    _print_checks(list(table.values()))


def _print_checks(table: Sequence[Runs]) -> None:
    ours = [(runs[each], runs["eager"]) for runs in table for each in _OURS if each in runs]
    later = sum(result["compiles"] for results, _ in ours for result in results[1:])
    fallbacks = sum(results[-1]["fallbacks"] for results, _ in ours)
    error = max(abs(results[1]["loss"] - eager[1]["loss"]) for results, eager in ours)
    print(f"\nAfter warm-up: {later} compiles, {fallbacks} fallbacks, and losses within {error:.0e} of eager's.")


def _print_warm_up_and_memory(table: dict[str, Runs]) -> None:
    columns = ("lazy", "cached", "capture", "dynamo", "torch_xla")
    header("warm-up, s (compiles)", "lazy", "lazy, disk cache warm", *columns[2:], "inductor")
    for name, runs in table.items():
        cells = [f"{runs[each][0]['seconds']:.1f} ({runs[each][0]['compiles']})" for each in columns]
        row(f"`{name}`", *cells, f"{runs['inductor'][0]['seconds']:.1f}")
    columns = ("lazy", "cached", "torch_xla", "eager")
    header("peak, MB", "lazy, in warm-up", "lazy", "lazy, disk cache warm", *columns[2:], "lazy over eager")
    for name, runs in table.items():
        peaks = (median(runs[each][1:], "peak_mb") for each in columns)
        over_eager = ratio(runs["lazy"][1:], runs["eager"][1:], "peak_mb")
        row(f"`{name}`", median(runs["lazy"][:1], "peak_mb"), *peaks, over_eager)


def training(options: argparse.Namespace) -> None:
    table = {name: compare(options, name, "first", [*CONTENDERS, "cached"]) for name in options.workloads}
    limits = {name: matrix_ms(name, "first") for name in table}
    _print_speed("ms a step", table, limits)
    _print_warm_up_and_memory(table)
    rounds = {name: {each: results[1:] for each, results in runs.items()} for name, runs in table.items()}
    chart.draw(rounds, limits, options.chart)


def _at_size(options: argparse.Namespace, size: str, title: str, contenders: Sequence[str]) -> None:
    names = [name for name in options.workloads if name in SIZES[size]]
    _print_speed(title, {name: compare(options, name, size, contenders) for name in names})


def second(options: argparse.Namespace) -> None:
    _at_size(options, "second", "second size, ms a step", ("lazy", "capture", "torch_xla", "eager"))


def inference(options: argparse.Namespace) -> None:
    _at_size(options, "single", "batch of 1, ms", ("lazy", "capture", "program", "torch_xla", "eager"))


def peers(options: argparse.Namespace) -> None:
    """The real architectures beside the other compilers."""
    contenders = ("lazy", "torch_xla", "eager", "inductor")
    first = {name: compare(options, name, "first", contenders) for name in options.architectures}
    _print_speed("ms a step", first, {name: matrix_ms(name, "first") for name in first})


def architectures(options: argparse.Namespace) -> None:
    for size, precision in itertools.product(("first", "second"), ("float32", "bfloat16")):
        table = {name: compare(options, name, size, ("lazy", "eager"), precision) for name in options.architectures}
        header(f"{size} size, {precision}, ms a step", "lazy", "eager", "lazy over eager")
        for name, runs in table.items():
            lazy, eager = runs["lazy"][1:], runs["eager"][1:]
            row(f"`{name}`", median(lazy), median(eager), ratio(lazy, eager))
        _print_checks(list(table.values()))
        _print_mean(table)


def _print_mean(table: dict[str, Runs]) -> None:
    medians = [statistics.median(ratios(runs["lazy"][1:], runs["eager"][1:])) for runs in table.values()]
    print(f"The geometric mean of lazy over eager is {statistics.geometric_mean(medians):.2f}.")


def warm_up(options: argparse.Namespace) -> None:
    """Beside the first release, which is taken from this clone's history."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", _RELEASE, "src"], cwd=ROOT, check=True, stdout=subprocess.PIPE)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        header("warm-up, s", "now", f"at {_RELEASE}", "ratio")
        for name in ("resnet", "gpt", "mobilenet"):
            sides = {
                path: functools.partial(run, "training", "lazy", name, "first", PYTHONPATH=path, **switches_for(name))
                for path in (str(ROOT / "src"), f"{folder}/src")
            }
            now, then = interleaved(min(options.rounds, 2), sides).values()  # type: ignore[arg-type]
            row(f"`{name}`", median(now, "seconds"), median(then, "seconds"), ratio(now, then, "seconds"))

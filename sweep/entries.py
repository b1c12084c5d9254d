"""Runs one entry of the database in one mode and dtype."""

import contextlib
import itertools
import random
import warnings
from typing import Any, NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db

import lazyxla
from lazyxla._engine.engine import engine
from sweep import exports, judge, resizing
from sweep.modes import MODES, Arguments, Skip, moved, uploaded
from sweep.poison import poisoned_padding

DTYPES = ["float32", "float64", "bfloat16", "float16", "int64", "int32", "uint8", "bool", "complex64"]
MODE_NAMES = [*MODES, *resizing.MODES, "errors", *exports.MODES]

#: Their values are unspecified, or lie in bytes that no tensor of the sample covers.
_UNSPECIFIED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
_WORST_FIRST = ["raises", "wrong", "slow", "device", "skipped"]
#: They need CUDA or sparse tensors.
LEFT_OUT = (
    "jiterator",
    "sparse.",
    "to_sparse",
    "torch.ops.aten._efficient_",
    "torch.ops.aten._flash_",
    "torch._scaled_mm",
)

ENTRIES = {
    f"{entry.name}.{entry.variant_test_name}".rstrip("."): entry
    for entry in op_db
    if not entry.name.startswith(LEFT_OUT)
}


class Case(NamedTuple):
    name: str
    mode: str
    dtype: str
    #: How many of the entry's samples are run, at most, and what chooses them.
    samples: int = 2
    seed: int = 0


class Outcome(NamedTuple):
    #: "device", "slow" (right, but by a fallback, a read or a compile for each size), "wrong", "raises",
    #: "crashes" or "skipped". An export may also be "refused".
    verdict: str
    detail: str = ""

    @property
    def falls_short(self) -> bool:
        return self.verdict not in ("device", "skipped")


def run(case: Case) -> Outcome:
    entry, dtype, samples, seed = ENTRIES[case.name], getattr(torch, case.dtype), case.samples, case.seed
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", lazyxla.LoweringWarning)
        if case.mode == "errors":
            return _run_errors(entry, samples, seed)
        needs_grad = case.mode.endswith("gradients")
        supported = entry.supported_backward_dtypes("cpu") if needs_grad else entry.supported_dtypes("cpu")
        if dtype not in supported or (needs_grad and not entry.supports_autograd):
            return Outcome("skipped")
        torch.manual_seed(seed)
        available = list(entry.sample_inputs("cpu", dtype, requires_grad=needs_grad))
        if case.mode in resizing.MODES:
            return _run_resized(entry, case, available)
        chosen = _choose(available, samples, seed)
        if case.mode == "noncontiguous":
            chosen = [sample.noncontiguous() for sample in chosen]
        return (_run_exports if case.mode in exports.MODES else _run_samples)(entry, case.mode, chosen)


def _choose(items: list[Any], count: int, seed: int) -> list[Any]:
    return random.Random(seed).sample(items, count) if len(items) > count else items


def _call(entry: Any, mode: str, sample: Any, device: str, arguments: Arguments | None = None) -> Any:
    arguments = arguments or (sample.input, sample.args, sample.kwargs)
    return MODES[mode](entry, *moved(arguments, device, entry), sample)


_SLOW_COUNTERS = ("aten::", "ExactShape", "SizeRead")


def _slow_counts() -> dict[str, int]:
    metrics = lazyxla.metrics
    counts = {name: count for name, count in metrics.counters().items() if name.startswith(_SLOW_COUNTERS)}
    return counts | {"executions": metrics.executions()}


def _run_samples(entry: Any, mode: str, samples: list[Any]) -> Outcome:
    calls = []
    before = _slow_counts()
    for sample in samples:
        try:
            want = _call(entry, mode, sample, "cpu")
        except Exception:
            continue
        draws = lazyxla.metrics.counters().get("RandomDraw")
        try:
            got = _call(entry, mode, sample, "xla")
        except Skip:
            continue
        except Exception as error:
            return Outcome("raises", f"{_summary(error)} on {_describe(sample)}")
        is_random = lazyxla.metrics.counters().get("RandomDraw") != draws
        calls.append((sample, got, want, is_random))
    slow = [name for name, count in _slow_counts().items() if count > before.get(name, 0)]
    if not calls:
        return Outcome("skipped")

    try:
        # One program for all the samples.
        results = lazyxla.to_cpu([got for _, got, _, _ in calls])
    except Exception as error:
        return Outcome("raises", _summary(error))
    for got, (sample, _, want, is_random) in zip(results, calls):
        try:
            _judge(entry, mode, sample, got, want, only_types=is_random or entry.name in _UNSPECIFIED)
        except AssertionError as error:
            return Outcome("wrong", f"{_summary(error)} on {_describe(sample)}")
    return Outcome("slow", ", ".join(slow)) if slow else Outcome("device")


def _run_resized(entry: Any, case: Case, available: list[Any]) -> Outcome:
    """Runs the first samples, in a random order, that can be resized."""
    mode = resizing.MODES[case.mode]
    random.Random(f"{case.mode} {case.seed}").shuffle(available)
    resizable = filter(None, (_at_several_sizes(entry, mode, sample) for sample in available))
    with poisoned_padding():
        outcomes = [_run_sizes(entry, mode.call, calls) for calls in itertools.islice(resizable, case.samples)]
    return min(outcomes, key=lambda each: _WORST_FIRST.index(each.verdict), default=Outcome("skipped"))


def _at_several_sizes(entry: Any, mode: resizing.Mode, sample: Any) -> list[tuple[Any, Any]] | None:
    """The sample at each size with the CPU's result, for the first way of resizing that the CPU accepts."""
    for series in resizing.series(entry, sample, mode.is_leading):
        with contextlib.suppress(Exception):
            return [(resized, _call(entry, mode.call, resized, "cpu")) for resized in series]
    return None


def _run_sizes(entry: Any, mode: str, calls: list[tuple[Any, Any]]) -> Outcome:
    metrics = lazyxla.metrics
    lazyxla.sync()
    engine.forget_programs()
    fallbacks, padded = metrics.fallbacks(), metrics.counters().get("PaddedLaunch")
    for sample, want in calls:
        compiles, draws = metrics.compiles(), metrics.counters().get("RandomDraw")
        try:
            arguments = uploaded((sample.input, sample.args, sample.kwargs), "xla", entry)
            got = lazyxla.to_cpu(MODES[mode](entry, *arguments, sample))
        except Skip:
            return Outcome("skipped")
        except Exception as error:
            return Outcome("raises", f"{_summary(error)} on {_describe(sample)}")
        is_random = metrics.counters().get("RandomDraw") != draws
        try:
            _judge(entry, mode, sample, got, want, only_types=is_random or entry.name in _UNSPECIFIED)
        except AssertionError as error:
            return Outcome("wrong", f"{_summary(error)} on {_describe(sample)}")
    if on_cpu := [name for name, count in metrics.fallbacks().items() if count > fallbacks.get(name, 0)]:
        return Outcome("slow", ", ".join(on_cpu))
    if metrics.compiles() > compiles:
        return Outcome("slow", f"Compile on {_describe(sample)}")
    # A view, for one, needs no program, and a result need not depend on the size.
    return Outcome("device", "" if metrics.counters().get("PaddedLaunch") != padded else "nothing was padded")


def _run_exports(entry: Any, mode: str, samples: list[Any]) -> Outcome:
    outcome = Outcome("skipped")
    for sample in samples:
        try:
            want = _call(entry, "values", sample, "cpu")
        except Exception:
            continue
        try:
            got, is_random = exports.call(entry, mode, moved((sample.input, sample.args, sample.kwargs), "cpu", entry))
            _judge(entry, "values", sample, got, want, only_types=is_random or entry.name in _UNSPECIFIED)
        except Skip:
            continue
        except Exception as error:
            verdict = {lazyxla.ExportError: "refused", AssertionError: "wrong"}.get(type(error), "raises")
            return Outcome(verdict, f"{_summary(error)} on {_describe(sample)}")
        outcome = Outcome("device")
    return outcome


def _judge(entry: Any, mode: str, sample: Any, got: Any, want: Any, only_types: bool) -> None:
    def invariants(result: Any) -> Any:
        if mode.endswith("gradients") or entry.name not in (*judge.INVARIANTS, *judge.TIES):
            return result
        if entry.name in judge.TIES:
            return judge.pointed_at(entry.name, sample, *result)
        return judge.INVARIANTS[entry.name](*(result if isinstance(result, tuple) else [result]))

    def in_float64() -> Any:
        arguments = judge.widened((sample.input, sample.args, sample.kwargs))
        return invariants(_call(entry, mode, sample, "cpu", arguments))

    judge.same_types(got, want)
    if not only_types:
        judge.same_values(invariants(got), invariants(want), in_float64)


def _run_errors(entry: Any, samples: int, seed: int) -> Outcome:
    if entry.error_inputs_func is None:
        return Outcome("skipped")
    mistakes = _choose(list(entry.error_inputs("cpu")), samples, seed)
    for mistake in mistakes:
        sample, raised = mistake.sample_input, []
        for device in ("cpu", "xla"):
            try:
                lazyxla.to_cpu(_call(entry, "values", sample, device))
                raised.append("nothing")
            except Exception as error:
                raised.append(type(error).__name__)
        if raised[0] != raised[1]:
            return Outcome(
                "wrong", f"raised {raised[1]}, not {raised[0]} ({mistake.error_regex}) on {_describe(sample)}"
            )
    return Outcome("device" if mistakes else "skipped")


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:260]}"


def _describe(sample: Any) -> str:
    return " ".join(sample.summary().split()).removeprefix("SampleInput").replace('device="cpu", ', "")[:300]

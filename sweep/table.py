"""The rows of the support table, and the page that reports them."""

import re
import textwrap
from collections import Counter, defaultdict

import jax
import torch

from sweep import judge, resizing
from sweep.entries import DTYPES, ENTRIES, LEFT_OUT, Case, Outcome

Results = dict[Case, Outcome]

_TITLES = {
    "gradients": "gradients",
    "selected": "leading size from data",
    "dynamic": "dynamic",
    "dynamic_gradients": "dynamic gradients",
    "leading": "changing leading size",
    "leading_gradients": "changing leading size with gradients",
    "inner": "changing inner size",
    "inner_gradients": "changing inner size with gradients",
    "in_place": "in place",
    "out": "`out=`",
    "noncontiguous": "non-contiguous",
    "errors": "errors",
}
#: Each is a mode and a dtype.
ROWS = [*(("values", dtype) for dtype in DTYPES), *((mode, "float32") for mode in _TITLES)]

#: Why an entry falls short. The first pattern to match "<verdict> <detail> <name>" decides.
_CAUSES = {
    r"crashes": "Crashes",
    r"raises .*complex32": "Refused: XLA has no `complex32`",
    r"raises": "Raises where the CPU does not",
    r"wrong raised nothing": "Accepts a call that the CPU refuses",
    r"wrong raised": "Refuses a call with another type of exception",
    r"wrong .*float16.* matrix_exp$": "Differs from the CPU, whose own result is garbage, even for the identity matrix",
    r"wrong": "Differs from the CPU by more than the tolerance",
    r"slow Compile": "Right, but compiles for each new size",
    r"slow .*ExactShape": "Right, but has no rule for padding: reads the dynamic size and runs on the exact shape",
    r"slow .*SizeRead": "Right, but the size of a result depends on values, and is read",
    r"slow .*aten::(?!_local_scalar_dense)": "Right, but runs on the CPU",
    r"slow": "Right, but the op, or PyTorch's own code for it, reads a value",
}

_PAGE = """\
# Op support

This page says which ops give the CPU's results on the `xla` device, and which are slow there. Every op takes device
tensors, but an op that XLA cannot compute *falls back*: it runs on the CPU, and is counted in
`lazyxla.metrics.fallbacks()`. The figures come from OpInfo, PyTorch's own database of tests, in which an *entry* is an
op with sample inputs. This command writes the page:

```
python -m sweep --table docs/ops.md
```

{summary}

An entry is *right* when its samples match the CPU in value, dtype and shape. An entry is *on device* when its samples
also stay lazy: no op falls back, no size is read, and nothing runs until the result is needed.

## Method

- torch {torch} and jax {jax}, on XLA's CPU backend.
- These are samples, not the whole database: up to {main} samples of each entry in the float32 row, and up to {other}
  in the others, chosen with seed {seed}. The errors row runs up to {errors} of each entry's `error_inputs`, and
  compares the type of exception. `--samples` and `--seed` choose others.
- A row counts the entries that the CPU supports in its dtype and mode, out of {entries}. Left out are entries that need
  CUDA or sparse tensors ({left_out}), and samples that are sparse or that the CPU itself refuses.
- In the dynamic rows the first input has a [bounded](dynamic-shapes.md) leading dimension. Its padding holds NaN, so
  that padding which leaks into a result shows.
- In the row of a leading size from data, the first input is `rows[mask]` inside `dynamic_shapes()`, and the rows that
  the mask drops hold NaN. An entry is *on device* if nothing runs before its result is read.
- In the rows of a changing size, one sample of each entry is called at four sizes, which makes lazyxla pad it. The size
  is that of the first or the last dimension of the first tensor, and every dimension that has this size changes with
  it. If the CPU refuses that call, the integer arguments that equal the size change too, or else only that one
  dimension of each tensor does. An entry with no sample that the CPU accepts at all four sizes is left out. The padding
  of every op's inputs holds NaN, infinities and integers out of range. An entry is *right* if it is at every size, and
  *on device* if no op falls back and the last size, which is new and lies among the others, compiles nothing.
- Integers and booleans must be equal. Other tolerances are PyTorch's defaults, as (relative, absolute):
  {tolerances}.
  The absolute tolerance is at least the relative tolerance times the result's largest magnitude. A result outside the
  tolerances still counts as right if its largest error against a float64 run is at most {ratio} times the CPU's own.
- Some ops have several right answers. SVD and eigendecompositions are judged by reconstruction, and the indices from
  `topk`, `kthvalue`, `mode` and an unstable `sort` by the elements that they point at. Random and uninitialised results
  are judged by dtype and shape here; `tests/lowering/test_random.py` checks distributions.

## What falls short

Each list of entries is followed by the rows of the table above in which those entries fall short.

{causes}
"""


def samples(mode: str, dtype: str) -> int:
    if mode in resizing.MODES:
        return 1
    return 50 if mode == "errors" else 3 if (mode, dtype) == ROWS[0] else 2


def _title(case: Case) -> str:
    if case.mode == "values":
        return case.dtype
    return _TITLES[case.mode] + ("" if case.dtype == "float32" else f", {case.dtype}")


def summary(results: Results) -> str:
    tallies: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for case, outcome in results.items():
        if outcome.verdict != "skipped":
            tallies[_title(case)][outcome.verdict] += 1
    lines = ["| | entries | right | on device |", "| --- | ---: | ---: | ---: |"]
    for title, tally in tallies.items():
        right, total = tally["device"] + tally["slow"], tally.total()
        on_device = "" if title.startswith("errors") else f"{tally['device'] / total:.1%}"
        lines.append(f"| {title} | {total} | {right / total:.1%} | {on_device} |")
    return "\n".join(lines)


def _causes(results: Results) -> str:
    rows: dict[str, defaultdict[str, list[str]]] = {cause: defaultdict(list) for cause in _CAUSES.values()}
    for case, outcome in results.items():
        if outcome.falls_short:
            text = " ".join([*outcome, case.name])
            cause = next(cause for pattern, cause in _CAUSES.items() if re.match(pattern, text))
            rows[cause][case.name].append(_title(case))
    sections = []
    for cause, entries in rows.items():
        groups = defaultdict(list)
        for name, titles in sorted(entries.items()):
            groups[", ".join(titles)].append(f"`{name}`")
        items = [f"- {', '.join(names)}: {titles}" for titles, names in groups.items()]
        if items:
            lines = (textwrap.fill(item, 120, subsequent_indent="  ", break_on_hyphens=False) for item in items)
            sections.append(f"### {cause}\n\n" + "\n".join(lines))
    return "\n\n".join(sections)


def page(results: Results) -> str:
    cases = {(case.mode, case.dtype): case for case in results}
    tolerances = {dtype: pair for dtype, pair in judge.TOLERANCES.items() if not dtype.is_complex}
    return _PAGE.format(
        summary=summary(results),
        causes=_causes(results),
        torch=torch.__version__,
        jax=jax.__version__,
        main=cases[ROWS[0]].samples,
        other=cases[ROWS[1]].samples,
        errors=cases["errors", "float32"].samples,
        seed=cases[ROWS[0]].seed,
        entries=len(ENTRIES),
        left_out=", ".join(f"`{prefix.removeprefix('torch.ops.aten.')}*`" for prefix in LEFT_OUT),
        tolerances=", ".join(f"{str(dtype).removeprefix('torch.')} {pair}" for dtype, pair in tolerances.items()),
        ratio=judge.ERROR_RATIO,
    )

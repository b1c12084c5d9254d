"""A value that points into the padding raises as it does on the CPU, and the message has the real size."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from harness import counting
from padding.helpers import SIZES, Inputs, hostile_padding, table

import lazyxla


def ctc(new, n, label=1, steps=2, labels=1):
    return F.ctc_loss(new(n, 1, n).log_softmax(2), new.of([[label] * n]), new.of([steps]), new.of([labels]))


#: Each takes the size `n`, and `at`, which is valid if it is less than `n`.
@table(
    "index from_the_end scatter target bag",
    index=lambda new, n, at: new(2, n)[:, new.of([0, at])],
    from_the_end=lambda new, n, at: new(n, 2)[new.of([-at - 1] * n)],
    index_put=lambda new, n, at: new(n).index_put((new.of([at]),), new(1)),
    index_select=lambda new, n, at: new(n, 2).index_select(0, new.of([at] * n)),
    index_add=lambda new, n, at: new(n).index_add(0, new.of([at]), new(1)),
    gather=lambda new, n, at: new(2, n).gather(1, new.of([[at] * n])),
    scatter=lambda new, n, at: new(2, n).scatter(1, new.of([[at] * n]), 1.0),
    take=lambda new, n, at: new(n).take(new.of([at])),
    embedding=lambda new, n, at: F.embedding(new.of([at]), new(n, 2)),
    bag=lambda new, n, at: F.embedding_bag(new.of([0, at]), new(n, 2), new.of([0])),
    offsets=lambda new, n, at: F.embedding_bag(new.below(3, n), new(3, 2), new.of([0, at + 1])),
    target=lambda new, n, at: F.nll_loss(new(2, n), new.of([0, at])),
    margin=lambda new, n, at: F.multi_margin_loss(new(2, n), new.of([0, at])),
    source=lambda new, n, at: new(20).masked_scatter(new.of([k <= at for k in range(20)]), new(n)),
    steps=lambda new, n, at: ctc(new, n, steps=at + 1),
    labels=lambda new, n, at: ctc(new, n, labels=at + 1),
    lengths=lambda new, n, at: torch.segment_reduce(new(n), "sum", lengths=new.of([1, at])),
    unpool=lambda new, n, at: F.max_unpool1d(new(1, 1), new.of([[at]]), n),
    sorter=lambda new, n, at: torch.searchsorted(new(n), new(2), sorter=new.of([at] * n)),
    pivots=lambda new, n, at: torch.linalg.lu_solve(new(n, n), new.of([at + 1] * n, torch.int32), new(n, 2)),
)
def test_one_past_the_real_size_raises(case):
    def run(device, n, at):
        with torch.no_grad():
            return lazyxla.to_cpu(case(Inputs(device, torch.float32, 0), n, at))

    n = SIZES[-1]
    with pytest.raises((IndexError, RuntimeError)) as on_cpu:
        run("cpu", n, n)
    with hostile_padding():
        for size in SIZES:
            run("xla", size, size - 1)
        with counting() as cost, pytest.raises(on_cpu.type, match=rf"\b{n}\b"):
            run("xla", n, n)
    assert cost.compiles == 0 and cost.counters["PaddedLaunch"]


@table(
    "rows",
    rows=lambda x, values: x[1:, 1].copy_(values[1:]),
    steps=lambda x, values: x[::2, ::2].add_(values[0]),
    scatter=lambda x, values: x.index_put_((torch.arange(len(x), device="xla"),), values[:, None]),
)
def test_a_write_after_a_failed_check_is_skipped(case):
    with hostile_padding():
        for n in SIZES:
            before = torch.randn(n, n + 1)
            x, is_bad = before.to("xla"), n == SIZES[-1]
            with counting() as cost, pytest.raises(IndexError) if is_bad else contextlib.nullcontext():
                case(x, torch.randn(n).to("xla")[torch.full((n,), n if is_bad else 0).to("xla")])
                lazyxla.sync(wait=True)
    assert cost.compiles == 0 and torch.equal(x.cpu(), before)

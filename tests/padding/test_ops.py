"""The table of padding rules, and single ops whose sizes change in ways that the sweep does not try."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import counting, slow
from padding.helpers import SIZES, hostile_padding, matches_cpu_at_each_size, table

import lazyxla
from lazyxla._engine.engine import engine
from lazyxla._lowering.padding.table import _RULES, POINTWISE, argument_names, rule_for
from lazyxla._lowering.registry import LOWERINGS
from sweep import entries, resizing


def test_the_table_names_only_lowerings_and_their_arguments():
    torch.ones(1).to("xla")
    used = {(name, overload) for overload in LOWERINGS for name in (overload, overload.partition(".")[0])}
    assert set(_RULES) - {name for name, _ in used} == {POINTWISE}
    arguments = {}
    for name in LOWERINGS:
        arguments.setdefault(rule_for(name), set()).update(argument_names(name))
    for rule in filter(None, arguments):
        assert {name for name in rule.varying if isinstance(name, str)} <= arguments[rule], rule


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 4))])
@pytest.mark.parametrize("mode", resizing.MODES)
def test_sample_of_the_sweep(mode, seed):
    names = sorted(set(entries.ENTRIES) - {"chalf"})  # XLA has no complex32.
    random.Random(f"padding {mode} {seed}").shuffle(names)
    verdicts = {}
    while len(verdicts) < 5:
        name = names.pop()
        if (outcome := entries.run(entries.Case(name, mode, "float32", 1, seed))).verdict != "skipped":
            verdicts[name] = outcome.verdict
    assert set(verdicts.values()) <= {"device", "slow"} and list(verdicts.values()).count("device") >= 3, verdicts


def segments(new, n):
    lengths, offsets = new.of([2, 0, *[1] * n, 3]), new.of([[1, 1, *range(3, n)], [0, *range(2, n)]])
    by_length = [torch.segment_reduce(new(n + 5, 2), how, lengths=lengths, initial=1) for how in ("mean", "max")]
    return by_length, [torch.segment_reduce(new(2, n + 2), how, offsets=offsets, axis=1) for how in ("sum", "prod")]


def unscale(new, n):
    grads, found = [new.constant(n, 2), new.constant(3, n)], new.of([0.0])
    torch._amp_foreach_non_finite_check_and_unscale_(grads, found, new.of([0.5]))
    return grads, found


def windows(new, n):
    names = "hann", "hamming", "blackman", "bartlett", "kaiser"
    return [getattr(torch, f"{name}_window")(n, name < "c", device=new.device) for name in names]


def histograms(new, n):
    x = new.constant(n, n + 1) + 5
    return x.histc(4), x.histc(3, 4, 6), new.below(5, n).float().histc(5, 0, 4), torch.histogram(x, 3, density=True)


def solve(new, n):
    """The second system has right-hand sides whose bounds could be those of a batch of vectors."""
    a = new(n, 4, 4) + 6 * torch.eye(4, device=new.device)
    return torch.linalg.solve(a, new(n, 4)), torch.linalg.solve(a[:4], new(4, n))


@table(
    "segments unscale histograms pdist mode windows",
    segments=segments,
    rows_of_lengths=lambda new, n: torch.segment_reduce(new(n, 4), "sum", lengths=new.of([[1, 3]] * n), axis=1),
    unscale=unscale,
    histograms=histograms,
    points=lambda new, n: torch.histogramdd(new.constant(n, 2), [2, 3], weight=new.constant(n)),
    pdist=lambda new, n: F.pdist(new(n, n + 1), 3),
    cdist=lambda new, n: torch.cdist(new(n, 2, n + 1, 3), new(2, n, 3), 1),
    mode=lambda new, n: new.below(3, n, n + 1).mul(127).to(torch.uint8).add(1).mode(1).values,
    windows=windows,
    spacings=lambda new, n: (
        torch.logspace(-1, 2, n, device=new.device),
        torch.linspace(3, n, n + 1, device=new.device),
    ),
    triangles=lambda new, n: [
        f(n, n + 2, k, device=new.device) for f in (torch.tril_indices, torch.triu_indices) for k in (-2, 1)
    ],
    sorter=lambda new, n: torch.searchsorted(x := new.constant(n), new.constant(n + 1), sorter=x.argsort()),
    top=lambda new, n: (new(13).topk(n), new(n + 1, 2).topk(n, 0, largest=False), new(n).topk(3)),
    divisors=lambda new, n: [
        f(new.below(99, n), new.below(9, n, low=1)) for f in (torch.gcd, torch.lcm, torch.remainder, torch.pow)
    ],
    qr=lambda new, n: (torch.linalg.qr(new(n + 1, 3)), torch.linalg.qr(new.constant(n + 1, n), "complete")),
    least_squares=lambda new, n: torch.linalg.lstsq(new.constant(3 * n, n), new.constant(3 * n, 2)).solution,
    solve=solve,
)
def test_ops(case):
    matches_cpu_at_each_size(case)


def rates(*shape):
    return torch.linspace(0.1, 30, torch.Size(shape).numel()).view(shape).to("xla")


@table(
    "plain choices",
    plain=lambda n: [torch.rand(n, 3, n, device="xla"), F.dropout(rates(2, n)), torch.randperm(n, device="xla")],
    normal=lambda n: [torch.randn(2, n, dtype=dtype, device="xla") for dtype in (torch.float32, torch.complex64)],
    integers=lambda n: [torch.randint(n, (n, n), device="xla"), rates(3, n).random_(9), rates(n, n).geometric_(0.3)],
    in_place=lambda n: [rates(n, n + 1)[1:, ::2].uniform_(), rates(n, n).t().exponential_(), rates(2, n).cauchy_()],
    masks=lambda n: [
        (rates(n, n) / 30).bernoulli(),
        rates(n, n).bernoulli_(rates(n) / 30),
        F.rrelu(-rates(2, n), training=True),
    ],
    channels=lambda n: F.dropout2d(rates(2, n, n, 2)),
    choices=lambda n: [
        rates(n, n + 1).multinomial(count, again) for count, again in [(1, False), (n, False), (n + 4, True)]
    ],
    rejection=lambda n: [
        torch.poisson(rates(n, n)),
        torch.binomial(rates(2, n) * 3, rates(2, n) / 31),
        torch._standard_gamma(rates(2, n)),
    ],
    dirichlet=lambda n: torch._sample_dirichlet(rates(2, n, 3)),
    spreads=lambda n: torch.normal(rates(n, 1), rates(n, n + 1)),
)
def test_a_seed_gives_the_numbers_of_the_exact_program(case):
    def draw(n):
        torch.manual_seed(7)
        with counting() as cost:
            return lazyxla.to_cpu(case(n)), cost

    with hostile_padding():
        padded, cost = list(map(draw, SIZES))[-1]
    assert cost.compiles == 0 and cost.counters["PaddedLaunch"]
    engine.forget_programs()
    exact, cost = draw(SIZES[-1])
    assert "PaddedLaunch" not in cost.counters
    torch.testing.assert_close(padded, exact, rtol=0, atol=0)

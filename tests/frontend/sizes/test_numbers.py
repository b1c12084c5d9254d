"""Numbers that are computed from dynamic sizes behave as Python's own."""

import math
import pickle

import numpy as np
import pytest
import torch
from frontend.sizes.helpers import selected
from harness import counting, late_compiles
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import lazyxla


def from_host(size):
    return lazyxla.bounded(torch.ones(size), 0, 8).size(0)


def from_data(size):
    with lazyxla.dynamic_shapes():
        return (torch.arange(8) < size).to("xla").nonzero().size(0)


SOURCES = pytest.mark.parametrize("size_of", [from_host, from_data])

RUNNING = {
    "loss": lambda total, n, step: total + 0.1 * step * n,
    "count": lambda total, n, step: total + n,
    "average": lambda total, n, step: 0.9 * total + 0.1 * n,
    "mean": lambda total, n, step: total + (n - total) / (step + 1),
    "largest": lambda total, n, step: torch.sym_max(total, n),
    "checksum": lambda total, n, step: (total * 31 + n) % 1009,
}


@pytest.mark.parametrize(("size_of", "steps"), [(from_host, 1200), (from_data, 600)])
def test_running_totals_stay_short_and_exact(size_of, steps):
    got, want = dict.fromkeys(RUNNING, 0), dict.fromkeys(RUNNING, 0)
    for step in range(steps):
        size = size_of(step % 7 + 1)
        lazyxla.sync()
        for name, update in RUNNING.items():
            got[name], want[name] = update(got[name], size, step), update(want[name], step % 7 + 1, step)
    assert max(total.node.value.length for total in got.values()) < 100
    assert {name: f"{total}" for name, total in got.items()} == {name: f"{total}" for name, total in want.items()}


def test_a_deep_expression_of_a_size_that_is_still_pending():
    got, want, size = 0.0, 0.0, from_data(3)
    for _ in range(1200):
        got, want = got * 0.5 + size, want * 0.5 + 3
    assert ((torch.ones((), device="xla") * got).item(), float(got)) == (want, want)


@SOURCES
def test_dividing_by_a_running_count_does_not_keep_compiling(size_of):
    seen, means = 0, []

    def step(_):
        nonlocal seen
        seen += size_of(3)
        means.append(torch.ones((), dtype=torch.float64, device="xla") / seen)

    assert late_compiles(step, steps=120, warm_up=6) == 0
    assert [mean.item() for mean in means] == pytest.approx([1 / (3 * count) for count in range(1, 121)])


USES = {
    "format": lambda x: (f"{x:7.2f}", f"{x:,}", f"{x:.1%}", "%d %.3f" % (x, x)),  # noqa: UP031
    "convert": lambda x: (int(x), float(x), bool(x), complex(x), pickle.loads(pickle.dumps(x))),
    "round": lambda x: (round(x), round(x, 1), round(x * 9, -1), math.floor(x), math.ceil(x)),
    "compare": lambda x: (x == 3, x < 2.5, x < math.inf, x == math.nan, min(x, 2), f"{x > 0:d}", float(x > 0)),
    "divide": lambda x: (x // 2, 7 // x, x // 0.1, 1.5 // x, x % -2, divmod(x, 2), divmod(7, x)),
    "power": lambda x: (x**2, x**-1, 0.5**x, math.exp(x)),
    "numpy": lambda x: (np.mean([x, x]), np.isnan(x), np.array([x]).tolist()),
}


@SOURCES
@pytest.mark.parametrize("use", USES)
def test_numbers_format_compare_and_convert_as_pythons_do(size_of, use):
    for number in (lambda n: n, lambda n: n - 7, lambda n: n * 0.7, lambda n: 1 / n - 2):
        assert USES[use](number(size_of(3))) == USES[use](number(3))


def test_what_prints_as_a_value_and_what_as_a_bound():
    size, found = from_host(3), from_data(3)
    assert (f"{size + from_host(2)}", str(size / 2), str(size), f"{found}") == ("5", "1.5", "<=8", "<=8")


def test_a_division_by_an_empty_batch_raises_at_the_division():
    size = from_host(0)
    for divide in (lambda: 1 / size, lambda: 1.5 // size, lambda: 3 % size):
        with pytest.raises(ZeroDivisionError):
            divide()


def test_a_floor_division_of_floats_in_the_graph():
    assert (torch.ones((), device="xla") * (from_data(1) // 0.1)).item() == 9


@SOURCES
def test_a_size_as_an_operand_of_a_cpu_tensor(size_of):
    def run(n):
        x, total = torch.tensor([1.0, 2.0], requires_grad=True), torch.zeros(())
        total += n
        results = x * n, n * x, x / (n * 0.5), n / x, n - x, torch.add(x, n, alpha=2), x.detach() // n, x < n, total
        return results, torch.autograd.grad(results[0].sum(), x)

    torch.testing.assert_close(run(size_of(3)), run(3), rtol=0, atol=0)


def test_a_size_as_an_operand_of_a_device_tensor_is_not_read():
    with counting() as cost:
        product = torch.ones((), device="xla") * from_data(3)
    assert (cost.executions, product.item()) == (0, 3)


def test_pytorchs_own_symbolic_numbers_are_left_alone():
    from_host(3)
    number = ShapeEnv().create_unbacked_symint()
    assert (f"{number // 2}", hasattr(number, "__array__")) == ("(u0//2)", False)
    assert all(hasattr(torch.Tensor, name) for name in dir(torch.Tensor))  # Dynamo takes each of them.


@pytest.mark.parametrize("convert", [bool, int, float, torch.Tensor.item, torch.is_nonzero])
@pytest.mark.parametrize("values", [[], [0.0], [3.0], [[3.0]], [3.0, 4.0]])
def test_the_truth_and_value_of_a_selection(convert, values):
    def outcome(x):
        try:
            return convert(x)
        except (RuntimeError, ValueError) as error:
            return type(error), str(error)

    x = torch.tensor(values)
    assert outcome(selected(x, "xla")) == outcome(x)
    assert outcome(lazyxla.bounded(x, 0, 4)) == outcome(x)

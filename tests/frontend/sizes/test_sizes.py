"""A dynamic size is a SymInt that does all that PyTorch asks of one."""

import math
import operator

import pytest
import torch
from harness import counting, matches_cpu, run_program
from hypothesis import given
from hypothesis import strategies as st
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental import sym_node
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true, statically_known_true

import lazyxla
import torch_xla
from lazyxla._frontend.sizes import expr
from lazyxla._frontend.sizes.sym_node import SizeNode


@pytest.fixture(autouse=True)
def switched_on():
    with lazyxla.dynamic_shapes():
        yield


def hits(n, bound, device="xla"):
    return (torch.arange(bound) < n).to(device).nonzero()


def count(n, bound):
    return hits(n, bound).shape[0]


def test_a_size_prints_as_its_bound_and_runs_nothing():
    with counting() as cost:
        found = hits(3, 10)
        rows = found.shape[0]
        assert isinstance(rows, torch.SymInt) and found.size() == (found + 1).size()
        assert [str(size) for size in (rows, rows + 2, rows * rows, rows // 3, 12 - rows)] == [
            "<=10",
            "<=12",
            "<=100",
            "<=3",
            "<=12",
        ]
        assert rows <= 10 and rows - rows == 0 and (rows * 4) % 2 == 0
        assert "<=10" in torch_xla._XLAC._get_xla_tensors_text([found])
    assert cost.executions == 0
    assert {"xla::size_add", "xla::size_sub", "xla::size_mod", "xla::size_le"} <= cost.counters.keys()
    with counting() as cost:
        assert len(found) == int(found.numel()) == torch_xla._XLAC._get_xla_tensor_dimension_size(found, 0) == 3
    assert (cost.counters["SizeRead"], str(rows)) == (1, "<=10")


def operands(method, seven, two):
    if method in sym_node.only_bool_magic_methods:
        return {"sym_not": (seven > 3,), "sym_ite": (seven > 8, seven, two)}.get(method, (seven > 3, two > 3))
    if method in ("float_pow", "float_truediv"):
        return seven * 0.5, two * 1.5
    if method in sym_node.unary_methods or method == "round":
        return (seven / 9,) if method not in ("abs", "neg", "pos", "sym_float") else (two - seven,)
    return seven, two


@pytest.mark.parametrize("method", sorted(sym_node.magic_methods))
def test_each_of_torchs_symbolic_methods_agrees_on_the_host_and_in_the_graph(method):
    function = sym_node.METHOD_TO_OPERATOR[method]
    want = function(*operands(method, 7, 2))
    with counting() as cost:
        got = function(*operands(method, count(7, 9), count(2, 6)))
        in_graph = torch.zeros((), dtype=torch.float64, device="xla").add(
            got if type(want) is not bool else torch.sym_ite(got, 1, 0)
        )
    assert cost.executions == 0
    assert in_graph.item() == pytest.approx(float(want))
    assert type(want)(got) == pytest.approx(want)


def test_no_method_of_torchs_node_is_left_to_sympy():
    names = {*sym_node.magic_methods, *sym_node.sizes_strides_methods, "clone", "sym_sum"} - {"and", "or"}
    assert names - vars(SizeNode).keys() == set()


OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, torch.sym_max, torch.sym_min]


@given(
    st.lists(st.tuples(st.sampled_from(OPERATORS), st.integers(0, 20), st.integers(0, 20)), max_size=6),
    st.integers(0, 5),
    st.integers(0, 7),
)
def test_expressions_keep_their_value_and_their_interval(steps, a, b):
    ours = [lazyxla.bounded(torch.empty(n), 0, bound).shape[0] for n, bound in ((a, 5), (b, 7))] + [-3, 2, 4]
    theirs = [a, b, -3, 2, 4]
    for function, i, j in steps:
        i, j = i % len(ours), j % len(ours)
        if theirs[j] or function not in (operator.floordiv, operator.mod):
            ours.append(function(ours[i], ours[j]))
            theirs.append(function(theirs[i], theirs[j]))
    for size, value in zip(ours, theirs):
        low, high = expr.span(size.node.value if isinstance(size, torch.SymInt) else size)
        assert low <= value == int(size) <= high


def test_guards_with_a_default_never_read():
    n = count(1, 5)
    with counting() as cost:
        assert (guard_or_false(n == 1), guard_or_true(n != 1), statically_known_true(n <= 5)) == (False, True, True)
    assert cost.executions == 0


@pytest.mark.parametrize("dispatcher", [torch.enable_grad, enable_python_dispatcher])
@pytest.mark.parametrize("n", [0, 1, 4, 6])
def test_sizes_go_wherever_integers_go(n, dispatcher):
    def run(device):
        with dispatcher(), counting() as cost:
            size, row = hits(n, 6, device).shape[0], torch.arange(12.0).to(device)
            made = [torch.zeros(size, 2, device=device), row.new_full((2, size), 3), torch.eye(size, device=device)]
            made += [torch.arange(size, device=device), torch.arange(size, 9, 2, device=device), row.repeat(size)]
            views = [row.expand(size + 1, 12), row[:size], row[size:], row[size : 2 * size].view(size, 1)]
            views += [row[: 2 * size].reshape(2, size).t(), row.narrow(0, 1, size), row[:size][1:], row[:size][-2:]]
            scalars = [row / (size + 1), row * math.pi - size, row > size, row.clamp(max=size), row * (size / 4)]
        assert cost.executions == 0
        return made, views, scalars

    matches_cpu(run)


def test_sizes_that_differ_raise_with_their_real_values():
    three, four = hits(3, 10) / 10, hits(4, 10) / 10
    with pytest.raises(RuntimeError, match=r"tensor a \(3\) must match the size of tensor b \(4\)"):
        three + four
    with pytest.raises(RuntimeError, match=r"1x3 and 4x1"):
        three.t() @ four
    with pytest.raises(ValueError, match=r"4 \(<=10\).*3 \(<=10\)"):
        torch.nn.BCELoss()(three, four)
    with pytest.raises(ValueError, match=r"\[5, 1\].*2 \(<=10\)"):
        torch.nn.BCELoss()(hits(2, 10) / 10, torch.ones(5, 1, device="xla"))


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda x: x.max(), RuntimeError),
        (lambda x: x.argmax(0), IndexError),
        (lambda x: x[0], IndexError),
        (lambda x: x[torch.zeros(1, dtype=torch.long, device=x.device)], IndexError),
        (lambda x: x.topk(1, 0)[0], RuntimeError),
    ],
)
def test_mistakes_on_an_empty_selection_raise_by_the_time_of_the_read(mistake, error):
    for device in ("cpu", "xla"):
        with pytest.raises(error):
            mistake(hits(0, 5, device)).cpu()


def test_a_bound_beyond_the_machines_memory_names_the_op_and_the_way_out():
    few = hits(3, 1 << 20).float()
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)^mul would.*nonzero.*dynamic_shapes\(False\)"):
        few * few.t()
    assert (few[:10] * few[:10].t()).sum().item() == 9


def test_the_environment_turns_each_source_on():
    program = """
        x = torch.arange(4.0).to("xla")
        print(x.nonzero().shape[0], x[x > 1].shape[0], x.masked_select(x > 0).shape[0])
        with lazyxla.dynamic_shapes(False):
            print(x.nonzero().shape[0])
    """
    assert run_program(program, XLA_EXPERIMENTAL="nonzero").stdout == "<=4 <=4 3\n3\n"


def test_sizes_that_were_first_used_after_a_failed_assertion_work_once_it_is_raised():
    x = torch.arange(6.0).to("xla")
    with lazyxla.dynamic_shapes():
        keep, selected = x > 2, x[x > 0]
        doubled = 2 * selected.shape[0]
        torch._assert_async(x[0] > 1)
        lazyxla.sync()
        spoiled = x[keep], x * doubled
        with pytest.raises(RuntimeError, match="nonzero"):
            lazyxla.wait(), x.cpu()
        del spoiled
        assert (x * doubled).tolist() == [0, 10, 20, 30, 40, 50] and x[keep].tolist() == [3, 4, 5]

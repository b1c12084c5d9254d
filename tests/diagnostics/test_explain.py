"""Each kind of cause is planted, and the report must give its line and its reason."""

import dataclasses
import inspect
import io
import warnings

import jax
import pytest
import torch
from harness import run_program

import lazyxla
from lazyxla._lowering.registry import LOWERINGS


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if line.rstrip().endswith("# here"))


def explained(function, *cases):
    """The events of the last call."""
    for case in cases:
        with lazyxla.explain(quiet=True) as report:
            kept = function(case)
            lazyxla.sync()
        del kept
    return list(report.events)


def shape(length):
    x = torch.ones(32, length).to("xla")
    y = x.sin()  # here
    return y.sum()


def dtype(kind):
    return torch.ones(3, dtype=kind).to("xla").cos().sum()  # here


def constant(order):
    y = torch.ones(3, 3).to("xla").tan()
    return torch.linalg.vector_norm(y, order)  # here


def index(row):
    y = torch.ones(5, 3).to("xla").tanh()
    return y[row].exp()  # here


def branch(is_taken):
    y = torch.ones(3).to("xla").sinh().cosh()
    if is_taken:
        y = y.clamp(0, 1)  # here
    return y.sum()


def longer_branch(is_taken):
    y = torch.ones(3 + is_taken).to("xla").sinh().cosh()
    if is_taken:
        y = y.clamp(0, 1)  # here
    return y.sum()


def last_of_two(sizes):
    first = torch.ones(sizes[0], device="xla").asinh()
    second = torch.full((sizes[1],), 2.0, device="xla")  # here
    return first.sum() + second.sum()


def joined(count):
    return torch.cat([torch.ones(3).to("xla").erf()] * count).sum()  # here


def kept(keeps):
    y = torch.ones(3).to("xla").atan()  # here
    return y.sum(), keeps and y


@pytest.mark.parametrize(
    ("function", "cases", "reason"),
    [
        (shape, (41, 1), "input 0 was [32, 41], now [32, 1]"),
        (dtype, (torch.float32, torch.float64), "input 0 had dtype float32, now float64"),
        (constant, (3, 5), "a Python constant given to aten::linalg_vector_norm was 3, now 5"),
        (index, (1, 2), "a Python constant given to a view was 3, now 6"),
        (branch, (False, True), "the program took another branch: aten::clamp comes where aten::sum did"),
        (longer_branch, (False, True), "the program took another branch: aten::clamp comes where aten::sum did"),
        (last_of_two, ((5, 3), (7, 1)), "the shape of aten::full was [3], now [1]"),
        (joined, (2, 3), "aten::cat took a list of 2 tensors, now 3"),
        (kept, (False, True), "the result of aten::atan is now kept after the step"),
    ],
)
def test_a_recompile_names_what_differs_and_where(function, cases, reason):
    (event,) = explained(function, *cases)
    assert (event.kind, event.reason) == ("compile", reason)
    assert (event.place.file, event.place.line) == (__file__, marked_line(function))
    assert event.remedy and event.seconds > 0


def host_read(_):
    y = torch.ones(3).to("xla").sum()
    return y + (1 if y > 0 else 2)  # here


def size_read(_):
    with lazyxla.dynamic_shapes():
        rows = torch.ones(3).to("xla").nonzero()
    return len(rows)  # here


def counted(_):
    y = torch.ones(3).to("xla") * 2
    return y.nonzero()  # here


def fallback(_):
    y = torch.ones(3).to("xla") * 2
    return torch.ops.aten._add_relu(y, y)  # here


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (host_read, "host read", "ran the ops"),
        (size_read, "size read", "nonzero"),
        (counted, "size read", "nonzero depends on the data"),
        (fallback, "fallback", "_add_relu"),
    ],
)
def test_reads_and_fallbacks_are_reported_once_each(function, kind, words):
    (event,) = explained(function, None, None)
    assert (event.kind, event.place.line) == (kind, marked_line(function)) and words in event.reason


def test_the_report_is_printed_even_after_an_error_and_then_costs_nothing():
    from lazyxla._diagnostics import events
    from lazyxla._engine.engine import engine

    text = io.StringIO()
    with pytest.raises(ZeroDivisionError), lazyxla.explain(text):
        shape(3).item() / 0
    assert "1 compile, 1 host read, 0 size reads" in text.getvalue() and "> shape(3).item() / 0" in text.getvalue()
    pending = torch.ones(3, device="xla")
    assert pending.is_floating_point() and not events.listeners
    assert engine.tape.pending()[-1] not in engine.tape.places


def test_a_loop_that_keeps_compiling_gets_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for order in range(3, 22):
            constant(order).item()
    (warning,) = caught
    assert warning.category is lazyxla.RecompileWarning and warning.filename == __file__
    assert "a Python constant given to aten::linalg_vector_norm was" in str(warning.message)


def test_a_changing_index_does_not_hide_the_cause():
    rows = torch.ones(30, 3).to("xla")
    with lazyxla.explain(io.StringIO()) as report:
        for order in 3, 4:
            torch.linalg.vector_norm(rows[order].cosh(), order).item()
    assert "a Python constant given to aten::linalg_vector_norm was 3" in str(report)


def test_a_size_from_data_without_padding_is_told_to_turn_it_on(monkeypatch):
    monkeypatch.setenv("LAZYXLA_AUTO_PADDING", "0")
    x = torch.arange(9.0).to("xla")
    with lazyxla.explain(quiet=True) as report:
        for least in 2, 4:
            x[x > least].sum().item()
    assert "Unset LAZYXLA_AUTO_PADDING" in str(report) and "Keep it fixed" not in str(report)


def test_the_functions_of_a_library_do_not_add_up_to_a_warning():
    source = "def train(x):\n    return x.item()\ndef evaluate(x):\n    return x.item()"
    library = {}
    exec(compile(source, "/site-packages/trainer.py", "exec"), library)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for order in range(3, 13):
            library["train" if order < 8 else "evaluate"](constant(order))


def test_the_environment_turns_on_explanations_and_dumps(tmp_path):
    files = {name: str(tmp_path / name) for name in ("XLA_SAVE_TENSORS_FILE", "XLA_METRICS_FILE")}
    program = "for n in (2, 1):\n    y = torch.ones(n).to('xla').sin()\n    lazyxla.sync()"
    done = run_program(program, PT_XLA_DEBUG_LEVEL="2", XLA_SAVE_TENSORS_FMT="hlo", XLA_USE_BF16="1", **files)
    assert "<string>:3\n    input 0 was [2], now [1]" in done.stderr and done.stderr.count("was launched") == 2
    assert "XLA_USE_BF16 is set, but has no effect" in done.stderr
    graphs, reports = ((tmp_path / name).read_text() for name in files)
    assert graphs.count("HloModule") == reports.count("Metric: CompileTime") == 2


def test_checking_stops_at_the_first_op_that_differs():
    library = torch.library.Library("planted", "FRAGMENT")
    library.define("wrong(Tensor x) -> Tensor")
    library.impl("wrong", lambda x: x * 2, "CPU")
    lazyxla.register_lowering("planted::wrong")(lambda x: x * 2.01)

    def program():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout()).to("xla")
        y = model(torch.randn(4, 3).to("xla"))
        y.square().sum().backward()
        torch.optim.AdamW(model.parameters()).step()
        return torch.ops.planted.wrong(y.detach())  # here

    message = f"planted::wrong differs from the CPU's, at {__file__}:{marked_line(program)}"
    with pytest.raises(lazyxla.MismatchError, match=message), lazyxla.check_ops():
        program()


def _linear_pass(x):
    torch.nn.functional.linear(x, x.detach().requires_grad_()).sum().backward()


@pytest.mark.parametrize(
    ("lowering", "named", "size", "program"),
    [
        ("aten::linear", "aten::linear", 41, _linear_pass),
        ("aten::linear_backward", "aten::linear_backward", 42, _linear_pass),
        ("xla::convert", "aten::_to_copy", 43, lambda x: x.double()),
        ("xla::convert", "aten::copy_", 44, lambda x: torch.empty_like(x, dtype=torch.float64).copy_(x)),
        ("lazyxla::recurrence", "lazyxla::recurrence", 45, lambda x: torch.nn.GRU(45, 45).to("xla")(x)),
    ],
)
def test_check_ops_sees_fused_ops_and_casts(lowering, named, size, program, monkeypatch):
    """Each has a size that no other test uses, since the wrong lowering stays with the op."""
    right = LOWERINGS[lowering]
    x = torch.randn(size, size).to("xla")
    with lazyxla.check_ops():
        program(x[:5].clone())

    def wrong(*args):
        return jax.tree.map(lambda result: result + 1, right.function(*args))

    monkeypatch.setitem(LOWERINGS, lowering, dataclasses.replace(right, function=wrong))
    with pytest.raises(lazyxla.MismatchError, match=f"of {named}[ ,]"), lazyxla.check_ops():
        program(x)


def test_a_compile_for_other_donors_says_so():
    x = torch.zeros(600, 600).to("xla")
    with lazyxla.explain(quiet=True) as report:
        for step in range(8):
            kept = x if step else None
            x = x + 1
            lazyxla.sync()
    reasons = [event.reason for event in report.events if event.kind == "compile"]
    assert len(reasons) == 2 and "keeps other inputs alive" in reasons[1] and kept is not None

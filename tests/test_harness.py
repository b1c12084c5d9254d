"""The tests' own tools, whose faults could make other tests pass."""

import signal
import subprocess

import pytest
import torch
from harness import assert_same_strides, run_program
from launches import Case, Launch, Verdicts


def test_a_forked_program_starts_without_lazyxla_and_ends_as_any_other():
    program = """
        atexit.register(print, "at exit")
        print(__name__, "lazyxla" in sys.modules, os.environ["GIVEN"])
        raise KeyError("uncaught")
    """
    done = run_program(program, imports="atexit, os, sys, torch", GIVEN="value")
    assert (done.returncode, done.stdout) == (1, "__main__ False value\nat exit\n")
    assert done.stderr.endswith("KeyError: 'uncaught'\n")
    assert run_program("os.abort()", imports="os, torch").returncode == -signal.SIGABRT
    with pytest.raises(subprocess.TimeoutExpired):
        run_program("signal.pause()", timeout=0.1, imports="signal, torch")


def test_selected_cases_share_a_launch_and_a_failure_is_only_its_own():
    launches = []

    def run(names, folder):
        launches.append(names)
        passed = names[: names.index("bad")] if "bad" in names else names
        stdout = "".join(f"{name} passed\n" for name in passed * 2) + "bad passed\n"  # On one rank of the two.
        return subprocess.CompletedProcess(names, int(passed != names or "last" in names), stdout, "the cause")

    launch = Launch("two ranks", 2, run)
    first, bad, later, last = (Case(launch, name) for name in ("first", "bad", "later", "last"))
    verdicts = Verdicts([first, bad, later, last], make_folder=lambda: None)
    verdicts.check(first)
    verdicts.check(later)
    for case in bad, last:
        with pytest.raises(AssertionError, match="the cause"):
            verdicts.check(case)
    assert launches == [["first", "bad", "later", "last"], ["later", "last"]]


def test_strides_count_only_where_an_index_moves():
    x = torch.ones(2, 3)
    assert_same_strides([x[:1], x[:0]], [x.as_strided((1, 3), (9, 1)), x.t().contiguous().t()[:0]])
    by_columns = x.t().contiguous().t()
    assert_same_strides([x, x], [x, by_columns], other_strides=[1])
    for want, other_strides in (by_columns, []), (x, [0]):
        with pytest.raises(AssertionError, match="strides are not the CPU's"):
            assert_same_strides(x, want, other_strides)

"""Bad input gets a Python exception that names its cause, and loses nothing."""

import signal
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import counting, run_program

import lazyxla
from lazyxla._backend.program import Program

MISTAKES = {
    "shapes": lambda x: x + x[0, :2],
    "product": lambda x: x @ x[:2],
    "mixed product": lambda x: x @ x.double(),
    "mixed linear": lambda x: F.linear(x, x.double()),
    "mixed convolution": lambda x: F.conv1d(x[None], x[None].double()),
    "mixed norm": lambda x: F.layer_norm(x, x.shape[1:], x[0].double()),
    "int32 classes": lambda x: F.cross_entropy(x, x[0].int()),
    "dimension": lambda x: x.sum(2),
    "python index": lambda x: x[len(x)],
    "float index": lambda x: x[x[0]],
    "view": lambda x: x.view(7),
    "cast": lambda x: x.long().add_(0.5),
    "expanded target": lambda x: x[:1].expand(x.shape).add_(x),
    "copy": lambda x: x.copy_(x[:2]),
    "negative size": lambda x: x.new_zeros(-1),
    "item": lambda x: x.item(),
}


@pytest.mark.parametrize("size", [3, 3000], ids=["small", "large"])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_the_cpus_exception_at_the_call(name, size):
    with pytest.raises(Exception) as expected:
        MISTAKES[name](torch.ones(size, size))
    with counting() as cost, pytest.raises(expected.type):
        MISTAKES[name](torch.ones(size, size, device="xla"))
    assert cost.executions == 0


def test_tensors_on_two_devices_are_refused():
    ours, host = torch.ones(3, device="xla"), torch.ones(3)
    for mistake in (
        lambda: ours + host,
        lambda: host.add_(ours),
        lambda: host.sum().add_(ours.sum()),
        lambda: host @ ours,
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mistake()


def test_a_device_that_does_not_exist_is_refused():
    assert torch.ones(1).to("xla:0").device == lazyxla.device()
    for mistake in (
        lambda: torch.ones(1).to("xla:1"),
        lambda: torch.ones(1, device="xla:1"),
        lambda: lazyxla.device(2),
    ):
        with pytest.raises(RuntimeError, match="no device xla:"):
            mistake()


def test_a_bad_index_fails_new_results_until_they_are_overwritten():
    table, earlier = torch.arange(4.0).to("xla"), torch.ones(2, device="xla") * 5
    lazyxla.sync()
    picked = table[torch.tensor([1, 9]).to("xla")]
    lazyxla.sync()
    derived, unrelated = picked + 1, earlier + 1
    lazyxla.sync()
    for failed in (picked, derived, picked * 2, picked[0]):
        with pytest.raises(IndexError, match="9"):
            failed.cpu()
    assert (table.tolist(), unrelated.tolist()) == ([0, 1, 2, 3], [6, 6])
    picked.zero_()
    derived.copy_(earlier)
    assert (picked + derived).tolist() == [5, 5]


def test_a_setting_turns_value_checks_off(monkeypatch):
    monkeypatch.setenv("LAZYXLA_VALUE_CHECKS", "0")
    assert torch.ones(23, 29).to("xla")[torch.tensor([99]).to("xla")].cpu().shape == (1, 29)


def test_a_loop_that_never_reads_still_learns_of_a_bad_index():
    weight = torch.nn.Parameter(torch.ones(3, 2).to("xla"))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with pytest.raises(IndexError, match="7"):
        for row in (0, 7, 0, 0, 0, 0):
            F.embedding(torch.tensor([row]).to("xla"), weight).square().sum().backward()
            optimizer.step()


def test_a_program_that_cannot_fit_loses_nothing():
    kept, written = torch.ones(3).to("xla"), torch.ones(3).to("xla")
    written += torch.rand(1 << 44, device="xla").sort().values[:3]
    with pytest.raises(torch.OutOfMemoryError):
        lazyxla.sync(wait=True)
    assert (kept + written).tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("error", "raised"), [(ValueError, lazyxla.CompileError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_a_compile_that_fails_or_is_interrupted_loses_nothing(error, raised, monkeypatch):
    def fail(program):
        raise error

    x = torch.ones(len(error.__name__), 13).to("xla")
    x.mul_(3)
    with monkeypatch.context() as patched, pytest.raises(raised):
        patched.setattr(Program, "compile", fail)
        lazyxla.sync()
    assert x[0, 0].item() == 3


def test_ctrl_c_during_a_launch_waits_until_the_results_are_in_place(monkeypatch):
    launch = Program.__call__

    def interrupted(program, arguments):
        results = launch(program, arguments)
        signal.raise_signal(signal.SIGINT)
        return results

    x = torch.ones(4).to("xla")
    x.add_(1)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Program, "__call__", interrupted)
        lazyxla.sync()
    assert x.tolist() == [2] * 4


@pytest.mark.skipif(sys.version_info < (3, 14), reason="ctypes raises no audit event for a call")
def test_ctrl_c_inside_an_audit_hook_never_aborts():
    done = run_program("""
        import signal, sys
        def audit(event, _):
            if event == "ctypes.call_function" and next(countdown, None) == 0:
                signal.raise_signal(signal.SIGINT)
        x, countdown, interrupted = torch.ones(3, device="xla", requires_grad=True), iter(()), 0
        sys.addaudithook(audit)
        for calls in range(12):
            loss, countdown = x.sin().sum(), iter(range(calls, -1, -1))
            try:
                loss.backward()
                signal.pthread_sigmask(signal.SIG_BLOCK, [])
            except KeyboardInterrupt:
                interrupted += 1
        print(interrupted)
    """)
    assert (done.returncode, done.stdout) == (0, "12\n"), done.stderr


def test_errors_in_hooks_and_a_storm_of_ctrl_c_never_abort():
    done = run_program("""
        import random, signal
        def refuse(*_):
            raise KeyError("from the hook")
        def attempt(install):
            leaf = torch.ones(3, device="xla", requires_grad=True)
            with torch.autograd.graph.saved_tensors_hooks(lambda x: x, refuse if install is None else lambda x: x):
                inner = leaf * leaf
            install and install(leaf, inner)
            try:
                inner.sum().backward()
            except KeyError as error:
                return error.args[0]
        hooks = [None, lambda a, b: a.register_hook(refuse), lambda a, b: b.register_hook(refuse),
                 lambda a, b: b.grad_fn.register_hook(refuse),
                 lambda a, b: a.register_post_accumulate_grad_hook(refuse)]
        print(set(map(attempt, hooks)))

        a, b = (torch.zeros(8).to("xla").requires_grad_() for _ in range(2))
        def step():
            ((a + b).sin() * a).sum().backward()
            a.grad = b.grad = None
            a.data.add_(1)
            lazyxla.sync()
        step(), step()
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        for _ in range(100):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3))
                for _ in range(50):
                    step()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                a.grad = b.grad = None
        print(a.min().item() == a.max().item() > 2)
    """)
    assert (done.returncode, done.stdout) == (0, "{'from the hook'}\nTrue\n"), done.stderr


@pytest.mark.parametrize(
    ("platform", "message"), [("GPU9", "the choices are CPU, CUDA, TPU"), ("CUDA", "pip install 'jax[cuda13]")]
)
def test_a_platform_that_is_unknown_or_missing_is_named(platform, message):
    done = run_program("torch.ones(1).to('xla')", PJRT_DEVICE=platform, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and message in done.stderr

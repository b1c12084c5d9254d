"""Threads, signal handlers and forks, at any moment."""

import copy
import io
import signal
import sys
import threading

import pytest
import torch
from harness import run_program

import lazyxla
from lazyxla._backend.program import Program


def test_threads_that_write_one_tensor_lose_nothing():
    def work(row):
        gate.wait()
        for _ in range(10):
            table[row] += 1
            table[row, :2].copy_(table[row, 2:4])
            total.add_(1)

    table, total, gate = torch.zeros(4, 8).to("xla"), torch.zeros(()).to("xla"), threading.Barrier(4)
    threads = [threading.Thread(target=work, args=(row,)) for row in range(4)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert (table.unique().tolist(), total.item()) == ([10], 40)


@pytest.fixture
def handle():
    """Installs handlers for the length of a test."""
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    for number, handler in before.items():
        signal.signal(number, handler)


def test_a_program_sees_its_own_handlers(handle):
    def handler(*_):
        pass

    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert handle(signal.SIGUSR1, handler) is signal.SIG_DFL
    assert signal.getsignal(signal.SIGUSR1) is signal.signal(signal.SIGUSR1, signal.SIG_IGN) is handler


def test_handlers_that_arrive_during_a_launch_all_run_after_it(handle, monkeypatch):
    launch, seen = Program.__call__, []

    def interrupted(program, arguments):
        results = launch(program, arguments)
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)
        return results

    x = torch.ones(2).to("xla").add_(1)
    handle(signal.SIGUSR1, lambda *_: sys.exit(3))
    handle(signal.SIGUSR2, lambda *_: seen.append(x.tolist()))
    monkeypatch.setattr(Program, "__call__", interrupted)
    with pytest.raises(SystemExit):
        lazyxla.sync()
    assert seen == [x.tolist()] == [[2, 2]]


def test_a_handler_saves_the_state_from_before_a_bad_step_and_leaves_its_error_to_the_loop(handle):
    model, file = torch.nn.Linear(2, 2).to("xla"), io.BytesIO()
    optimizer = torch.optim.Adam(model.parameters())

    def step(label):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(torch.ones(1, 2).to("xla")), torch.tensor([label]).to("xla")).backward()
        optimizer.step()

    def state():
        return model.state_dict(), optimizer.state_dict()["state"]

    step(0)
    before = copy.deepcopy(lazyxla.to_cpu(state()))
    handle(signal.SIGUSR1, lambda *_: (lazyxla.sync(), lazyxla.save(state(), file)))
    step(9)
    signal.raise_signal(signal.SIGUSR1)
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), before, rtol=0, atol=0)
    with pytest.raises(IndexError):
        model.weight.cpu()


def test_a_handler_may_save_inside_a_region_that_forbids_reads(handle):
    x, file = torch.ones(2).to("xla"), io.BytesIO()
    handle(signal.SIGUSR1, lambda *_: lazyxla.save(x, file))
    with lazyxla.compile(full_graph=True):
        x.add_(1)
        signal.raise_signal(signal.SIGUSR1)
    assert torch.load(io.BytesIO(file.getvalue())).tolist() == [2, 2]


def test_a_storm_of_handlers_that_save_raise_and_exit_loses_nothing():
    done = run_program("""
        import io, random, signal, sys
        model = torch.nn.Linear(4, 4).to("xla")
        optimizer = torch.optim.AdamW(model.parameters())
        def step():
            optimizer.zero_grad()
            model(torch.rand(2, 4, device="xla")).square().sum().backward()
            optimizer.step()
        def handler(*_):
            torch.save(model.state_dict(), io.BytesIO())
            torch.rand(1, device="xla")
            if error := random.choice([None, TimeoutError, SystemExit]):
                raise error
        step(), step()
        signal.signal(signal.SIGALRM, handler)
        for _ in range(150):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 3e-3))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    step()
                signal.pthread_sigmask(signal.SIG_BLOCK, [])
            except (TimeoutError, SystemExit):
                torch.set_grad_enabled(True)  # PyTorch leaves it off when its optimizer is interrupted.
        print(model.weight.abs().max().item() < 10)
    """)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr


def test_a_fork_while_another_thread_compiles_refuses_the_device_and_trains_on_the_cpu():
    done = run_program("""
        import os, signal, threading
        from lazyxla._backend.program import Program
        compile, compiling, forked = Program.compile, threading.Event(), threading.Event()
        Program.compile = lambda program: (compiling.set(), forked.wait(), compile(program))
        x = torch.ones(2).to("xla").add_(1)
        thread = threading.Thread(target=lazyxla.sync)
        thread.start()
        compiling.wait()
        if os.fork() == 0:
            signal.alarm(60)
            torch.optim.SGD([torch.ones(1)]).step()
            try:
                x.add_(1).cpu()
            except RuntimeError as error:
                print("forked" in str(error), flush=True)
            os._exit(0)
        os.wait()
        forked.set()
        print(x.tolist())
    """)
    assert (done.returncode, done.stdout) == (0, "True\n[2.0, 2.0]\n"), done.stderr

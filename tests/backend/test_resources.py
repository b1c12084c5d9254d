"""Buffers are reused whatever the first compile saw, and compiled programs give their memory maps back."""

import copy
import functools
import sys
import weakref

import pytest
import torch
from harness import counting, run_program
from torch import nn

import lazyxla
import torch_xla.debug.metrics as met
from lazyxla._engine.engine import engine

pytestmark = pytest.mark.optimized


def donated():
    return met.metric_data("InputOutputAliasCount")[2][-1][1]


def test_a_copy_of_the_model_does_not_end_updates_in_place():
    model = nn.Linear(19, 19).to("xla")
    teacher, optimizer, before = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1), model.weight.cpu()
    with counting() as cost:
        for _ in range(6):
            optimizer.zero_grad()
            model(torch.ones(3, 19).to("xla")).sum().backward()
            optimizer.step()
    assert (cost.compiles, donated()) == (1, 2)
    assert torch.equal(teacher.weight.cpu(), before)


@pytest.mark.parametrize(("size", "held_later"), [(600, False), (601, True)])
def test_a_large_input_is_donated_as_the_steady_loop_allows(size, held_later):
    x = torch.zeros(size, size).to("xla")
    with counting() as cost:
        for step in range(12):
            kept = x if (step > 0) == held_later else None
            x = x + 1
            lazyxla.sync()
    assert (cost.compiles, donated()) == (2, 0 if held_later else 1)
    assert x.cpu()[0, 0] == 12 and (kept is None or kept.cpu()[0, 0] == 11)


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_programs_are_dropped_before_the_memory_maps_run_out():
    done = run_program("""
        import mmap
        def run(n):
            x = torch.ones(16, 8).to("xla")
            for bit in range(5):
                x = (x[1:].softmax(0) * 2).cumsum(1)
                x = x.sin() if n >> bit & 1 else x.cos()
            return x.sum()
        def free():
            return int(open("/proc/sys/vm/max_map_count").read()) - len(open("/proc/self/maps").readlines())
        run(0).item()
        others = [mmap.mmap(-1, 4096) for _ in range(free() - 400)]
        for n in range(1, 6):
            run(n).item()
        torch.ones(1).to("xla").neg().item()
        others += [mmap.mmap(-1, 4096) for _ in range(free() - 60)]
        pending = run(6)
        try:
            pending.item()
        except lazyxla.CompileError as error:
            others.clear()
            print("vm.max_map_count" in str(error), pending.isfinite().item())
    """)
    assert (done.returncode, done.stdout) == (0, "True True\n"), done.stderr


@pytest.mark.parametrize(
    "make",
    [torch.optim.Adam, torch.optim.AdamW, functools.partial(torch.optim.SGD, momentum=0.9, fused=True)],
    ids=["adam", "adamw", "sgd"],
)
def test_a_step_that_a_check_may_skip_copies_no_state(make):
    model = nn.Linear(512, 512).to("xla")
    optimizer = make(model.parameters(), 1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.ones(2, 512).to("xla")), torch.tensor([1, 2]).to("xla")).backward()
        optimizer.step()
    program = engine.programs.latest()[0]
    assert program.checks
    assert program.new_bytes < 1.5 * model.weight.nbytes  # The gradient.


def test_cycles_that_hold_tensors_are_collected_between_steps():
    class Cycle:
        def __init__(self, tensor):
            self.tensor, self.itself = tensor, self

    x, alive = torch.ones(3).to("xla"), weakref.WeakSet()
    for _ in range(30):
        alive.update(Cycle(x) for _ in range(300))
        y = x
        for _ in range(100):  # A graph large enough to raise the collector's threshold.
            y = y.neg()
        lazyxla.sync()
    assert len(alive) < 10 * 300

"""Buffers are reused whatever the first compile saw, and compiled programs give their memory maps back."""

import copy
import sys

import pytest
import torch
from harness import counting, run_program
from torch import nn

import lazyxla
import torch_xla.debug.metrics as met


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

import re

import pytest
import torch
import torch.nn.functional as F
from harness import matches_cpu
from torch import nn

import lazyxla
from lazyxla._backend.program import Program

# Each gets the result of a convolution, and an image that is in PyTorch's order.
BETWEEN = {
    "activations": lambda y, x: F.hardtanh(F.leaky_relu(y), -3, 6) + F.relu(y) + F.hardswish(y * 6),
    "broadcasts": lambda y, x: y * x[0, :, :1, :1] + x[0, 0, 0] - x[:, :1] * x[0, 0, 0, 0],
    "a larger rank": lambda y, x: y + torch.stack([x, x]),
    "a mask": lambda y, x: torch.where(y > x, y, x).masked_fill(x < 0, 2),
    "pads": lambda y, x: F.pad(F.pad(y, (1, -2, 0, 3), value=2), (0, 0, 1, 0, 2, 1, 0, 1)),
    "joins": lambda y, x: torch.cat([torch.cat([y, x], 1), x.new_empty(0), torch.cat([x, y], -3)], -1),
    "casts": lambda y, x: (y.double() / 3).bfloat16().float() + y.long() // 2,
    "writes": lambda y, x: y.add_(x, alpha=2).relu_(),
}


def small_integers(*shape):
    return torch.randint(-2, 3, shape).float().requires_grad_()


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_ops_that_follow_a_convolution(between):
    def derivatives(x, weight):
        z = between(F.conv2d(x, weight, padding=1), x)
        return z, torch.autograd.grad(z, (x, weight), z.detach().sign())

    matches_cpu(derivatives, small_integers(2, 8, 5, 4), small_integers(8, 8, 3, 3))


def test_a_check_still_fails():
    image = F.max_pool2d(torch.zeros(1, 8, 2, 2, dtype=torch.int64, device="xla"), 1)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        (image // image).cpu()


@pytest.mark.optimized
def test_a_block_never_returns_to_channels_first(monkeypatch):
    programs, compile_program = [], Program.compile
    monkeypatch.setattr(Program, "compile", lambda self: (compile_program(self), programs.append(self)))
    inner = nn.Conv2d(3, 24, 1), nn.BatchNorm2d(24), nn.ReLU6(), nn.ZeroPad2d(1), nn.Conv2d(24, 24, 3, groups=24)
    block = nn.Sequential(*inner, nn.GELU(), nn.MaxPool2d(3, 1, 1), nn.Conv2d(24, 2, 1)).to("xla")
    block(torch.ones(2, 3, 5, 7, device="xla")).sum().backward()
    lazyxla.sync()
    text = programs[-1]._executable.as_text()
    assert "f32[2,5,7,24]" in text and not re.search(r"f32\[2,24,[57],[79]\]", text)

"""XLA:CPU hands the elementwise ops beside a large reduction to YNNPACK, whose NaN and rounding differ."""

import pytest
import torch
import torch.nn.functional as F
from harness import matches_cpu

FUNCTIONS = {
    "bfloat16": lambda x: x.bfloat16().float(),
    "float16": lambda x: x.half().float(),
    "int8": lambda x: x.nan_to_num(0, 0, 0).mul(3).to(torch.int8).float(),
    "int32": lambda x: x.nan_to_num(0, 0, 0).mul(3).int().float(),
    "maximum": lambda x: torch.maximum(x, x * 0.5) + torch.minimum(x * 2, x),
    "maximum_with_a_number": lambda x: torch.maximum(x, x.new_ones(())),
    "clamp": lambda x: x.clamp(-1, 1),
    "clamp_min": lambda x: x.clamp_min(0),
    "hardtanh": F.hardtanh,
    "round": lambda x: (x * 2).round() + x.floor() + x.ceil(),
    **{name: getattr(torch, name) for name in ("abs", "exp", "log", "sqrt", "rsqrt", "sigmoid", "tanh", "erf", "sign")},
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_op_is_the_same_before_and_after_a_large_reduction(name):
    x = torch.randn(128, 128).mul(64).round().add(0.25).div(64) + torch.rand(128, 1).mul(4096).round() / 8192
    x[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    zeros = torch.zeros(128, 128)
    one_hot = torch.eye(128)

    def run(x, zeros, one_hot):
        after = FUNCTIONS[name](x - zeros.sum(1, keepdim=True)) * 2
        return after, (FUNCTIONS[name](x[1:].abs()) * one_hot[1:]).sum(1), FUNCTIONS[name](x * 1).sum(1).isnan()

    matches_cpu(run, x, zeros, one_hot)

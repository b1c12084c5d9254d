"""`torch.jit.trace` on the device records what it records on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from harness import matches_cpu, needs_torchscript
from torch import nn

pytestmark = [needs_torchscript, pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")]

MODULES = {
    "conv1d": lambda: nn.Conv1d(2, 3, 2, padding="same", dilation=2),
    "conv2d": lambda: nn.Sequential(nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4).eval()),
    "transposed": lambda: nn.ConvTranspose2d(2, 2, 2, stride=2, groups=2),
    "lstm": lambda: nn.LSTM(4, 3),
    "lstm cell": lambda: nn.LSTMCell(4, 3),
    "gru cell": lambda: nn.GRUCell(4, 3),
    "linear": lambda: nn.Linear(4, 3),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
}


def write_row(x):
    y = x.clone()
    y[0] = x[1]
    return y


FUNCTIONS = {
    "copy_": write_row,
    "max": lambda x: x.max() * x.min(),
    "mask": lambda x: x.masked_fill(x > 0, 0)[:, [1, 0]].to(torch.float64),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_traced_module_follows_its_input_and_trains(name):
    shape = (2, 2, 4, 4) if name in ("conv2d", "transposed", "linear") else (2, 4) if "cell" in name else (2, 2, 4)

    def run(example, x):
        torch.manual_seed(0)
        module = MODULES[name]().to(x.device)
        result = torch.jit.trace(module, example, check_trace=False)(x)
        return result, torch.autograd.grad(result[0].mean(), list(module.parameters()))

    matches_cpu(run, torch.randn(shape), torch.randn(shape))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_traced_function_follows_its_input(name):
    def run(example, x):
        return torch.jit.trace(FUNCTIONS[name], example)(x)

    matches_cpu(run, torch.randn(2, 2, 4, 4, requires_grad=True), torch.randn(2, 2, 4, 4))

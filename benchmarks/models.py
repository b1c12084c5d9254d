"""The models, optimizers and batches that are timed. Only PyTorch is imported, so any environment can load them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Workload(NamedTuple):
    #: Takes a batch and gives the loss.
    model: nn.Module
    optimizer: Callable[..., torch.optim.Optimizer]
    batch: Callable[[], tuple[Tensor, Tensor]]


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Classifier(nn.Sequential):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:  # type: ignore[override]
        return F.cross_entropy(super().forward(x).flatten(0, -2), y.flatten())


class SelectRows(nn.Sequential):
    """Keeps the rows whose first feature is positive, so that each batch has its own size."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:  # type: ignore[override]
        keep = x[:, 0] > 0
        return F.binary_cross_entropy(super().forward(x[keep]).squeeze(1), y[keep])


def _feed_forward(width: int) -> nn.Module:
    return Residual(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def _with_momentum(parameters: Any, lr: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr, momentum=0.9)


def mlp() -> Workload:
    model = Classifier(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
    return Workload(model, torch.optim.Adam, lambda: (torch.randn(128, 784), torch.randint(10, (128,))))


def deep() -> Workload:
    """Many small ops, which measures the cost of recording."""
    model = Classifier(*(_feed_forward(32) for _ in range(24)), nn.Linear(32, 10))
    return Workload(model, torch.optim.AdamW, lambda: (torch.randn(32, 32), torch.randint(10, (32,))))


def resnet() -> Workload:
    layers = [_conv(3, 16)]
    for inputs, outputs in [(16, 16), (16, 32), (32, 64)]:
        layers.append(_conv(inputs, outputs, outputs // inputs))
        layers += [Residual(_conv(outputs, outputs), _conv(outputs, outputs)) for _ in range(2)]
    model = Classifier(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return Workload(model, _with_momentum, lambda: (torch.randn(32, 3, 32, 32), torch.randint(10, (32,))))


def gpt() -> Workload:
    blocks = [nn.Sequential(Residual(nn.LayerNorm(256), Attention(256, 4)), _feed_forward(256)) for _ in range(4)]
    model = Classifier(nn.Embedding(2048, 256), *blocks, nn.LayerNorm(256), nn.Linear(256, 2048))
    return Workload(model, torch.optim.AdamW, lambda: (torch.randint(2048, (8, 128)), torch.randint(2048, (8, 128))))


def ragged() -> Workload:
    model = SelectRows(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 1), nn.Sigmoid())
    return Workload(model, torch.optim.Adam, lambda: (torch.randn(1024, 32), torch.rand(1024)))


WORKLOADS = {build.__name__: build for build in (mlp, deep, resnet, gpt, ragged)}

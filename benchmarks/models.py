"""The models, optimizers and batches that are timed. Only PyTorch is imported, so any environment can load them."""

import importlib
from collections.abc import Callable, Sequence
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


def mlp(width: int = 1024, batch: int = 128) -> Workload:
    model = Classifier(nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
    return Workload(model, torch.optim.Adam, lambda: (torch.randn(batch, 784), torch.randint(10, (batch,))))


def deep(width: int = 32, depth: int = 24, batch: int = 32) -> Workload:
    """Many small ops, which measures the cost of recording."""
    model = Classifier(*(_feed_forward(width) for _ in range(depth)), nn.Linear(width, 10))
    return Workload(model, torch.optim.AdamW, lambda: (torch.randn(batch, width), torch.randint(10, (batch,))))


def resnet(width: int = 16, side: int = 32, batch: int = 32) -> Workload:
    layers = [_conv(3, width)]
    for inputs, outputs in [(width, width), (width, 2 * width), (2 * width, 4 * width)]:
        layers.append(_conv(inputs, outputs, outputs // inputs))
        layers += [Residual(_conv(outputs, outputs), _conv(outputs, outputs)) for _ in range(2)]
    model = Classifier(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10))
    return Workload(model, _with_momentum, lambda: (torch.randn(batch, 3, side, side), torch.randint(10, (batch,))))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()

        def pointwise(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            return nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

        self.main = nn.Sequential(
            pointwise(inputs, width), nn.ReLU(), _conv(width, width, stride), pointwise(width, 4 * width)
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else pointwise(inputs, 4 * width, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.main(x) + self.shortcut(x))


def resnet50(width: int = 64, depths: Sequence[int] = (3, 4, 6, 3), side: int = 224, batch: int = 128) -> Workload:
    layers = [nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    channels = width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(Bottleneck(channels, width << stage, stride=2 if stage and not block else 1))
            channels = 4 * width << stage
    model = Classifier(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    return Workload(model, _with_momentum, lambda: (torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))))


def gpt(
    width: int = 256, depth: int = 4, words: int = 2048, length: int = 128, batch: int = 8, heads: int = 4
) -> Workload:
    blocks = [
        nn.Sequential(Residual(nn.LayerNorm(width), Attention(width, heads)), _feed_forward(width))
        for _ in range(depth)
    ]
    model = Classifier(nn.Embedding(words, width), *blocks, nn.LayerNorm(width), nn.Linear(width, words))
    shape = batch, length
    return Workload(model, torch.optim.AdamW, lambda: (torch.randint(words, shape), torch.randint(words, shape)))


def ragged() -> Workload:
    model = SelectRows(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 1), nn.Sigmoid())
    return Workload(model, torch.optim.Adam, lambda: (torch.randn(1024, 32), torch.rand(1024)))


WORKLOADS: dict[str, Callable[..., Workload]] = {each.__name__: each for each in (mlp, deep, resnet, gpt, ragged)}

#: The functions of `architectures.py`, which needs Transformers.
ARCHITECTURES = ("bert", "llama", "vit", "resnet18", "mobilenet", "convnext")

#: What each size changes. No tuning was done on the second.
SIZES: dict[str, dict[str, dict[str, int]]] = {
    "second": {
        "mlp": {"width": 600, "batch": 400},
        "deep": {"width": 72, "depth": 12, "batch": 20},
        "resnet": {"width": 24, "side": 48, "batch": 6},
        "gpt": {"width": 384, "depth": 2, "words": 5000, "length": 200, "batch": 3},
        "bert": {"width": 384, "depth": 2, "words": 5000, "length": 200, "batch": 3},
        "llama": {"width": 512, "depth": 2, "words": 4000, "length": 72, "batch": 6},
        "vit": {"width": 384, "depth": 3, "side": 224, "batch": 4},
        "resnet18": {"side": 128, "batch": 6},
        "mobilenet": {"side": 160, "batch": 4},
        "convnext": {"width": 64, "side": 128, "batch": 4},
    },
    "single": {name: {"batch": 1} for name in ("mlp", "deep", "resnet", "gpt")},
    "tiny": {"gpt": {"width": 32, "depth": 1, "words": 64, "length": 8}},
}


def build(name: str, size: str = "first") -> Workload:
    make = WORKLOADS.get(name) or getattr(importlib.import_module("benchmarks.architectures"), name)
    return make(**({} if size == "first" else SIZES[size][name]))

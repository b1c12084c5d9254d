"""Real architectures from Transformers' configs, with random weights. Dropout is off, so that losses compare."""

import torch
import transformers
from torch import Tensor, nn

from benchmarks.models import Workload

_CLASSES = 100


class Loss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.model(x, labels=y).loss


def _on_text(model: nn.Module, words: int, batch: int, length: int) -> Workload:
    shape = batch, length
    return Workload(Loss(model), torch.optim.AdamW, lambda: (torch.randint(words, shape), torch.randint(words, shape)))


def _on_images(model: nn.Module, batch: int, side: int) -> Workload:
    shape = batch, 3, side, side
    return Workload(Loss(model), torch.optim.AdamW, lambda: (torch.randn(shape), torch.randint(_CLASSES, (batch,))))


def _transformer(width: int, depth: int) -> dict[str, int]:
    heads = width // 64
    return {
        "hidden_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "intermediate_size": 4 * width,
    }


def bert(width: int = 256, depth: int = 4, words: int = 8192, length: int = 128, batch: int = 8) -> Workload:
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=words, **_transformer(width, depth), **dropout)
    return _on_text(transformers.BertForMaskedLM(config), words, batch, length)


def llama(width: int = 256, depth: int = 4, words: int = 8192, length: int = 128, batch: int = 8) -> Workload:
    shared_heads = {"num_key_value_heads": width // 128}
    config = transformers.LlamaConfig(vocab_size=words, use_cache=False, **_transformer(width, depth), **shared_heads)
    return _on_text(transformers.LlamaForCausalLM(config), words, batch, length)


def vit(width: int = 192, depth: int = 6, side: int = 128, batch: int = 16) -> Workload:
    config = transformers.ViTConfig(image_size=side, num_labels=_CLASSES, **_transformer(width, depth))
    return _on_images(transformers.ViTForImageClassification(config), batch, side)


def resnet18(side: int = 64, batch: int = 16) -> Workload:
    stages = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    config = transformers.ResNetConfig(num_labels=_CLASSES, **stages)
    return _on_images(transformers.ResNetForImageClassification(config), batch, side)


def mobilenet(side: int = 96, batch: int = 16) -> Workload:
    config = transformers.MobileNetV2Config(num_labels=_CLASSES, classifier_dropout_prob=0.0)
    return _on_images(transformers.MobileNetV2ForImageClassification(config), batch, side)


def convnext(width: int = 40, side: int = 96, batch: int = 16) -> Workload:
    stages = {"depths": [2, 2, 6, 2], "hidden_sizes": [width, 2 * width, 4 * width, 8 * width]}
    config = transformers.ConvNextConfig(num_labels=_CLASSES, **stages)
    return _on_images(transformers.ConvNextForImageClassification(config), batch, side)

"""Small Transformers models, exported with dynamic sizes."""

import pytest
import torch
import transformers
from harness import slow
from torch.export import Dim, export

import lazyxla

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TEXT = SMALL | {"vocab_size": 20, "max_position_embeddings": 32, "use_cache": False}


def text(batch, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return {"input_ids": torch.randint(20, (batch, length)), "attention_mask": mask.long()}


def images(batch, size):
    return {"pixel_values": torch.randn(batch, 3, size, size + 2)}


@pytest.mark.parametrize(
    ("kind", "options", "inputs", "dims", "sizes"),
    [
        slow("bert", TEXT, text, [0, 1], [(3, 5), (1, 9)]),
        ("gpt2", TEXT, text, [0, 1], [(3, 5), (4, 32)]),
        slow("llama", TEXT | {"num_key_value_heads": 1}, text, [0, 1], [(3, 5), (2, 9)]),
        slow("vit", SMALL | {"image_size": (8, 10), "patch_size": 2}, images, [0], [(3, 8), (1, 8)]),
        slow(
            "resnet",
            {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 1]},
            images,
            [0, 2, 3],
            [(3, 32), (1, 45)],
        ),
    ],
    ids=["bert", "gpt2", "llama", "vit", "resnet"],
)
def test_a_model_takes_other_sizes(kind, options, inputs, dims, sizes, request):
    if kind == "resnet" and torch.__version__ < "2.12":
        request.applymarker(pytest.mark.xfail(reason="this torch.export assumes that a size keeps its parity"))
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options)).eval()
    example = inputs(*sizes[0])
    shapes = {name: dict.fromkeys(dims, Dim.DYNAMIC) for name in example}
    exported = lazyxla.export.to_stablehlo(export(model, (), example, dynamic_shapes=shapes), ["cpu", "cuda", "tpu"])
    for other in sizes[1:]:
        given = inputs(*other)
        torch.testing.assert_close(exported(**given), model(**given))

"""Exported programs as StableHLO."""

import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export

import lazyxla
from torch_xla import stablehlo


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, tokens, *, scale, flag=True):
        h = self.layer(self.embed(tokens))
        return {"first": h[:, 0] * scale, "rest": (h[:, 1:].mean((1, 2)), tokens.shape[1])}


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    model, options = Encoder().eval(), {"scale": torch.tensor(2.0), "flag": True}
    shapes = {"tokens": {0: Dim("batch"), 1: Dim("length", min=3, max=64)}, "scale": None, "flag": None}
    program = export(model, (torch.randint(20, (3, 5)),), options, dynamic_shapes=shapes)
    return model, options, stablehlo.exported_program_to_stablehlo(program)


def test_dynamic_dimensions_stay_dynamic(encoder):
    model, options, exported = encoder
    assert "tensor<?x?xi64>" in exported.get_stablehlo_text() and exported.get_stablehlo_bytecode()[:4] == b"ML\xefR"
    for shape in (1, 3), (4, 9):
        tokens = torch.randint(20, shape)
        torch.testing.assert_close(exported(tokens, **options), model(tokens, **options))


def test_bad_calls_raise(encoder):
    _, options, exported = encoder
    tokens = torch.zeros(2, 4, dtype=torch.int64)
    with pytest.raises(IndexError, match="embedding"):
        exported(tokens + 20, **options)
    with pytest.raises(ValueError, match="exported as True"):
        exported(tokens, **options | {"flag": False})
    with pytest.raises(TypeError, match="keys"):
        exported(tokens)
    with pytest.raises(ValueError, match="64"):
        exported(tokens.repeat(1, 20), **options)


def test_a_saved_export_runs_in_a_fresh_process_without_the_model(encoder, tmp_path):
    model, options, exported = encoder
    exported.save(tmp_path)
    program = f"""
import torch; from torch_xla.stablehlo import StableHLOGraphModule
result = StableHLOGraphModule.load({str(tmp_path)!r})(torch.ones(2, 7).long(), scale=torch.tensor(2.0), flag=True)
print(result["first"].tolist())"""
    got = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path))
    torch.testing.assert_close(torch.tensor(got), model(torch.ones(2, 7).long(), **options)["first"])


@pytest.mark.parametrize("pattern", ["export.json", "program-*", "weights-*"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data.replace(b"a", b"b"), lambda data: b""])
def test_a_damaged_file_is_named(encoder, tmp_path, pattern, damage):
    encoder[2].save(tmp_path)
    (file,) = tmp_path.glob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(lazyxla.ExportError, match=f"{file.name} is damaged"):
        lazyxla.export.load(tmp_path)


def test_a_later_format_is_refused(encoder, tmp_path):
    encoder[2].save(tmp_path)
    (tmp_path / "export.json").write_text('{"format": 2}')
    with pytest.raises(lazyxla.ExportError, match="format 2"):
        lazyxla.export.load(tmp_path)


def test_a_convolutional_network_takes_any_batch_and_updates_its_buffers():
    parts = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    for model in nn.Sequential(*parts).train(), nn.Sequential(*parts).eval():
        program = export(model, (torch.randn(2, 2, 8, 8),), dynamic_shapes=({0: Dim("batch")},))
        exported, x = lazyxla.export.to_stablehlo(program, ["cpu", "cuda", "tpu"]), torch.randn(5, 2, 8, 8)
        torch.testing.assert_close(exported(x), model(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cond(x.sum() > 0, torch.sin, lambda x: x * 2, (x,)),
        lambda x: (x > 0).nonzero(),
        lambda x: x * x[0, 0].item(),
        lambda x: x.index_put((x == x.amax(1, True),), torch.arange(4.0), accumulate=True),
        lambda x: x.index_put((x[:, 0] > 0,), x[0]),
        lambda x: x.as_strided((2, 2), (4, 1)).mul_(2) + x[1:].as_strided((2, 2), (4, 1)),
        lambda x: x.mul_(2)[-2:, ::2].t().flatten(),
    ],
)
def test_data_dependence_and_writes(function):
    exported = lazyxla.export.to_stablehlo(export(Call(function), (torch.randn(4, 3),)))
    for x in torch.randn(3, 4, 3):
        ours = x.clone()
        torch.testing.assert_close((exported(ours), ours), (function(x), x))


def dynamic(function, *shape):
    shapes = (dict.fromkeys(range(len(shape)), Dim.AUTO),)
    return lazyxla.export.to_stablehlo(export(Call(function), (torch.randn(shape),), dynamic_shapes=shapes))


@pytest.mark.parametrize(
    ("function", "example", "bad", "error"),
    [
        (lambda x: x[1], (3,), (1,), IndexError),
        (lambda x: x[:2], (3,), (1,), ValueError),
        (lambda x: x.squeeze(0), (3,), (1,), ValueError),
        (lambda x: x + 1 if x.shape[0] % 2 else x - 1, (3,), (4,), ValueError),
        (lambda x: F.interpolate(x[None, None], scale_factor=0.29), (20,), (100,), ValueError),
        (lambda x: x.index_put((x > 9,), x), (3,), (3,), RuntimeError),
        pytest.param(
            *(lambda x: torch.linalg.inv(x * 0), (3, 3), (3, 3), torch.linalg.LinAlgError),
            marks=pytest.mark.xfail(torch.__version__ < "2.12", reason="this torch.export drops the check"),
        ),
    ],
)
def test_what_tracing_assumed_is_checked(function, example, bad, error):
    exported = dynamic(function, *example)
    with pytest.raises(error):
        exported(torch.randn(bad))


@pytest.mark.xfail(torch.__version__ < "2.12", reason="this torch.export assumes that the height is even")
def test_spatial_sizes_stay_dynamic():
    kernel = torch.randn(2, 2, 3, 3) / 4

    def resized(x):
        x = x.expand(1, 2, -1, -1)
        return (
            F.interpolate(x, (5, 9), mode="bicubic", align_corners=True),
            F.interpolate(x, scale_factor=0.6, mode="nearest-exact"),
            F.interpolate(x, (3, 9), mode="bilinear", antialias=True),
            F.adaptive_max_pool2d(x, 3, return_indices=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.conv_transpose2d(F.conv2d(F.conv2d(x, kernel, None, 2, 1), kernel, None, 2, 1), kernel, None, 2, 1, 1),
        )

    exported = dynamic(resized, 12, 14)
    for x in torch.randn(17, 9), torch.randn(10, 23):
        torch.testing.assert_close(exported(x), resized(x))


def test_an_export_for_a_tpu_refuses_what_that_lacks():
    program = export(Call(lambda x: x * x), (torch.ones(2, dtype=torch.complex128),))
    lazyxla.export.to_stablehlo(program, ["cuda"])
    with pytest.raises(lazyxla.ExportError, match=r"aten::mul.*a TPU has no complex128"):
        lazyxla.export.to_stablehlo(program, ["tpu"])


def test_an_op_without_a_lowering_is_refused_by_name():
    with pytest.raises(lazyxla.ExportError, match="linalg_ldl_factor_ex"):
        lazyxla.export.to_stablehlo(export(Call(torch.linalg.ldl_factor_ex), (torch.eye(3),)))

"""Every core ATen op exports and gives the CPU's result, with fixed sizes and with dynamic ones."""

from types import SimpleNamespace

import pytest
import torch
from harness import slow
from torch.export import Dim, export

import lazyxla
from lazyxla import _torch_private

aten = torch.ops.aten
EXAMPLE, OTHER, SMALLEST = (3, 5, 8, 10), (4, 7, 11, 9), (1, 4, 6, 7)


def inputs(batch, length, height, width):
    x, y = torch.randn(2, batch, length)
    return {
        "x": x.clone(),
        "y": y.clone(),
        "unit": torch.rand(batch, length) * 0.9 + 0.05,
        "index": torch.randint(4, (batch, length)),
        "rows": torch.randn(batch, length, 4),
        "image": torch.randn(batch, 4, height, width),
        "volume": torch.randn(batch, 2, 4, height, width),
        "table": torch.randn(4, 4),
        "kernel": torch.randn(4, 2, 3, 3),
    }


def dynamic_shapes():
    batch, length, height, width = Dim("batch"), Dim("length", min=4), Dim("height", min=6), Dim("width", min=7)
    shapes = {name: {0: batch, 1: length} for name in ("x", "y", "unit", "index", "rows")}
    spatial = {"image": {0: batch, 2: height, 3: width}, "volume": {0: batch, 3: height, 4: width}}
    return shapes | spatial | {"table": None, "kernel": None}


# A family maps the names of some ops to arguments that suit them all. A dict among those holds the keywords.


def pointwise(t):
    return {
        "abs asinh atan ceil cos cosh elu erf exp expm1 floor gelu hardtanh isinf isnan leaky_relu neg relu": [t.x],
        "round sigmoid sign sin sinh tanh trunc": [t.x],
        "acos asin atanh log log10 log1p log2 reciprocal rsqrt sqrt tan": [t.unit],
        "acosh": [t.unit + 1],
        "add.Tensor atan2 div.Tensor fmod.Tensor maximum minimum mul.Tensor remainder.Tensor sub.Tensor": [t.x, t.y],
        "add.Scalar div.Scalar fill.Scalar fmod.Scalar mul.Scalar pow.Tensor_Scalar remainder.Scalar": [t.x, 3],
        "sub.Scalar": [t.x, t.x.shape[0]],
        "atan2.out": [t.x, t.y, {"out": torch.empty_like(t.x)}],
        "bitwise_not logical_not": [t.index],
        "bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar": [t.index, 1],
        "bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor": [t.index, t.index[0]],
        "logical_and logical_or logical_xor": [t.index, t.x > 0],
        "eq.Scalar ge.Scalar gt.Scalar le.Scalar lt.Scalar ne.Scalar": [t.index, 1],
        "eq.Tensor ge.Tensor gt.Tensor le.Tensor lt.Tensor ne.Tensor": [t.index, t.index[:, :1]],
        "div.Scalar_mode": [t.index, -2, {"rounding_mode": "floor"}],
        "div.Tensor_mode": [t.x, t.y, {"rounding_mode": "trunc"}],
        "clamp": [t.x, -0.5, 0.5],
        "clamp.Tensor": [t.x, t.y, t.unit],
        "pow.Scalar": [2, t.x],
        "pow.Tensor_Tensor": [t.unit, t.x],
        "where.self": [t.x > 0, t.x, t.index],
        "_to_copy": [t.x * 3, {"dtype": torch.int32}],
    }


def views_and_factories(t):
    batch, length = t.x.shape
    return {
        "alias clone diagonal sym_numel sym_storage_offset sym_is_contiguous": [t.x],
        "sym_size.int sym_stride.int unsqueeze": [t.x, 0],
        "_local_scalar_dense": [t.index[0, 0]],
        "as_strided": [t.x[:, 1:], [batch, length - 1, 2], [length, 1, 1], 0],
        "cat": [[t.x, t.index]],
        "copy": [t.x, t.index[0]],
        "expand": [t.x[:, None], [-1, length, -1]],
        "flip permute": [t.x, [1, 0]],
        "repeat": [t.x, [batch, 2, 1]],
        "resize_": [t.table.clone(), [3]],
        "select.int": [t.x, 0, -1],
        "select_scatter": [t.x, t.y[0], 0, -1],
        "slice.Tensor": [t.x, 1, -3, None, 2],
        "slice_scatter": [t.x, t.y[:, 1::2], 1, 1, None, 2],
        "split_with_sizes": [t.x, [1, length - 1], -1],
        "squeeze.dim": [t.x[None], 0],
        "squeeze.dims": [t.x[None], [0]],
        "view": [t.rows, [-1, 2]],
        "constant_pad_nd": [t.x, [-1, 2, 1, batch], 3],
        "arange.start_step": [batch, batch + length, 2],
        "full": [[batch, 2], length],
        "full_like": [t.x, 2],
        "scalar_tensor": [batch],
    }


def reductions(t):
    holes = torch.where(t.unit > 0.9, torch.nan, t.x)
    return {
        "amax amin any.dims mean.dim sum.dim_IntList var.dim": [holes, [1]],
        "_log_softmax _softmax": [t.x, 1, False],
        "any argmax argmin mean prod": [t.x],
        "any.dim cumsum max.dim min.dim prod.dim_int": [holes, 0],
        "var.correction": [t.rows, [0, 1], {"correction": 2}],
        "sort": [t.x],
        "topk": [t.x, 3],
        "addmm": [t.table[0], t.rows[:, 0], t.table, {"beta": 2}],
        "bmm": [t.rows, t.rows.mT],
        "mm": [t.x.T, t.y],
        "_cdist_forward": [t.rows, t.rows[:, 1:] + 1, 2.0, None],
        "_pdist_forward": [t.x.T.contiguous(), 3.0],
        "_fft_r2c": [t.rows, [2], 1, True],
        "_fft_c2r": [torch.fft.rfft(t.rows), [2], 2, 4],
    }


def indexing(t):
    batch, length = t.x.shape
    return {
        "embedding": [t.table, t.index],
        "embedding_dense_backward": [t.rows, t.index, 4, 1, True],
        "_embedding_bag": [t.table, t.index.flatten(), torch.arange(batch) * length, False, 2],
        "gather": [t.x, 1, t.index],
        "index.Tensor": [t.rows, [None, t.index - 2, t.index]],
        "index_put": [t.x, [t.index % batch, t.index], t.y, True],
        "index_select": [t.x, 1, t.index[:, 0]],
        "masked_scatter": [t.x, t.x > 0, t.y],
        "nonzero": [t.index],
        "scatter.src scatter_add": [t.x, 1, t.index, t.y],
        "scatter.value": [t.x, 1, t.index, 2],
        "scatter_reduce.two": [t.x, 1, t.index, t.y, "mean", {"include_self": False}],
    }


def normalization(t):
    weight, bias, mean, variance = t.table[0], t.table[1], t.table[2].clone(), t.table[3].abs()
    sizes = [t.image.shape[0], 4, t.image.shape[2] * t.image.shape[3], 2]
    groups, layers = (
        aten.native_group_norm(t.image, weight, bias, *sizes, 0.1),
        aten.native_layer_norm(t.rows, [4], weight, bias, 0.1),
    )
    return {
        "_native_batch_norm_legit": [t.image, weight, bias, mean.clone(), variance.clone(), True, 0.1, 0.1],
        "_native_batch_norm_legit.no_stats": [t.image, weight, None, True, 0.1, 0.1],
        "_native_batch_norm_legit_no_training": [t.image, weight, bias, mean, variance, 0.1, 0.1],
        "native_group_norm": [t.image, weight, bias, *sizes, 0.1],
        "native_group_norm_backward": [t.image.cos(), t.image, *groups[1:], weight, *sizes, [True] * 3],
        "native_layer_norm": [t.x, t.x.shape[1:], t.y[0], None, 0.1],
        "native_layer_norm_backward": [t.rows.cos(), t.rows, [4], *layers[1:], weight, bias, [True] * 3],
    }


def windows(t):
    line, (batch, _, height, width) = t.image[:, :, 0], t.image.shape
    convolution, pooling = [[2, 1], [1, 0], [1, 2], False, [0, 0], 2], [[3, 2], [2, 2], [1, 0]]
    maxima, places = aten.max_pool2d_with_indices(t.image, *pooling)
    convolved = aten.convolution(t.image, t.kernel, None, *convolution)
    return {
        "convolution": [t.image, t.kernel, t.table[0], *convolution],
        "convolution_backward": [convolved / 8, t.image, t.kernel, [4], *convolution, [True] * 3],
        "avg_pool1d": [line, [3], [2], [1], False, False],
        "avg_pool2d max_pool2d_with_indices": [t.image, *pooling],
        "avg_pool3d max_pool3d_with_indices": [t.volume, [2, 3, 2]],
        "avg_pool2d_backward": [maxima, t.image, *pooling, False, False, None],
        "max_pool2d_with_indices_backward": [maxima, t.image, *pooling, [1, 1], False, places],
        "adaptive_avg_pool1d": [line, [3]],
        "_adaptive_avg_pool2d": [t.image, [3, 4]],
        "_adaptive_avg_pool3d": [t.volume, [3, 1, width + 2]],
        "_adaptive_avg_pool2d_backward": [t.image[..., :3, :4], t.image],
        "col2im": [t.image[..., 1:, 1:].reshape(batch, 4, -1), [height, width], [2, 2], [1, 1], [0, 0], [1, 1]],
        "reflection_pad1d": [line, [2, 1]],
        "reflection_pad2d replication_pad2d": [t.image, [2, -1, 0, 3]],
        "reflection_pad3d replication_pad3d": [t.volume, [1, 2, 3, 0, 1, 1]],
        "grid_sampler_2d": [t.image, t.rows.unflatten(2, (2, 2)), 0, 2, False],
        "upsample_bilinear2d.vec": [t.image, [5, 2 * height], False, None],
        "upsample_nearest2d.vec": [t.image, None, [2.0, 1.5]],
    }


def unspecified(t):
    return {
        "empty.memory_format rand randn": [t.x.shape],
        "empty_strided": [t.x.shape, [1, t.x.shape[0]]],
        "native_dropout": [t.x, 0.5, True],
        "randperm": [t.x.shape[1]],
    }


FAMILIES = [pointwise, views_and_factories, reductions, indexing, normalization, windows, unspecified]


class Calls(torch.nn.Module):
    def __init__(self, family):
        super().__init__()
        self.family = family

    def forward(self, tensors):
        results = {}
        for names, args in self.family(SimpleNamespace(**tensors)).items():
            kwargs = args.pop() if isinstance(args[-1], dict) else {}
            results |= {name: _torch_private.find_op(f"aten::{name}")(*args, **kwargs) for name in names.split()}
        return results


def test_every_core_op_has_a_case():
    names = [name for name in _torch_private.all_op_names() if name.startswith("aten::")]
    core = {name.removeprefix("aten::") for name in names if torch.Tag.core in _torch_private.find_op(name).tags}
    tensors = SimpleNamespace(**inputs(*EXAMPLE))
    assert core <= {name for family in FAMILIES for names in family(tensors) for name in names.split()}


@pytest.mark.parametrize("is_dynamic", [slow(False), True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("family", FAMILIES)
def test_core_ops(family, is_dynamic, request):
    if torch.__version__ < "2.12" and request.node.name.endswith("[windows-dynamic]"):
        request.applymarker(pytest.mark.xfail(reason="this torch.export assumes that a size is even"))
    model, shapes = Calls(family), (dynamic_shapes(),) if is_dynamic else None
    program = export(
        model, (inputs(*EXAMPLE),), dynamic_shapes=shapes, prefer_deferred_runtime_asserts_over_guards=True
    )
    exported = lazyxla.export.to_stablehlo(program, ["cpu", "cuda", "tpu"])
    others = [OTHER] if family in (pointwise, normalization, windows) else [OTHER, SMALLEST]
    for sizes in others if is_dynamic else [EXAMPLE]:
        tensors = inputs(*sizes)
        got, want = exported(tensors), model(tensors)
        if family is unspecified:
            kept = got["native_dropout"][1]
            torch.testing.assert_close(got["native_dropout"][0], tensors["x"] * kept * 2)
            assert got["randperm"].sort().values.tolist() == list(range(sizes[1]))
            got, want = _torch_private.tree_map_only(torch.Tensor, torch.zeros_like, (got, want))
        torch.testing.assert_close(got, want, equal_nan=True)

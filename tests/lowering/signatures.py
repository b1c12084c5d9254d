"""A real signature for every lowering, found by recording a call to it. Nothing is run."""

import re
from unittest import mock

import jax.numpy as jnp
import torch
import torch.nn.functional as F

import lazyxla
from lazyxla import _torch_private
from lazyxla._engine.engine import engine
from lazyxla._frontend.kernels import own_attention
from lazyxla._ir.op import Spec, intern
from lazyxla._lowering.placement import Placement
from lazyxla._lowering.rank_groups import Group
from lazyxla._lowering.registry import LOWERINGS


class Ones:
    """Stands for a tensor. By default it is float32, and has the op's rank with 2 for each size."""

    def __init__(self, *shape, dtype=None):
        self.shape, self.dtype = shape, dtype

    def make(self, rank, dtype):
        shape = () if self.shape == ((),) else self.shape or (2,) * rank
        return torch.ones(shape, dtype=self.dtype or dtype, device="xla")


NUMBER, VECTOR, MATRIX, INDICES = Ones(()), Ones(2), Ones(2, 2), Ones(dtype=torch.int64)
POSITIONS, PIVOTS = Ones(2, dtype=torch.int64), Ones(2, dtype=torch.int32)
_BY_TYPE = {"Tensor": Ones(), "List[Tensor]": [Ones()], "List[Optional[Tensor]]": [POSITIONS], "List[bool]": [True] * 3}
_BY_TYPE |= {"number": 2, "List[number]": [2], "float": 0.5, "int": 2, "bool": False, "str": "sum"}

#: For the ops whose names match, what differs from the above: arguments by name, and the `rank` and `type` of tensors.
_EXCEPTIONS = {
    "": {"dim index": 0, "low from reduction normalization interpolation_mode padding_mode groups": 1, "to": 3},
    "bitwise|shift|gcd|lcm": {"type": torch.int64},
    "range|space": {"start": 0, "end": 4},
    r"space\.Tensor": {"start": NUMBER},
    r"space\..*Tensor$": {"end": NUMBER},
    "mask|where": {"mask condition": Ones(dtype=torch.bool)},
    "_fill.*Tensor|fill_.Tensor|_foreach_(add|mul|div).Tensor": {"value other": NUMBER},
    "^(gather|take|put|scatter)": {"index": INDICES},
    r"^scatter\.": {"reduce": "add"},
    "^index_": {"index": POSITIONS, "reduce": "prod"},
    "^(v?dot|histogram.bins)": {"rank": 1},
    "^(mv|addmv|addr)$": {"vec vec1 vec2": VECTOR},
    "addmv": {"self": VECTOR},
    "bmm": {"rank": 3},
    "addbmm": {"self": MATRIX},
    "_int_mm": {"type": torch.int8},
    "_trilinear": {"expand1 expand2 expand3": [], "sumdim": [0]},
    "assert|_amp_update": {"rank": 0, "growth_tracker": Ones((), dtype=torch.int32)},
    "_amp_foreach": {"found_inf inv_scale": NUMBER},
    "^glu_": {"grad_output glu": Ones(1, 2)},
    "softmax_backward|dim_dtype": {"input_dtype dtype": torch.float32},
    "_norm": {"running_mean running_var save_mean save_invstd save_var": VECTOR, "training train update": True},
    "batch_norm": {"weight bias": VECTOR},
    "layer_norm": {"normalized_shape": [2], "mean rstd": Ones(2, 1), "weight bias": VECTOR},
    "group_norm": {"HxW": 1, "weight bias": VECTOR},
    "_weight_norm": {"g saved_g saved_norms": Ones(2, 1)},
    "flash": {"rank": 4, "logsumexp": Ones(2, 2, 2), "dropout_p": 0.0},
    "multi_head|encoder_layer": {
        "query key value src": Ones(2, 2, 2),
        "qkv_weight": Ones(6, 2),
        "qkv_bias": Ones(6),
        "proj_bias norm_weight_1 norm_bias_1 norm_weight_2 norm_bias_2 ffn_bias_1 ffn_bias_2": VECTOR,
    },
    "convolution": {"rank": 4, "weight": Ones(2, 2, 1, 1), "padding output_padding": [0, 0], "bias_sizes": [2]},
    "_cdist|_pdist": {"p": 3.0},
    "embedding": {"indices offsets offset2bag bag_size maximum_indices": POSITIONS, "mode": 0},
    "_fft_c": {"type": torch.complex64},
    "grid_sampler_3d": {"grid": Ones(2, 2, 2, 2, 3)},
    "grid_sampler": {"output_mask": [True] * 2},
    "affine_grid": {"theta": Ones(2, 2, 3), "size": [2] * 4},
    r"bucketize|searchsorted\.Scalar": {"boundaries sorted_sequence": VECTOR},
    "from_bin_tensors": {"bins": [VECTOR] * 2},
    "from_bin_cts|bin_edges": {"bins": [2, 2]},
    "householder|ormqr": {"tau input2": VECTOR},
    "lu_solve|lu_unpack": {"pivots LU_pivots": PIVOTS},
    "linalg_cross": {"self other": Ones(3)},
    "loss_backward|entropy_backward|loss2d_backward": {"grad_output total_weight": NUMBER},
    "nll_loss|multi_margin": {"target": POSITIONS},
    "nll_loss2d": {"target": Ones(2, 2, 2, dtype=torch.int64)},
    "multilabel": {"target": INDICES},
    "_fused_(adam|sgd|adagrad)": {"state_steps": [NUMBER], "max_exp_avg_sqs": []},
    "tensor_lr": {"lr": NUMBER},
    "_pad1d": {"padding": [1, -1]},
    "_pad2d": {"padding": [1, -1] * 2},
    "_pad3d": {"padding": [1, -1] * 3},
    "pool": {"indices": INDICES, "padding": [0]},
    "unpool3d": {"padding": [0] * 3},
    "fractional_max_pool2d": {"random_samples": Ones(2, 2, 2)},
    "fractional_max_pool3d": {"random_samples": Ones(2, 2, 3), "self": Ones(2, 2, 3, 3, 3)},
    "lstm_cell": {"input_gates hidden_gates workspace": Ones(2, 8), "grad_hy": MATRIX},
    "gru_cell": {"input_gates hidden_gates": Ones(2, 6)},
    "^(roll|flip)$": {"shifts dims": [1]},
    "pixel_|im2col": {"self": Ones(2, 4, 2, 2), "padding": [0, 0]},
    "channel_shuffle": {"rank": 3},
    "col2im": {"self": Ones(2, 2, 4), "padding": [0, 0]},
    "slice_backward": {"start": 0, "step": 1},
    "select_(scatter|backward)|diagonal_(scatter|backward)": {"src grad_output": VECTOR, "offset dim1": 0, "dim2": 1},
    "unfold_backward": {"input_sizes": [4]},
    "_is_..._true": {"type": torch.bool},
    "clamp$": {"min": 0},
    "clamp.Tensor": {"min": Ones()},
    "mvlgamma": {"p": 1},
}
#: Their arguments must agree in value, so a program below reaches them.
_BY_PROGRAM = "ctc_loss|segment_reduce|gru_cell_backward|pdist_backward"


def _guess(argument, spatial, rank):
    kind = re.sub(r"^Optional\[(.*)\]$", r"\1", str(argument.type))
    if kind == "List[int]":
        lists = {"dim": [0], "input_size": [2] * rank} | dict.fromkeys(
            ("kernel_size", "stride", "dilation"), [1] * spatial
        )
        return lists.get(argument.name, [2] * spatial)
    return None if "Optional" in str(argument.type)[:8] and argument.name != "generator" else _BY_TYPE.get(kind)


def _call(name):
    op, name = _torch_private.find_op(name), name.removeprefix("aten::")
    given = {}
    for pattern, values in _EXCEPTIONS.items():
        if re.search(pattern, name):
            given |= {key: value for keys, value in values.items() for key in keys.split()}
    spatial = re.search(r"([123])d", name)
    rank = given.get("rank", int(spatial[1]) + 2 if spatial else 2)
    arguments = {}
    for argument in _torch_private.schema(op).arguments:
        if argument.name == "device":
            arguments["device"] = torch.device("xla")
        elif not argument.has_default_value() or (argument.name in given and argument.default_value is None):
            value = given.get(argument.name, _guess(argument, int(spatial[1]) if spatial else 2, rank))
            arguments[argument.name] = [value] if value == 0 and "List[int]" in str(argument.type) else value
    op(**_torch_private.tree_map_only(Ones, lambda x: x.make(rank, given.get("type", torch.float32)), arguments))


def _with_gradients(function, *shapes):
    inputs = [torch.ones(shape, device="xla", requires_grad=True) for shape in shapes]
    _torch_private.tree_leaves(function(*inputs))[0].sum().backward()


def _programs():
    _with_gradients(lambda x: torch.pdist(x, 3), (4, 3))
    x, lengths = torch.ones(4, 3, device="xla"), torch.ones(4, dtype=torch.int64, device="xla")
    _with_gradients(lambda x: F.ctc_loss(x, lengths[:, None], lengths, lengths), (3, 4, 2))
    _with_gradients(lambda x: torch.segment_reduce(x, "max", lengths=lengths), (4,))
    _with_gradients(torch.nn.LSTM(3, 2).to("xla"), (4, 3))
    _with_gradients(torch.ops.aten._thnn_fused_gru_cell, (2, 6), (2, 6), (2, 2))
    torch.repeat_interleave(lengths, output_size=4)
    _with_gradients(lambda x, w: torch._grouped_mm(x, w.mT, lengths.int()).sin(), (8, 4), (4, 4, 4))

    _with_gradients(lambda *qkv: own_attention.attend(*qkv, 0.5, False, 0.3), *[(2, 2, 4, 4)] * 4)

    # The engine's own.
    _with_gradients(lambda x: lazyxla.scan(lambda total, row: (total * row, total), x[0], x), (4, 3))
    lazyxla.while_loop(lambda x: x.sum() < 9, lambda x: (x * 2,), (x,))
    torch.ops.higher_order.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    lazyxla.assume_pure(torch.sin)(x)
    lazyxla.call_jax(jnp.sin, (x,))
    lazyxla.optimization_barrier_([x])
    x[1:, ::2] = x.view(torch.int32)[1:, ::2].double()
    x.cfloat().conj() + torch.empty(3, device="xla")
    rows = lazyxla.bounded(torch.ones(3, 4), 0, 5)
    square = rows @ rows.T
    square.flatten()[1:].mul_(2)
    rows[:, 1:][: rows.shape[0] - 1].add_(1)
    rows + lazyxla.bounded(torch.ones(3, 4), 0, 6)
    with lazyxla.dynamic_shapes():
        x.nonzero().amax(0)
    square.sum() + rows[lengths].sum() + rows[2] + torch.cat([rows, rows]).mean(0) + rows.amax(0)


def _platform_forms():
    """Calls that are large and irregular enough to tell apart the forms that lowerings have for each platform."""
    image, index = (2, 4, 7, 6), torch.zeros(5, 3, dtype=torch.int64, device="xla")
    _with_gradients(lambda x, w: F.conv2d(x, w, None, (2, 1), (1, 0), (1, 2), 2), image, (6, 2, 3, 2))
    _with_gradients(lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, 4), image, (4, 2, 3, 3))
    _with_gradients(lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), image)
    _with_gradients(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), image, image, image)
    _with_gradients(lambda x, y: torch.cdist(x, y, 3), (2, 5, 3), (4, 3))
    _with_gradients(F.linear, (2, 5, 3), (40, 3))
    for reduce in torch.max, torch.min, torch.sort, torch.median, torch.mode:
        _with_gradients(lambda x, reduce=reduce: reduce(x, 1), (9, 33))
    _with_gradients(lambda x, y: x.scatter(0, index, y), (4, 3), (5, 3))
    _with_gradients(lambda x, y: x.index_put((index, index[0]), y), (4, 3, 2), (5, 3, 2))


def _of_several_devices():
    """Recording these would take other processes or devices, so they are written as their recorders write them."""
    token, row, rows = Spec((), torch.int64), Spec((4,), torch.float32), Spec((2, 4), torch.float32)
    group = Group(0, 2, (0, 1), (0, 1))
    for kind, options, before, after in [
        ("all_gather", (), row, rows),
        ("all_reduce", ("sum",), row, row),
        ("reduce_scatter", ("sum",), rows, row),
        ("all_to_all", (), rows, rows),
        ("broadcast", (1,), row, row),
        ("permute", (((0, 1), (1, 0)),), row, row),
    ]:
        yield intern("xla::collective", (token, before, (), None, kind, options, group, kind), (after, token, token))
    yield intern("xla::received", (row, token, row), (row,))
    yield intern("xla::shard", (rows, Placement((0, 1), (2,), ((0,), ()))), (rows,))


def record():
    """The ops, by the name of their lowering, and what went wrong in each call that recorded none."""
    image = Spec((2, 8, 3), torch.float32)
    by_a_pass = intern("xla::channels_last", ("aten::sigmoid", True, image), (image,))
    ops, errors = dict.fromkeys([*_of_several_devices(), by_a_pass]), {}

    def noting(method):
        return lambda op, inputs: ops.setdefault(op) or method(op, inputs)

    with mock.patch.multiple(engine, record=noting(engine.record), record_all=noting(engine.record_all)):
        _programs()
        _platform_forms()
        for name in LOWERINGS:
            if name.startswith("aten::") and not re.search(_BY_PROGRAM, name):
                try:
                    with torch.inference_mode():
                        _call(name)
                except Exception as error:
                    errors[name] = error
    engine.tape.take_assertions(0)
    return [op for op in ops if op.name in LOWERINGS], errors

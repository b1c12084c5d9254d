"""What calls return and raise is the same whether PyTorch's CPU kernel is asked or, for large tensors, its meta one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import late_compiles, matches_cpu
from torch import nn

from lazyxla._frontend import inference


@pytest.fixture
def all_large(monkeypatch):
    """Plans are remembered by signature, so each test that uses this has shapes of its own."""
    monkeypatch.setattr(inference, "MAX_ELEMENTS_TO_RUN", 0)


def image(*shape, memory_format=torch.channels_last):
    return torch.randn(shape).contiguous(memory_format=memory_format)


def heads():
    return torch.randn(3, 11, 2, 13).transpose(1, 2)


def batch_norm(training):
    return lambda x, w: F.batch_norm(x, w.detach() * 0, w.detach().abs(), w, w, training)


LAYOUTS = {
    "conv": (F.conv2d, [image(3, 5, 11, 9, memory_format=torch.contiguous_format), torch.randn(7, 5, 3, 3)]),
    "conv_channels_last": (F.conv2d, [image(3, 5, 11, 9), torch.randn(7, 5, 3, 3), torch.randn(7)]),
    "conv_weight_channels_last": (F.conv2d, [torch.randn(3, 5, 11, 10), image(7, 5, 3, 3)]),
    "conv_transposed": (F.conv_transpose2d, [image(3, 5, 11, 9), torch.randn(5, 7, 3, 3)]),
    "conv1d": (F.conv1d, [torch.randn(3, 11, 5).mT, torch.randn(7, 5, 3)]),
    "batch_norm": (batch_norm(True), [image(3, 5, 11, 9), torch.randn(5)]),
    "batch_norm_eval": (batch_norm(False), [image(3, 5, 11, 9), torch.randn(5)]),
    "group_norm": (lambda x, w: F.group_norm(x, 5, w, w), [image(3, 5, 11, 9), torch.randn(5)]),
    "layer_norm": (lambda x, w: F.layer_norm(x, [13], w, w), [heads(), torch.randn(13)]),
    "pool": (lambda x: F.avg_pool2d(F.max_pool2d(x, 2), 2), [image(3, 5, 11, 9)]),
    "attention": (F.scaled_dot_product_attention, [heads(), heads(), heads()]),
    "linear": (F.linear, [heads(), torch.randn(7, 13), torch.randn(7)]),
    "cross_entropy": (F.cross_entropy, [torch.randn(13, 11).T, torch.arange(11)]),
    "cross_entropy_2d": (F.cross_entropy, [image(3, 5, 11, 9), torch.randint(5, (3, 11, 9))]),
    "mse_loss": (lambda x, y: F.mse_loss(x, y, reduction="none"), [heads(), heads()]),
    "bce_with_logits": (F.binary_cross_entropy_with_logits, [heads(), heads().sigmoid()]),
}


OTHER_STRIDES = pytest.mark.xfail(strict=True, reason="the gradient's meta kernel chooses other strides than the CPU's")
WITH_OTHER_STRIDES = {"mse_loss", "group_norm"} if torch.__version__ < "2.16" else {"mse_loss"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=OTHER_STRIDES if name in WITH_OTHER_STRIDES else ()) for name in LAYOUTS]
)
def test_large_calls_have_the_cpus_layouts(all_large, name):
    function, inputs = LAYOUTS[name]

    def layouts(device):
        args = [x.detach().to(device).requires_grad_(x.is_floating_point()) for x in inputs]
        result = function(*args)
        gradients = torch.autograd.grad(result, [x for x in args if x.requires_grad], torch.ones_like(result))
        return [(x.shape, x.stride(), x.dtype) for x in (result, *gradients)]

    assert layouts("xla") == layouts("cpu")


MISTAKES = {
    "mm": (torch.mm, [torch.ones(17, 19), torch.ones(19, 17).double()]),
    "mm_shapes": (torch.mm, [torch.ones(17, 19), torch.ones(17, 19)]),
    "linear": (F.linear, [torch.ones(2, 17, 19).half(), torch.ones(17, 19)]),
    "conv": (F.conv2d, [torch.ones(1, 17, 19, 19).double(), torch.ones(23, 17, 3, 3)]),
    "conv_bias": (F.conv2d, [torch.ones(1, 17, 19, 19), torch.ones(23, 17, 3, 3), torch.ones(23).double()]),
    "conv_groups": (
        lambda x, w: F.conv2d(x, w, groups=12),
        [torch.ones(1, 36, 19, 19).double(), torch.ones(24, 3, 3, 3)],
    ),
    "layer_norm": (lambda x, w: F.layer_norm(x, [19], w), [torch.ones(17, 19), torch.ones(19).double()]),
    "batch_norm": (batch_norm(True), [torch.ones(17, 19), torch.ones(19).double()]),
    "attention": (F.scaled_dot_product_attention, [heads(), heads().double(), heads()]),
    "class_targets": (F.cross_entropy, [torch.ones(17, 19), torch.ones(17).int()]),
    "softmax": (lambda x: x.softmax(0), [torch.ones(17, 19).long()]),
    "cast_in_place": (lambda x: x.mul_(0.5), [torch.ones(17, 19).long()]),
    "expanded": (lambda x: x.expand(17, 19).add_(1), [torch.ones(19)]),
    "overflow": (lambda x: x.masked_fill(x > 0, -1e9), [torch.ones(17, 19).half()]),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_large_calls_raise_the_cpus_errors(all_large, name, request):
    if name == "conv_groups" and torch.__version__ < "2.12":
        request.applymarker(pytest.mark.xfail(reason="this meta kernel takes mixed dtypes"))
    function, inputs = MISTAKES[name]
    with pytest.raises(RuntimeError) as on_cpu:
        function(*inputs)
    with pytest.raises(on_cpu.type):
        function(*(x.to("xla") for x in inputs))


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_large_fused_optimizers(all_large, optimizer):
    def step(weight, gradient):
        weight.grad = gradient
        optimizer([weight], lr=0.1, fused=True).step()
        assert weight.is_contiguous(memory_format=torch.channels_last)
        return weight

    matches_cpu(step, image(3, 5, 7, 11), image(3, 5, 7, 11))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_embedding_bag(all_large, mode, dtype):
    """The meta kernel gives the results that are kept for the gradient other shapes than the CPU's."""

    def run(table, rows, offsets):
        bags = F.embedding_bag(rows, table, offsets, mode=mode)
        return bags, torch.autograd.grad(bags.sum(), table)

    table = torch.arange(91.0).view(13, 7).to(dtype).requires_grad_()
    matches_cpu(run, table, torch.tensor([1, 5, 5, 12, 0, 3, 1]), torch.tensor([0, 2, 2, 6]))


def test_large_call_with_no_meta_kernel(all_large):
    matches_cpu(lambda x: tuple(torch.histogram(x, 7, range=(-2.0, 2.0))), torch.randn(131))


@pytest.mark.parametrize(
    "fill",
    [
        lambda x, value: x.fill_(value),
        lambda x, value: x.masked_fill(x > 0, value),
        lambda x, value: x.new_full([3], value),
        lambda x, value: torch.full([3], value, dtype=x.dtype, device=x.device),
        lambda x, value: F.pad(x, [1, 1], value=value),
    ],
)
@pytest.mark.parametrize(("dtype", "fits", "overflows"), [(torch.float16, -torch.inf, -1e9), (torch.int8, -5, 300)])
def test_overflow_is_refused_on_every_call(fill, dtype, fits, overflows):
    for device in ("cpu", "xla"):
        x = torch.ones(3, dtype=dtype, device=device)
        fill(x, fits)
        with pytest.raises(RuntimeError, match="without overflow"):
            fill(x, overflows)


@pytest.mark.parametrize(
    "select",
    [
        lambda x, index, out: torch.gather(x, 0, index, out=out),
        lambda x, index, out: torch.take(x, index, out=out),
        lambda x, index, out: torch.index_select(x, 0, index, out=out),
        lambda x, index, out: torch.cat([x], out=out),
        lambda x, index, out: torch.masked_select(x, index >= 0, out=out),
    ],
)
def test_out_may_not_overlap_what_is_selected_from(select):
    for device in ("cpu", "xla"):
        memory, index = torch.arange(8.0, device=device), torch.arange(4, device=device)
        for start in (0, 2):
            with pytest.raises(RuntimeError, match="single memory location"):
                select(memory[:4], index, memory[start : start + 4])
        select(memory[:4], index, memory[4:])
        assert memory.tolist() == [0, 1, 2, 3] * 2


@pytest.mark.parametrize("mask_check", [True, False])
def test_transformer_encoder_evaluates_a_padded_batch(mask_check):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, mask_check=mask_check).eval()
    x, padding = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[4], [2]])
    with torch.no_grad():
        got = copy.deepcopy(encoder).to("xla")(x.to("xla"), src_key_padding_mask=padding.to("xla")).cpu()
    assert encoder.mask_check == mask_check
    torch.testing.assert_close(got[~padding], encoder(x, src_key_padding_mask=padding)[~padding])


def rows(x):
    return torch.zeros(len(x), dtype=torch.int64, device=x.device)


WITH_A_NUMBER = {
    "clamp": lambda x, n: x.clamp(max=n),
    "clamp_min_": lambda x, n: x.clone().clamp_min_(n),
    "alpha": lambda x, n: x.add(x, alpha=n),
    "addcmul": lambda x, n: x.addcmul(x, x, value=n),
    "addr": lambda x, n: x.addr(x[0], x[0], beta=n),
    "pow": lambda x, n: x**n,
    "threshold": lambda x, n: F.threshold(x, 1, n),
    "hardtanh": lambda x, n: torch.ops.aten.hardtanh(x, 2, n),
    "where": lambda x, n: torch.where(x > 0, x, n),
    "index_add": lambda x, n: x.index_add(0, rows(x), x, alpha=n),
    "index_fill": lambda x, n: x.index_fill(0, rows(x), n),
    "scatter": lambda x, n: x.scatter(0, rows(x)[None], n),
    "foreach": lambda x, n: torch._foreach_clamp_max([x, x], [3, n]),
}
NUMBERS = [3, -1, 127, 128, -129, 255, 256, -256, 70000, 2**63, 0.5, -0.5, -1.5, 255.5, 1e9, 1e39, torch.inf, torch.nan]


def refused(call, x):
    errors = {}
    for number in NUMBERS:
        try:
            call(x, number)
        except (RuntimeError, OverflowError) as error:
            errors[repr(number)] = str(error)
    return errors


@pytest.mark.parametrize("name", WITH_A_NUMBER)
def test_a_number_is_checked_whatever_numbers_came_before(name):
    tensors = [torch.ones(2, 2, dtype=dtype) for dtype in (torch.uint8, torch.int8, torch.float16)]
    want = [refused(WITH_A_NUMBER[name], x) for x in tensors]
    assert any(want) and [refused(WITH_A_NUMBER[name], x.to("xla")) for x in tensors] == want


@pytest.mark.parametrize("name", ["clamp", "alpha", "pow", "index_fill"])
def test_a_number_is_checked_in_a_large_call(all_large, name):
    x = torch.ones(17, 23, dtype=torch.int8)
    assert refused(WITH_A_NUMBER[name], x.to("xla")).keys() == refused(WITH_A_NUMBER[name], x).keys()


def test_a_number_of_another_range_compiles_nothing():
    x, factors = torch.ones(3, device="xla"), [3.0, 3.0, 3.0, -0.3, 0.0, 1e3, 1e9, torch.inf]
    assert late_compiles(lambda step: (x * factors[step]).cpu(), steps=len(factors)) == 0

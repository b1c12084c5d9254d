import pytest
import torch
import torch.nn.functional as F
from harness import matches_cpu
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lazyxla._lowering.algorithms.attention import blocked


def attend_with_gradients(query, key, value, mask):
    output = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)
    return output, torch.autograd.grad(output, (query, key, value), output.detach() / 8)


def heads(count, length):
    return torch.randn(2, length, count, 4).transpose(1, 2).requires_grad_()


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
def test_masks_and_grouped_heads(backend):
    def attend(query, key, value, mask):
        with sdpa_kernel(backend):
            results = [
                F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)
                for options in ({"attn_mask": mask}, {"is_causal": True, "scale": 0.3})
            ]
        return results, results[0].stride(), torch.autograd.grad((results[0] * results[1]).sum(), (query, key, value))

    mask = torch.tensor([[True, False, True, True, False], [False] * 5, [True] * 5])
    matches_cpu(attend, heads(4, 3), heads(2, 5), heads(2, 5), mask)


def test_takes_the_form_that_the_cpu_takes():
    def forms(device):
        x = torch.ones(2, 2, 4, 4, device=device, requires_grad=True)
        calls = [(x, x, x, mask) for mask in (None, x, x.detach(), x.detach()[0], x.detach()[0, 0, :1])]
        calls += [(x[0], x[0], x[0]), (x.mT, x, x), (x, x, x[..., :2]), (x, x[:1], x[:1]), (x, x[:, :1], x[:, :1])]
        calls += [(x[:, :, :0], x, x), (x, x, x, None, 0.5)]
        return ["Flash" in F.scaled_dot_product_attention(*call).grad_fn.name() for call in calls]

    assert forms("xla") == forms("cpu")


@pytest.mark.parametrize("mask_shape", [(5,), (3, 5), (4, 1, 5)])
def test_operands_without_a_batch(mask_shape):
    query, key, value = (
        torch.randn(count, length, 4, requires_grad=True) for count, length in ((4, 3), (2, 5), (2, 5))
    )
    matches_cpu(attend_with_gradients, query, key, value, torch.randn(mask_shape))


def test_no_enabled_form_raises():
    x = torch.ones(4, 4, device="xla")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="No available kernel"):
        F.scaled_dot_product_attention(x, x, x)


PADDING = torch.tensor([[False, False, False], [False, False, True]])


@torch.no_grad()
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_fused_inference_paths(options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options).eval()

    def infer(x, padding):
        layer.to(x.device)
        future = torch.ones(3, 3, dtype=torch.bool, device=x.device).triu(1)
        attended = layer.self_attn(x, x, x, padding), layer.self_attn(x, x, x, average_attn_weights=False)
        return layer(x), layer(x, future, padding), layer(x, None, padding), attended

    matches_cpu(infer, torch.randn(2, 3, 8), PADDING)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    "positions",
    [
        ~PADDING,
        pytest.param(PADDING, marks=pytest.mark.xfail(reason="the CPU's nested tensor leaves zeros in the padding")),
    ],
)
def test_encoder_with_padding(positions):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()

    def infer(x, padding, positions):
        return encoder.to(x.device)(x, src_key_padding_mask=padding) * positions[..., None]

    matches_cpu(infer, torch.randn(2, 3, 8), PADDING, positions)


@pytest.mark.parametrize(
    ("scores_at_a_time", "mask_shape"), [(1, None), (600, (9, 7)), (600, (4, 1, 1, 7)), (1, (1, 4, 9, 7))]
)
def test_parts_of_a_large_problem(monkeypatch, scores_at_a_time, mask_shape):
    for name, value in {"_MOST_SCORES": 0, "_SCORES_ON_THE_CPU": scores_at_a_time, "_LEAST_BAND": 2}.items():
        monkeypatch.setattr(blocked, name, value)
    operands = [torch.randn(4, *shape, 3, requires_grad=True) for shape in [(4, 9), (2, 7), (2, 7)]]
    matches_cpu(attend_with_gradients, *operands, mask_shape and torch.randn(mask_shape))


@pytest.mark.parametrize("shape", [(4, 4, 128, 64), (1, 2, 515, 8)])
def test_large_causal(shape):
    query, key, value = (torch.rand(shape, requires_grad=True) for _ in range(3))
    matches_cpu(attend_with_gradients, query, key, value, None)


def test_causal_rows_ignore_a_later_nan_key():
    query, key, value = torch.rand(3, 4, 4, 128, 64)
    key[0, 0, 100] = torch.nan
    matches_cpu(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), query, key, value)


@pytest.mark.parametrize("is_causal", [False, True])
def test_huge_scores(is_causal):
    query, key, value = torch.randn(3, 2, 2, 8, 5)
    matches_cpu(lambda *x: F.scaled_dot_product_attention(*x, is_causal=is_causal), query * 1e6, key * 1e6, value)


@pytest.mark.parametrize("shape", [(2, 2, 2, 2), (2, 2, 3, 5)])
def test_gradients_of_thin_matrices(shape):
    operands = [torch.randn(shape, requires_grad=True) for _ in range(3)]
    matches_cpu(lambda *x: torch.autograd.grad(F.scaled_dot_product_attention(*x).square().sum(), x), *operands)


def test_grouped_attention_without_heads_does_not_end_the_process():
    query, key = torch.ones(1, 2, 3, 4, device="xla"), torch.ones(1, 0, 3, 4, device="xla")
    if torch.__version__ < "2.13":
        with pytest.raises(RuntimeError, match="at least one head"):
            F.scaled_dot_product_attention(query, key, key, enable_gqa=True)
    else:
        assert F.scaled_dot_product_attention(query, key, key, enable_gqa=True).shape == query.shape

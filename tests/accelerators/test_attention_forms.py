"""Attention in the accelerators' forms: blocked, through Pallas, and through cuDNN or a stand-in for its kernel."""

import random

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from harness import counting, matches_cpu, recorded_ops
from padding.helpers import matches_cpu_at_each_size
from plugins.forms import forms_of
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import lazyxla
from lazyxla import _jax_private
from lazyxla._backend import platform
from lazyxla._engine.engine import engine
from lazyxla._lowering import trace
from lazyxla._lowering.algorithms.attention import blocked
from lazyxla._lowering.options import Chip


@pytest.fixture
def small_tiles(monkeypatch):
    """Sizes in the tens then have several parts of the heads, bands, loops over the queries and a last short tile."""
    limits = {"_MOST_SCORES": 40, "_SCORES_ON_AN_ACCELERATOR": 300, "_LEAST_BAND": 5, "_LEAST_ROWS": 2}
    for name, value in limits.items():
        monkeypatch.setattr(blocked, name, value)
    monkeypatch.setattr(trace, "_lowered", type(trace._lowered)())


def with_gradients(query, key, value, mask, grad, **options):
    output = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True, **options)
    wanted = [x for x in (query, key, value, mask) if x is not None and x.requires_grad]
    return output, [x.contiguous() for x in torch.autograd.grad(output, wanted, grad)]


def drawn(rng, length, keys, features=4, dtype=torch.float32, masks="none bool float learned"):
    """The arguments of `with_gradients`, with a mask that broadcasts in some way and hides all keys from some query."""
    batch, key_heads, group = rng.choice([1, 2]), rng.choice([1, 2]), rng.choice([1, 1, 2])
    has_rows_first = rng.random() < 0.5

    def operand(heads, rows):
        x = torch.randn(batch, rows, heads, features).to(dtype).transpose(1, 2)
        return (x if has_rows_first else x.contiguous()).requires_grad_()

    query, key, value = operand(key_heads * group, length), operand(key_heads, keys), operand(key_heads, keys)
    shape = [rng.choice([1, size]) for size in query.shape[:3]] + [keys]
    is_visible, mask = torch.rand(shape) < 0.7, None
    is_visible[0, 0, 0] = shape[:3] == [1, 1, 1]
    match rng.choice(masks.split()):
        case "bool":
            mask = is_visible
        case "keys":
            mask = torch.rand(batch, 1, 1, keys) < torch.tensor([0.7, 0.0][:batch]).view(-1, 1, 1, 1)
        case "float" | "learned" as kind:
            mask = torch.randn(shape).where(is_visible, -torch.inf).to(dtype).requires_grad_(kind == "learned")
    options = {"is_causal": mask is None and rng.random() < 0.7, "scale": rng.choice([None, features**-0.5, 0.3])}
    return (query, key, value, mask, torch.randn(query.shape).to(dtype)), options


def is_near_float64(operands, options):
    """For narrow floats, in which each form rounds at its own places. The bound is three roundings of the largest."""

    def run(move):
        moved = [x if x is None else move(x.detach()).requires_grad_(x.requires_grad) for x in operands]
        output, gradients = with_gradients(*moved, **options)
        return [x.cpu().double() for x in (output, *gradients)]

    for got, want in zip(run(lambda x: x.to("xla")), run(lambda x: x.double() if x.is_floating_point() else x)):
        bound = 3 * torch.finfo(operands[0].dtype).eps * want.abs().max().item()
        torch.testing.assert_close(got, want, rtol=0, atol=bound)


@pytest.mark.parametrize("seed", range(10))
def test_the_blocked_form(seed, small_tiles):
    rng = random.Random(seed)
    operands, options = drawn(rng, rng.choice([1, 7, 11]), rng.choice([1, 6, 11]))
    with forms_of("cuda"):
        matches_cpu(lambda *x: with_gradients(*x, **options), *operands)


@pytest.mark.parametrize("seed", range(2))
def test_dropout_drops_what_the_unfused_form_drops(accelerator, seed, small_tiles):
    operands, options = drawn(random.Random(seed), 11, 11, masks=["none", "learned"][seed])

    def run():
        torch.manual_seed(1)
        moved = [x if x is None else x.detach().to("xla").requires_grad_(x.requires_grad) for x in operands]
        return lazyxla.to_cpu([with_gradients(*moved, dropout_p=0.3, **options), torch.rand(2, device="xla")])

    with counting() as cost:
        got = run()
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(got, run())
    assert cost.counters["xla::lazyxla::attention"] == 1


def test_a_gradient_of_a_gradient_drops_the_same_weights(accelerator):
    x = torch.randn(1, 2, 5, 4, device="xla", requires_grad=True)

    def run():
        torch.manual_seed(1)
        (grad,) = torch.autograd.grad(
            F.scaled_dot_product_attention(x, x, x, dropout_p=0.4).sin().sum(), x, create_graph=True
        )
        return lazyxla.to_cpu([*torch.autograd.grad(grad.square().sum(), x), torch.rand(2, device="xla")])

    got = run()
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(got, run())


def test_a_huge_bias_leaves_the_unfused_forms_gradient(accelerator):
    mask = torch.zeros(1, 3, 3).index_fill(1, torch.tensor(0), torch.finfo(torch.float32).min)
    operands = [torch.randn(1, 1, 3, 4, requires_grad=True) for _ in range(3)]
    matches_cpu(with_gradients, *operands, mask, torch.randn(1, 1, 3, 4))


def test_operands_without_a_batch_and_narrower_values(accelerator):
    operands = [torch.randn(2, *shape, requires_grad=True) for shape in [(3, 4), (5, 4), (5, 2)]]
    matches_cpu(with_gradients, *operands, torch.rand(3, 5) < 0.5, torch.randn(2, 3, 2))
    assert "lazyxla::attention" in recorded_ops(F.scaled_dot_product_attention(*(x.to("xla") for x in operands)))


@pytest.mark.parametrize(
    ("shape", "mask_shape"), [((5, 4), (5, 5)), ((2, 3, 2, 5, 4), (2, 3, 1, 1, 5)), ((2, 3, 2, 5, 4), (1, 1, 5, 5))]
)
def test_other_ranks_and_expanded_masks(shape, mask_shape):
    def attend(x, mask):
        output = F.scaled_dot_product_attention(x, x, x, mask.expand(*shape[:-1], 5))
        assert x.is_cpu or "lazyxla::attention" in recorded_ops(output)
        return output

    with forms_of("cuda"):
        matches_cpu(attend, torch.randn(shape), torch.rand(mask_shape) < 0.7)


def test_what_the_cpus_forms_do_not_save_may_be_overwritten():
    def attend(x, mask):
        key, fused = x * 2, F.scaled_dot_product_attention(x[None], x[None], x[None], mask)
        unfused = F.scaled_dot_product_attention(x, key, x[..., :2], mask).mul_(2)
        mask.fill_(True), key.zero_()
        return torch.autograd.grad(fused.sum() + unfused.sum(), x)[0].contiguous()

    with forms_of("cuda"):
        matches_cpu(attend, torch.randn(2, 3, 4, requires_grad=True), torch.rand(3, 3) < 0.7)


def test_a_compiled_region_keeps_the_fused_op_and_its_dropout():
    x = torch.randn(1, 2, 6, 4, device="xla", requires_grad=True)

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5) * F.scaled_dot_product_attention(
            x, x, x, dropout_p=0.5
        )

    def run(function):
        torch.manual_seed(0)
        return lazyxla.to_cpu([torch.autograd.grad(function(x).sum(), x) for _ in range(2)])

    with forms_of("cuda"):
        with counting() as cost:
            got = run(torch.compile(attend, backend="openxla", fullgraph=True))
        torch.testing.assert_close(got, run(attend))
    assert cost.counters["xla::lazyxla::attention"] == 2


@pytest.mark.parametrize("kind", ["causal", "bool", "learned"])
def test_changing_lengths(kind, small_tiles):
    def attend(new, size):
        query, key, value = (
            new(size - 2, 2, size + more, 4) for more in ([0, 0, 0] if kind == "causal" else [0, 1, 1])
        )
        mask = {"causal": None, "bool": new.mask(size - 2, 1, 1, size + 1), "learned": new(2, size, size + 1)}[kind]
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)

    with forms_of("cuda"):
        matches_cpu_at_each_size(attend)


def test_dropout_does_not_depend_on_the_padding(accelerator, monkeypatch):
    def run():
        torch.manual_seed(0)
        inputs = [torch.randn(2, 2, size, 4).to("xla") for size in (5, 12, 9)]
        return [F.scaled_dot_product_attention(x, x, x, dropout_p=0.5).cpu() for x in inputs]

    with counting() as cost:
        padded = run()
    monkeypatch.setenv("LAZYXLA_AUTO_PADDING", "0")
    torch.testing.assert_close(padded, run())
    assert cost.counters["PaddedLaunch"] == 2


def test_bounded_lengths_are_not_read(accelerator):
    rows = torch.randn(1, 5, 2, 4)
    with counting() as cost:
        x = lazyxla.bounded(rows, 1, 8).transpose(1, 2).requires_grad_()
        got = with_gradients(x, x, x, None, x.detach())
    x = rows.transpose(1, 2).requires_grad_()
    torch.testing.assert_close(lazyxla.to_cpu(got), with_gradients(x, x, x, None, x.detach()))
    assert cost.executions == 0 and not [name for name in cost.counters if name.startswith("ExactShape")]


def test_an_encoder_layer_in_evaluation(accelerator):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    hidden = torch.tensor([[False, False, True], [True, True, True]])
    with torch.no_grad():
        matches_cpu(lambda x, hidden: layer.to(x.device)(x, src_key_padding_mask=hidden), x, hidden)


@pytest.fixture
def pallas_calls(monkeypatch):
    if engine.start().name == "cuda":
        pytest.skip("Pallas serves a TPU")
    calls, kernel = [], _jax_private.pallas_attention
    monkeypatch.setattr(_jax_private, "pallas_attention", lambda *a, **k: calls.append(k) or kernel(*a, **k))
    with forms_of("tpu"):
        yield calls


@pytest.mark.parametrize(
    ("seed", "length", "keys", "masks"), [(0, 256, 256, "none"), (1, 130, 200, "none"), (6, 128, 140, "keys")]
)
def test_pallas(pallas_calls, seed, length, keys, masks):
    operands, options = drawn(random.Random(seed), length, keys, 8, masks=masks)
    matches_cpu(lambda *x: with_gradients(*x, **options), *operands)
    assert {bool(call) for call in pallas_calls} == {False, True}


def test_pallas_in_bfloat16(pallas_calls):
    is_near_float64(*drawn(random.Random(3), 384, 384, 16, torch.bfloat16, masks="none"))
    assert pallas_calls


def test_pallas_at_changing_lengths(pallas_calls):
    def attend(new, size):
        return F.scaled_dot_product_attention(*(new(1, 1, 128 + size, 8) for _ in range(3)))

    matches_cpu_at_each_size(attend)
    assert pallas_calls


def like_cudnn(operands, bias, scale, is_causal, has_rows_first, backward_from=()):
    """What the kernel is documented to compute. It has no guard for a row that is all hidden."""

    def laid_out(x):
        return x.swapaxes(1, 2) if has_rows_first else x

    def scores_of(query, key):
        scores = jnp.einsum("bhqe,bhke->bhqk", query, key) * scale + (0 if bias is None else bias.astype("float32"))
        return jnp.where(jnp.tri(*scores.shape[2:], dtype=bool), scores, -jnp.inf) if is_causal else scores

    def wide(query, key, value):
        query, key, value = (laid_out(x).astype("float32") for x in (query, key, value))
        return query, *(jnp.repeat(x, query.shape[1] // x.shape[1], 1) for x in (key, value))

    (query, key, value), narrow = jax.vjp(wide, *operands)
    assert bias is None or (bias.dtype == operands[0].dtype and bias.shape[2:] == (query.shape[2], key.shape[2]))
    scores = scores_of(query, key)
    if not backward_from:
        output = jax.nn.softmax(scores) @ value
        return laid_out(output).astype(operands[0].dtype), jax.nn.logsumexp(scores, -1)
    logsumexp, (output, grad) = backward_from[0], (laid_out(x).astype("float32") for x in backward_from[1:])
    weights = jnp.exp(scores - logsumexp[..., None])
    grad_scores = weights * (grad @ value.mT - (grad * output).sum(-1, keepdims=True)) * scale
    return narrow((grad_scores @ key, grad_scores.mT @ query, weights.mT @ grad))


@pytest.fixture
def cudnn_calls(monkeypatch):
    """On a GPU the kernel is cuDNN's own."""
    if engine.start().name == "tpu":
        pytest.skip("cuDNN serves a GPU")
    calls, kernel = [], _jax_private.cudnn_attention
    if engine.start().name == "cpu":
        kernel = like_cudnn
        monkeypatch.setattr(platform, "chip", lambda: Chip("NVIDIA H100", (9, 0)))
    monkeypatch.setattr(_jax_private, "cudnn_attention", lambda *a, **k: calls.append(k) or kernel(*a, **k))
    with forms_of("cuda"):
        yield calls


@pytest.mark.parametrize("seed", range(6))
def test_cudnn(cudnn_calls, seed):
    dtype, masks = [torch.bfloat16, torch.float16][seed % 2], ["none", "bool", "float"][seed % 3]
    is_near_float64(*drawn(random.Random(seed), 64 + 8 * seed, 64 + 8 * seed, 64, dtype, masks))
    assert {bool(call) for call in cudnn_calls} == {False, True}


def test_cudnn_leaves_a_huge_bias_the_unfused_forms_gradient(cudnn_calls):
    mask = torch.zeros(1, 16, 16).index_fill(1, torch.tensor(0), torch.finfo(torch.bfloat16).min).bfloat16()
    *operands, grad = torch.randn(4, 1, 2, 16, 8).bfloat16()
    is_near_float64([*(x.requires_grad_() for x in operands), mask, grad], {})
    assert cudnn_calls


def test_cudnn_at_changing_lengths(cudnn_calls):
    with counting() as cost:
        for length in 40, 104, 57:
            operands = [torch.randn(2, 2, length, 32).bfloat16().requires_grad_() for _ in range(3)]
            is_near_float64([*operands, None, torch.randn(2, 2, length, 32).bfloat16()], {})
    assert cost.counters["PaddedLaunch"] and cudnn_calls

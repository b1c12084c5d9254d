"""PyTorch's ways of transforming and extending ops work on the device as they do on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from harness import counting, matches_cpu, slow
from torch import func
from torch.autograd import forward_ad

pytestmark = pytest.mark.filterwarnings(
    "ignore:There is a performance drop", "ignore:.*torch.jit.script.* is deprecated"
)


def loss(weight, x):
    hidden = F.layer_norm(F.gelu(F.linear(x, weight, weight[:, 0])), [4])
    return hidden.log_softmax(-1)[..., 1:].sum() + hidden.max()


def in_place(weight, x):
    copy = weight.clone()
    copy[1:, ::2].mul_(x[0, 0])
    copy.T[0] = 5
    return copy


def dual(weight, x):
    with forward_ad.dual_level():
        weight = forward_ad.make_dual(weight, weight.cos())
        return [tuple(forward_ad.unpack_dual(function(weight, x))) for function in (loss, in_place)]


def second_gradient(weight, x):
    (first,) = torch.autograd.grad(loss(weight.requires_grad_(), x), weight, create_graph=True)
    return torch.autograd.grad(first.square().sum(), weight)


def convolved(weight, x):
    return F.max_pool1d(F.conv1d(x.T[None], weight.view(2, 3, 2)), 2).sum()


TRANSFORMS = {
    "grad": func.grad_and_value(loss, argnums=(0, 1)),
    "vmap": func.vmap(loss, in_dims=(None, 0)),
    "per_sample_gradients": func.vmap(func.grad(loss), in_dims=(None, 0)),
    "per_sample_convolution": lambda w, x: func.vmap(func.grad(convolved), in_dims=(None, 0))(w, torch.stack([x, -x])),
    "jvp": lambda weight, x: func.jvp(loss, (weight, x), (weight.cos(), x.sin())),
    "jacobians": lambda weight, x: [jacobian(in_place)(weight, x) for jacobian in (func.jacrev, func.jacfwd)],
    "hessian": func.hessian(loss),
    "functionalize": func.functionalize(in_place),
    "functionalize_views": func.functionalize(in_place, remove="mutations_and_views"),
    "forward_ad": dual,
    "second_gradient": second_gradient,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(name):
    matches_cpu(TRANSFORMS[name], torch.randn(4, 3).double(), torch.randn(5, 3).double())


class Attention(torch.nn.Module):
    def forward(self, x):
        x = x.view(1, 1, 2, 3)
        return F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True)


FUSED = {
    "linear": lambda: torch.nn.Linear(3, 2),
    "gru": lambda: torch.nn.GRU(3, 2),
    "lstm": lambda: torch.nn.LSTM(3, 2, bias=False, bidirectional=True, proj_size=1),
    "attention": Attention,
}


@pytest.mark.filterwarnings("error:There is a performance drop.*linear_backward", "ignore:LSTM with projections")
@pytest.mark.parametrize("name", ["linear", "gru", slow("lstm"), slow("attention")])
def test_a_transform_of_a_backward_pass_whose_forward_pass_had_none(name):
    def run(device):
        torch.manual_seed(0)
        layer, x = FUSED[name]().to(device), torch.randn(2, 1, 3).to(device).requires_grad_()
        y = layer(x)[0]
        rows = torch.randn(2, *y.shape).to(device)

        def pull(grad, **options):
            return torch.autograd.grad(y, [x, *layer.parameters()], grad, retain_graph=True, **options)

        results = [pull(rows, is_grads_batched=True), func.vmap(pull)(rows)]
        if name != "attention":  # The CPU's has no forward-mode derivative.
            results += func.jvp(pull, (rows[0],), (rows[1],))
        return [result.contiguous() for group in results for result in group]

    matches_cpu(run)


@pytest.mark.parametrize("kind", [torch.nn.LSTMCell, torch.nn.GRUCell])
def test_a_cell_has_forward_mode_derivatives(kind):
    def run(device):
        torch.manual_seed(0)
        cell, x = kind(3, 2).to(device), torch.randn(2, 3).to(device)
        return func.hessian(lambda x: cell(x)[0].sum())(x).contiguous()

    matches_cpu(run)


@pytest.mark.parametrize(("randomness", "distinct_rows"), [("same", 1), ("different", 3)])
def test_vmap_randomness(randomness, distinct_rows):
    rows = func.vmap(lambda x: F.dropout(x) + torch.rand_like(x), randomness=randomness)(torch.ones(3, 64).to("xla"))
    assert len(rows.cpu().unique(dim=0)) == distinct_rows


class ScaledCube(torch.autograd.Function):
    """Its derivatives are off by a factor, which shows that they are the ones used."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] ** 2

    jvp = backward


def test_custom_function():
    def run(x):
        (gradient,) = torch.autograd.grad(ScaledCube.apply(x).sum(), x)
        return gradient, func.vmap(func.grad(ScaledCube.apply))(x), func.jvp(ScaledCube.apply, (x,), (x,))

    matches_cpu(run, torch.randn(5, requires_grad=True))


@torch.library.custom_op("transforms_test::sine", mutates_args=(), device_types="cpu")
def sine(x: torch.Tensor, scale: float) -> torch.Tensor:
    return torch.from_numpy(x.numpy(force=True) * scale).sin()


sine.register_autograd(lambda ctx, grad: (2 * grad, None))


@torch.library.custom_op("transforms_test::double_", mutates_args=["x"], device_types="cpu")
def double_(x: torch.Tensor) -> None:
    x.numpy()[...] *= 2


def test_custom_ops_run_their_cpu_kernels():
    def run(x):
        result = sine(x, 3.0)
        written = x.detach().clone()
        double_(written[1::2])
        return result, torch.autograd.grad(result.sum(), x), written

    x = torch.randn(5, requires_grad=True)
    with counting() as cost:
        got = run(x.to("xla"))
    torch.testing.assert_close(got, run(x), check_device=False)
    assert got[0].device.type == "xla"
    assert cost.counters["transforms_test::sine"] == cost.counters["transforms_test::double_"] == 1

import pytest
import torch
import torch.nn.functional as F
from harness import late_compiles, matches_cpu

from lazyxla._frontend import inference

aten = torch.ops.aten


def operands(shape=(4, 3, 5, 2), dtype=torch.float32):
    x = torch.randn(shape).to(dtype).requires_grad_()
    weight, bias = (torch.randn(shape[1], requires_grad=True) for _ in range(2))
    return x, weight, bias, torch.randn(shape[1]), torch.rand(shape[1]) + 0.5


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("shape", "dtype"), [((6, 3), torch.float32), ((4, 3, 5, 2), torch.bfloat16)])
def test_values_gradients_and_running_statistics(training, shape, dtype):
    def step(grad, x, weight, bias, mean, var):
        y = F.batch_norm(x, mean, var, weight, bias, training, momentum=0.3)
        return y, mean, var, torch.autograd.grad(y, (x, weight, bias), grad)

    matches_cpu(step, torch.randn(shape).to(dtype), *operands(shape, dtype))


def test_every_name():
    def call_all(x, weight, bias, mean, var):
        tensors = x.detach(), weight.detach(), bias.detach(), mean, var
        return [
            aten._native_batch_norm_legit(*tensors, True, 0.1, 1e-5),
            aten._native_batch_norm_legit(x.detach(), None, None, True, 0.1, 1e-5),
            aten._native_batch_norm_legit_functional(*tensors, True, 0.1, 1e-5),
            aten._native_batch_norm_legit_functional(*tensors, False, 0.1, 1e-5),
            aten._native_batch_norm_legit_no_training(*tensors, 0.1, 1e-5),
            aten._batch_norm_with_update(*tensors, 0.1, 1e-5),
            aten._batch_norm_with_update_functional(*tensors, 0.1, 1e-5),
            aten._batch_norm_no_update(*tensors, 0.1, 1e-5),
            aten.batch_norm_update_stats(x.detach(), mean, var, 0.2),
            (mean, var),
        ]

    matches_cpu(call_all, *operands())


def test_the_variance_survives_a_large_mean():
    x = torch.randn(64, 3, 32, 32) + 1e4
    _, var = torch.batch_norm_update_stats(x.to("xla"), None, None, 0.1)
    torch.testing.assert_close(var.cpu(), x.double().var((0, 2, 3), correction=0).float(), rtol=1e-4, atol=0)


def test_a_cumulative_average_does_not_recompile():
    x, weight, bias, mean, var = (tensor.detach().to("xla") for tensor in operands())
    assert late_compiles(lambda step: F.batch_norm(x, mean, var, weight, bias, True, 1 / (step + 1))) == 0


@pytest.mark.parametrize("kind", ["BatchNorm2d", "InstanceNorm2d", "GroupNorm", "LayerNorm"])
def test_a_call_too_large_to_try_keeps_the_cpus_dtypes_for_bfloat16_with_float32_weights(kind, monkeypatch):
    monkeypatch.setattr(inference, "MAX_ELEMENTS_TO_RUN", 0)
    layer = getattr(torch.nn, kind)(*[2] * (kind == "GroupNorm"), 6, **{"affine": True} if "2d" in kind else {})

    def both_passes(x):
        y = layer.to(x.device)(x)
        return y, torch.autograd.grad(y.sum(), layer.bias)

    matches_cpu(both_passes, torch.randn(3, 6, 13, 6).bfloat16().requires_grad_())

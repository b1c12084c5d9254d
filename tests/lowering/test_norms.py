import torch
import torch.nn.functional as F
from harness import matches_cpu


def test_large_mean_keeps_the_variance():
    x = torch.arange(48.0).reshape(2, 4, 6) % 8 + 4096
    matches_cpu(lambda x: F.layer_norm(x.flatten(1), (24,)), x)


def test_values_and_gradients():
    def norms(x, weight, bias, grad):
        results = [
            F.layer_norm(x, (4,), None, bias),
            F.group_norm(x, 2, weight, bias),
            F.rms_norm(x, (4,), weight),
            torch._weight_norm(x, weight.view(1, 1, 4), 2),
        ]
        return results, torch.autograd.grad(results, (x, weight, bias), [grad] * len(results))

    operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 4, 4), 4, 4, (3, 4, 4)]]
    matches_cpu(norms, *operands)


def test_narrow_input_with_float32_parameters():
    def norms(x, weight):
        return torch.native_layer_norm(x, (4,), weight, weight, 1e-5), F.group_norm(x, 2, weight, weight)

    matches_cpu(norms, torch.randn(3, 4, 4, dtype=torch.bfloat16), torch.randn(4))


def test_large_gradients():
    def gradients(x, weight, bias, grad):
        return torch.autograd.grad(F.layer_norm(x, (512,), weight, bias), (x, weight, bias), grad)

    shapes = [(4, 128, 512), 512, 512, (4, 128, 512)]
    matches_cpu(gradients, *(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes))


def test_activations_keep_the_nan_of_a_large_reduction():
    x = torch.randn(256, 256)
    x[3, 5] = torch.nan
    for activation in (F.relu, F.hardsigmoid, F.hardswish):
        matches_cpu(lambda x, activation=activation: activation(x - x.mean(1, keepdim=True)), x)

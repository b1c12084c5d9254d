import pytest
import torch
import torch.nn.functional as F
from harness import matches_cpu

from lazyxla._lowering.ops import convolution

# The shapes of the input and the weight, and the options. Each takes another path through the lowering.
CASES = {
    "dense": ((4, 4, 6, 5), (3, 4, 3, 3), {"padding": 1}),
    "one image": ((1, 4, 6, 5), (3, 4, 3, 2), {"padding": (3, 0), "dilation": (1, 2)}),
    "strided": ((4, 4, 8, 7), (2, 4, 3, 4), {"stride": (2, 3), "padding": 1}),
    "strided and dilated": ((2, 4, 9), (2, 4, 3), {"stride": 2, "dilation": 2}),
    "pointwise with gaps": ((2, 4, 6, 5), (3, 4, 1, 1), {"stride": 2}),
    "pointwise and widening": ((2, 4, 3, 3), (6, 4, 1, 1), {"padding": (1, 0)}),
    "few inputs": ((2, 3, 6, 5), (4, 3, 3, 2), {"padding": (3, 1), "dilation": (2, 1)}),
    "few positions": ((1, 4, 5, 4), (9, 4, 3, 2), {"stride": (2, 3), "padding": 1, "dilation": (1, 2)}),
    "tiles": ((2, 3, 8, 7), (4, 3, 3, 2), {"stride": (3, 2), "padding": (1, 0)}),
    "long tiles": ((2, 4, 140), (2, 4, 65), {"stride": 65}),
    "depthwise": ((2, 4, 6, 5), (8, 1, 3, 3), {"groups": 4, "stride": 2, "padding": 1}),
    "grouped": ((2, 4, 4, 3, 4), (6, 2, 2, 2, 1), {"groups": 2}),
    "long": ((2, 2, 80), (2, 1, 65), {"groups": 2}),
    "empty batch": ((0, 4, 5), (3, 4, 2), {}),
    "transposed": ((2, 4, 3, 4), (4, 2, 4, 3), {"stride": 2, "padding": 1, "output_padding": (1, 0), "groups": 2}),
    "transposed to tiles": ((1, 9, 2, 1, 2), (9, 4, 2, 3, 2), {"stride": (2, 3, 2), "padding": 1, "output_padding": 1}),
    "transposed and dilated": ((2, 2, 4), (2, 4, 3), {"dilation": 3, "output_padding": 2}),
    "transposed to one channel": ((1, 2, 4, 3), (2, 1, 3, 4), {"stride": 2, "padding": 1, "output_padding": 1}),
}


def small_integers(shape, dtype=torch.float32):
    """Their sums are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype).requires_grad_(dtype.is_floating_point)


def check(case, dtype=torch.float32, order=1):
    input_shape, weight_shape, options = CASES[case]
    transposed = "output_padding" in options
    convolve = getattr(F, f"conv{'_transpose' * transposed}{len(input_shape) - 2}d")
    channels = weight_shape[1] * options.get("groups", 1) if transposed else weight_shape[0]

    def derivatives(*operands):
        results = [convolve(*operands, **options)]
        for _ in range(order):
            results += torch.autograd.grad(results[-min(len(results), 3)].square().sum(), operands, create_graph=True)
        return results

    matches_cpu(derivatives, *(small_integers(shape, dtype) for shape in (input_shape, weight_shape, (channels,))))


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case):
    check(case)


@pytest.mark.parametrize("case", ["strided", "few positions", "tiles", "depthwise", "transposed"])
def test_second_derivatives(case):
    check(case, torch.float64, order=2)


@pytest.mark.parametrize("case", ["dense", "grouped", "transposed", "transposed to tiles", "transposed to one channel"])
def test_integers(case):
    check(case, torch.int64, order=0)


def test_the_form_for_accelerators(monkeypatch):
    monkeypatch.setattr(convolution, "MatrixCorrelation", convolution.Correlation)
    monkeypatch.setitem(CASES, "unseen", ((3, 6, 3, 4), (6, 2, 3, 3), {"stride": 2, "output_padding": 1, "groups": 3}))
    check("unseen")


def test_half_types_accumulate_in_float32():
    ones = torch.ones(1, 2, 600, dtype=torch.bfloat16)
    assert matches_cpu(lambda x: F.conv1d(x, x), ones).item() == 1200


@pytest.mark.parametrize(("inputs", "outputs", "stride"), [(4, 4, 2), (20, 4, 2), (4, 3, 1), (4, 3, 3)])
def test_a_nan_reaches_only_its_own_outputs(inputs, outputs, stride):
    x = torch.ones(1, inputs, 4, 4)
    x[0, 0, 1, 2] = torch.nan
    matches_cpu(lambda x, weight: F.conv_transpose2d(x, weight, stride=stride), x, torch.ones(inputs, outputs, 3, 3))

import os
import random
import re

import pytest
import torch
import torch.nn.functional as F
from harness import matches_cpu

from lazyxla._frontend.inspection import program_of
from lazyxla._lowering import fusion, processor
from lazyxla._lowering.algorithms import matrix_correlation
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
    "depthwise in blocks": ((2, 8, 13, 11), (8, 1, 3, 3), {"groups": 8, "padding": 1}),
    "depthwise and wide": ((1, 4, 12, 17), (4, 1, 7, 7), {"groups": 4, "padding": 3}),
    "depthwise and dilated": ((1, 4, 20, 21), (4, 1, 3, 3), {"groups": 4, "dilation": 5}),
    "depthwise with gaps": ((2, 4, 110), (4, 1, 2), {"groups": 4, "stride": 3}),
    "depthwise with long steps": ((2, 3, 12, 11), (6, 1, 5, 3), {"groups": 3, "stride": (3, 4), "padding": (2, 0)}),
    "depthwise in parts": ((2, 2, 9, 10), (4, 1, 11, 7), {"groups": 2, "padding": (6, 2), "stride": (2, 1)}),
    "in parts": ((1, 2, 140), (3, 2, 67), {"dilation": 2, "padding": 3}),
    "many channels": ((2, 32, 6, 6), (32, 32, 3, 3), {"padding": 1}),
    "large weights": ((4, 64, 3, 2), (512, 64, 3, 3), {"padding": 1}),
    "narrowing": ((2, 16, 5, 6), (2, 16, 3, 3), {"padding": (1, 2)}),
    "many positions": ((2, 4, 64, 64), (6, 4, 1, 1), {}),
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
    input_shape, weight_shape, options = CASES[case] if isinstance(case, str) else case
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
    monkeypatch.setattr(convolution, "_form_for_the_cpu", lambda ctx, maps, *shapes: maps)
    check(((3, 6, 3, 4), (6, 2, 3, 3), {"stride": 2, "output_padding": 1, "groups": 3}))


def test_half_types_accumulate_in_float32():
    ones = torch.ones(1, 2, 600, dtype=torch.bfloat16)
    assert matches_cpu(lambda x: F.conv1d(x, x), ones).item() == 1200


@pytest.mark.parametrize(("inputs", "outputs", "stride"), [(4, 4, 2), (20, 4, 2), (4, 3, 1), (4, 3, 3)])
def test_a_nan_reaches_only_its_own_outputs(inputs, outputs, stride):
    x = torch.ones(1, inputs, 4, 4)
    x[0, 0, 1, 2] = torch.nan
    matches_cpu(lambda x, weight: F.conv_transpose2d(x, weight, stride=stride), x, torch.ones(inputs, outputs, 3, 3))


def random_case(seed):
    choose = random.Random(seed).choice
    rank, groups = choose([1, 2, 2, 2, 3]), choose([1, 1, 1, 2, 5, 8])
    inputs, outputs = (1, choose([1, 1, 2])) if groups > 2 else (choose([1, 3, 4, 9]), choose([1, 3, 4, 9, 40, 120]))
    taps = [choose([1, 2, 3, 3, 5][: 7 - rank]) for _ in range(rank)]
    stride, dilation = ([choose(values) for _ in taps] for values in ([1, 1, 1, 2, 3], [1, 1, 1, 2]))
    spans = [(count - 1) * gap + 1 for count, gap in zip(taps, dilation)]
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    options["padding"] = [choose(range(span + 1)) for span in spans]
    space = [span + choose(range(2, [60, 16, 7][rank - 1])) for span in spans]
    if choose([True, False, False]):
        options["output_padding"] = [choose(range(step)) for step in stride]
        return (choose([1, 3]), outputs * groups, *space), (outputs * groups, inputs, *taps), options
    return (choose([1, 2, 4]), inputs * groups, *space), (outputs * groups, inputs, *taps), options


def check_linear(case, dtype):
    """With a gradient of small integers, every result is exact before it is rounded to `dtype`."""
    input_shape, weight_shape, options = case
    convolve = getattr(F, f"conv{'_transpose' * ('output_padding' in options)}{len(input_shape) - 2}d")
    x, weight = small_integers(input_shape, dtype), small_integers(weight_shape, dtype)

    def derivatives(x, weight, grad):
        # Some of the CPU's bfloat16 kernels round their partial sums.
        operands = [each.double() if each.is_cpu else each for each in (x, weight)]
        y = convolve(*operands, **options).to(dtype)
        return y, torch.autograd.grad(y, (x, weight), grad)

    shape = convolve(x.double(), weight.double(), **options).shape
    matches_cpu(derivatives, x, weight, small_integers(shape, dtype).detach(), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(int(os.environ.get("CONVOLUTIONS", "24"))))
def test_random_shapes(seed, monkeypatch):
    if seed % 2:  # The forms for large images.
        monkeypatch.setattr(fusion, "_LARGE", 1)
        monkeypatch.setattr(matrix_correlation, "_CACHED_WINDOWS", 100)
    if seed % 7 == 0:
        monkeypatch.setattr(matrix_correlation, "_MAX_WINDOWS", 100)
    check_linear(random_case(seed), torch.bfloat16 if seed % 3 == 0 else torch.float32)


@pytest.mark.parametrize("can_split", [False, True])
@pytest.mark.parametrize("groups", [1, 2])
def test_windows_too_large_to_write_out(can_split, groups, monkeypatch):
    monkeypatch.setattr(matrix_correlation, "_MAX_WINDOWS", 100)
    monkeypatch.setattr(matrix_correlation, "can_split", lambda ctx: can_split)
    options = {"groups": groups, "stride": (2, 3), "dilation": (3, 1), "padding": (1, 14)}
    check_linear(((2, 4, 14 + can_split, 6), (6, 4 // groups, 5, 13), options), torch.float32)


def compiled_gradients(input_shape, weight_shape, **options):
    x, weight = (torch.zeros(shape).to("xla").requires_grad_() for shape in (input_shape, weight_shape))
    y = getattr(F, f"conv{x.ndim - 2}d")(x, weight, padding=weight_shape[-1] // 2, **options)
    return program_of(list(torch.autograd.grad(y, (x, weight), y.detach()))).lower().compile()


@pytest.mark.parametrize(
    ("input_shape", "weight_shape", "groups"),
    [
        ((1, 256, 160, 160), (256, 256, 3, 3), 1),
        ((4, 128, 14, 14), (128, 128, 5, 5), 1),
        ((2, 1024, 7, 7), (1024, 32, 3, 3), 32),
    ],
)
def test_gradients_of_large_weights_are_in_the_order_that_the_library_takes(input_shape, weight_shape, groups):
    text = compiled_gradients(input_shape, weight_shape, groups=groups).as_text()
    assert set(re.findall(r"dim_labels=([\w>-]+)", text)) <= {"b01f_01io->b01f"}


def test_the_windows_of_a_narrow_output_are_written_a_few_at_a_time():
    all_windows = 32 * 4000 * 63 * 16 * 4
    usage = compiled_gradients((32, 32, 4000), (16, 32, 63)).memory_analysis()
    assert usage.temp_size_in_bytes < all_windows / 3


@pytest.mark.parametrize(("is_native", "outputs"), [(True, 5), (False, 6)])
def test_bfloat16_on_any_processor(is_native, outputs, monkeypatch):
    monkeypatch.setattr(processor, "multiplies_bfloat16", lambda: is_native)
    check_linear(((2, 4, 64, 64), (outputs, 4, 3, 3), {"padding": 1}), torch.bfloat16)


@pytest.mark.parametrize("groups", [1, 4])
def test_an_infinite_input_reaches_only_the_taps_that_see_it(groups):
    x = torch.ones(1, 4, 11, 11)
    x[0, 0, -1, -1] = x[0, 1, 0, 0] = torch.inf

    def derivatives(x, weight):
        y = F.conv2d(x, weight, padding=1, groups=groups)
        return y, torch.autograd.grad(y, weight, torch.ones_like(y))

    matches_cpu(derivatives, x, torch.ones(4, 4 // groups, 3, 3, requires_grad=True))

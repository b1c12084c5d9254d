"""torchvision's own ops on the device."""

import pytest
import torch
from harness import counting, matches_cpu, run_program
from padding.helpers import matches_cpu_at_each_size
from plugins.forms import forms_of

import lazyxla

ops = pytest.importorskip("torchvision").ops
pytestmark = pytest.mark.libraries

POOLS = {
    "roi_align": lambda x, boxes: ops.roi_align(x, boxes, (2, 3), 0.5, 2),
    "roi_align adaptive": lambda x, boxes: ops.roi_align(x, boxes, (2, 3), 0.5),
    "roi_align aligned": lambda x, boxes: ops.roi_align(x, boxes, (3, 2), 0.5, -1, aligned=True),
    "roi_pool": lambda x, boxes: ops.roi_pool(x, boxes, (2, 3), 0.5),
    "ps_roi_align": lambda x, boxes: ops.ps_roi_align(x, boxes, (2, 3), 0.5, 2),
    "ps_roi_align adaptive": lambda x, boxes: ops.ps_roi_align(x, boxes, (3, 2), 0.5),
    "ps_roi_pool": lambda x, boxes: ops.ps_roi_pool(x, boxes, (2, 3), 0.5),
}
each_pool = pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
needs_rotation = pytest.mark.skipif(
    not hasattr(torch.ops.torchvision, "box_iou_rotated"), reason="an older torchvision"
)


def boxes_within(count, span, seed=0):
    """Some stick out on either side."""
    corner, sides = torch.rand(2, count, 2, generator=torch.Generator().manual_seed(seed))
    corner = (corner - 0.15) * span
    return torch.cat([corner, corner + sides * span * 0.6 + 0.1], 1)


def regions(count, images, span, seed=0):
    return torch.cat([torch.arange(count)[:, None] % images, boxes_within(count, span, seed)], 1)


def with_gradients(function):
    def run(*args):
        result = function(*args)
        weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result)
        return result, torch.autograd.grad(result, [x for x in args if x.requires_grad], weights)

    return run


@pytest.mark.parametrize("imports", ["torch, torchvision, lazyxla", "torch, lazyxla, torchvision"])
def test_the_ops_get_their_kernels_in_either_order_of_imports(imports):
    body = """
        boxes = torch.tensor([[0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 8, 8.0]]).to("xla")
        kept = torchvision.ops.nms(boxes, boxes[:, 3], 0.5)
        pooled = torchvision.ops.roi_align(torch.ones(1, 1, 9, 9).to("xla"), [boxes[kept]], 1)
        print(kept.tolist(), pooled.flatten().tolist(), lazyxla.metrics.fallbacks())
    """
    done = run_program(body, imports=imports)
    assert done.stdout.strip() == "[2, 1] [1.0, 1.0] {}", done.stderr


def test_lazyxla_does_not_import_torchvision():
    body = "torch.ones(1).to('xla').item(); print([name for name in sys.modules if 'vision.' in name])"
    done = run_program(body, imports="sys, torch, lazyxla")
    assert done.stdout.strip() == "[]", done.stderr


def test_a_users_own_lowering_or_kernel_replaces_ours():
    body = """
        @lazyxla.register_lowering("torchvision::roi_align")
        def corner(x, boxes, *options):
            return x[:, :, :1, :1]

        torch.library.impl("torchvision::nms", "XLA", lambda boxes, scores, threshold: scores.argsort())
        x, boxes = torch.arange(5.0, 9).view(1, 1, 2, 2).to("xla"), torch.tensor([[0, 0, 2, 2.0]] * 2).to("xla")
        print(torchvision.ops.roi_align(x, [boxes[:1]], 1).item(), torchvision.ops.nms(boxes, x[0, 0, 0], 0.5).tolist())
    """
    done = run_program(body, imports="torch, lazyxla, torchvision")
    assert done.stdout.strip() == "5.0 [0, 1]", done.stderr


@each_pool
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pools(pool, dtype):
    x = torch.randn(2, 12, 11, 14, dtype=dtype).to(memory_format=torch.channels_last).requires_grad_()
    matches_cpu(with_gradients(pool), x, regions(40, 2, 30).to(dtype))


@each_pool
def test_pools_of_boxes_on_whole_pixels_and_of_no_area(pool):
    boxes = torch.randint(-6, 36, (200, 5), generator=torch.Generator().manual_seed(0)).float()
    boxes[:, 0], boxes[:, 3:] = 0, torch.maximum(boxes[:, 1:3], boxes[:, 3:])
    matches_cpu(with_gradients(pool), torch.randn(1, 6, 11, 14, requires_grad=True), boxes)


@each_pool
def test_pools_of_more_boxes_than_one_pass_takes(pool):
    x = torch.randn(3, 6 * 128, 6, 7, dtype=torch.float64, requires_grad=True)
    matches_cpu(with_gradients(pool), x, regions(101, 3, 14).double())


@each_pool
def test_pools_of_no_boxes(pool):
    matches_cpu(with_gradients(pool), torch.randn(2, 6, 5, 5, requires_grad=True), torch.zeros(0, 5))


@each_pool
def test_pools_at_changing_sizes(pool):
    matches_cpu_at_each_size(
        lambda new, n: pool(
            new(n // 2, 6, n + 3, 2 * n), regions(3 * n + 1, n // 2, 4 * n, n).to(new.device, new.dtype)
        )
    )


def test_a_box_much_larger_than_its_image():
    boxes = torch.tensor([[0, -900, -700, 800, 1000.0], [0, -3, -2, 1000, 4]], dtype=torch.float64)
    x = torch.rand(1, 2, 5, 6, dtype=torch.float64, requires_grad=True)
    matches_cpu(with_gradients(lambda x, boxes: ops.roi_align(x, boxes, 3)), x, boxes, atol=0, rtol=1e-9)


def test_roi_pool_gives_the_first_maximum_and_skips_nan():
    x = torch.randint(0, 2, (1, 3, 8, 8)).float()
    x[0, 1, ::2], x[0, 2] = torch.nan, -torch.inf
    matches_cpu(lambda x, boxes: torch.ops.torchvision.roi_pool(x, boxes, 1.0, 2, 2), x, regions(20, 1, 10))


def test_a_box_in_a_missing_image_raises():
    pooled = ops.roi_align(torch.ones(2, 1, 4, 4).to("xla"), torch.tensor([[2, 0, 0, 3, 3.0]]).to("xla"), 2)
    with pytest.raises(IndexError, match="a box is in image 2, but the batch has 2"):
        pooled.cpu()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda new: ops.nms(new(3, 5), new(3), 0.5), "boxes should have 4 elements"),
        (lambda new: ops.nms(new(3, 4), new(2), 0.5), "same number of elements"),
        (lambda new: ops.nms(new(3, 4), new(3).double(), 0.5), "same type as scores"),
        (lambda new: ops.nms(new(3, 4).long(), new(3).long(), 0.5), "not implemented for 'Long'"),
        (lambda new: ops.roi_align(new(1, 1, 4, 4), new(1, 5).double(), 2), "same (d?type|scalar type)"),
        (lambda new: torch.ops.torchvision.roi_align(new(1, 1, 4, 4), new(1, 4), 1, 2, 2, 2, True), r"\[K, 5\]"),
        (lambda new: ops.ps_roi_pool(new(1, 5, 4, 4), new(1, 5), 2), "must be a multiple"),
        (lambda new: ops.deform_conv2d(new(1, 1, 4, 4), new(1, 2, 3, 4), new(1, 1, 1, 1)), "offset output dims"),
        (lambda new: ops.deform_conv2d(new(1, 9, 999, 999), new(1, 2, 3, 4), new(1, 9, 1, 1)), "offset output dims"),
        pytest.param(
            lambda new: ops.box_iou(new(2, 4), new(2, 5), fmt="cxcywhr"), "should have 5 elements", marks=needs_rotation
        ),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_the_cpus_errors(call, message, device):
    with pytest.raises(RuntimeError, match=message):
        call(lambda *shape: torch.zeros(shape, device=device))


@pytest.mark.parametrize(
    ("images", "boxes", "size", "message"),
    [
        ((0, 4, 3, 3), (1, 5), 2, "has no pixels"),
        ((1, 4, 3, 3), (9, 2), 2, "rois must have shape"),
        ((4, 3, 3), (1, 5), 2, "input must have shape"),
        ((1, 4, 3, 3), (1, 5), 0, "must be positive"),
    ],
)
def test_calls_that_would_crash_the_cpus_kernel_raise(images, boxes, size, message):
    with pytest.raises(RuntimeError, match=message):
        torch.ops.torchvision.ps_roi_pool(torch.zeros(images).to("xla"), torch.zeros(boxes).to("xla"), 1.0, size, size)


@pytest.mark.optimized
@pytest.mark.parametrize("count", [0, 1, 50, 700])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nms(count, dtype):
    boxes, scores = boxes_within(count, 20).round().to(dtype), torch.randint(0, 9, (count,)).to(dtype)
    scores[3::17] = torch.nan
    # On whole pixels many overlaps equal a threshold, in one dtype or both.
    matches_cpu(lambda *args: [ops.nms(*args, limit) for limit in (-1, 0, 0.1, 0.3, 0.5, 0.7, 1)], boxes, scores)


def test_nms_of_a_chain_in_which_each_box_overlaps_the_next():
    left = torch.arange(300.0)
    boxes = torch.stack([left, left * 0, left + 2, left * 0 + 1], 1)
    assert len(matches_cpu(lambda *args: ops.nms(*args, 0.2), boxes, -left)) == 150


def test_batched_nms_at_changing_sizes():
    def suppress(new, n):
        boxes = boxes_within(30 * n, 20, n).to(new.device, new.dtype)
        return ops.batched_nms(boxes, new.constant(30 * n), new.below(3, 30 * n), 0.3)

    matches_cpu_at_each_size(suppress, sizes=(5, 12, 8, 9, 10, 11), compiles=None)


def test_a_new_number_of_boxes_or_threshold_compiles_nothing():
    for step, count in enumerate((50, 90, 70, 85, 60, 75)):
        with counting() as cost:
            matches_cpu(lambda *args: ops.nms(*args, 0.3 + step / 50), boxes_within(count, 20), torch.rand(count))  # noqa: B023
    assert cost.compiles == 0 and cost.counters["SizeRead"] == 1


def test_bounded_sizes_keep_nms_and_roi_align_in_one_program():
    def crops(x, boxes, scores):
        is_likely = scores > 0.2
        boxes = boxes[is_likely]
        return ops.roi_align(x, [boxes[ops.nms(boxes, scores[is_likely], 0.4)]], 2).square().sum()

    args = torch.randn(1, 3, 20, 20, requires_grad=True), boxes_within(60, 20), torch.rand(60)
    with lazyxla.dynamic_shapes(), counting() as cost:
        matches_cpu(with_gradients(crops), *args)
    assert cost.executions == 1 and "SizeRead" not in cost.counters


@needs_rotation
def test_rotated_boxes():
    def rotated(count, seed):
        return torch.rand(count, 5, generator=torch.Generator().manual_seed(seed)) * torch.tensor([9, 9, 6, 6, 720])

    def overlaps(a, b):
        return ops.box_iou(a, b, fmt="cxcywhr")

    want = matches_cpu(overlaps, rotated(60, 0), rotated(50, 1))
    assert torch.equal(overlaps(rotated(60, 0).to("xla"), rotated(50, 1).to("xla")).cpu() == 0, want == 0)
    upright = rotated(40, 2).round().double()
    upright[:, 4] = upright[:, 4] % 4 * 90
    matches_cpu(overlaps, upright, upright)
    matches_cpu(overlaps, upright[:0], upright)
    matches_cpu_at_each_size(lambda new, n: overlaps(rotated(n, n).to(new.device), rotated(2 * n, 0).to(new.device)))


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize("spread", [0, 2])
def test_deform_conv2d(has_mask, spread):
    def convolve(x, offset, weight, bias, mask=None):
        return ops.deform_conv2d(x, offset, weight, bias, stride=(2, 1), padding=(1, 2), dilation=(1, 2), mask=mask)

    shapes = [(2, 6, 7, 5), (2, 3 * 12, 4, 7), (4, 3, 3, 2), (4,), (2, 3 * 6, 4, 7)][: 4 + has_mask]
    args = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    args[1] *= spread
    matches_cpu(with_gradients(convolve), *(x.requires_grad_() for x in args))


def test_deform_conv2d_of_an_empty_batch():
    args = torch.randn(0, 2, 4, 4), torch.randn(0, 18, 2, 2), torch.randn(3, 2, 3, 3)
    matches_cpu(with_gradients(ops.deform_conv2d), *(x.requires_grad_() for x in args))


@pytest.mark.parametrize("has_mask", [False, True])
def test_deform_conv2d_at_changing_sizes(has_mask):
    def convolve(new, n):
        mask = new(n // 2, 9, n - 2, 2 * n - 2) if has_mask else None
        return new.module(ops.DeformConv2d, 2, 3, 3)(new(n // 2, 2, n, 2 * n), new(n // 2, 18, n - 2, 2 * n - 2), mask)

    matches_cpu_at_each_size(convolve)


def test_multi_scale_roi_align():
    def pool(fine, coarse, first, second):
        layer = ops.MultiScaleRoIAlign(["fine", "coarse"], 3, 2, canonical_scale=32, canonical_level=3)
        return layer({"fine": fine, "coarse": coarse}, [first, second], [(64, 64)] * 2)

    maps = [torch.randn(2, 4, size, size, requires_grad=True) for size in (16, 8)]
    matches_cpu(with_gradients(pool), *maps, boxes_within(9, 90), boxes_within(5, 90, 1))


@each_pool
def test_autocast_pools_in_float32(pool):
    x, boxes = torch.randn(1, 6, 9, 9).bfloat16(), regions(7, 1, 18)
    with torch.autocast("xla"):
        got = pool(x.to("xla"), boxes.to("xla"))
    torch.testing.assert_close(got.cpu(), pool(x.float(), boxes).bfloat16())


def test_autocast_suppresses_and_convolves_in_float32():
    boxes, scores = boxes_within(30, 20), torch.rand(30).bfloat16()
    x, offset, weight = torch.randn(1, 2, 5, 5).bfloat16(), torch.randn(1, 18, 3, 3), torch.randn(2, 2, 3, 3)
    with torch.autocast("xla"):
        got = (
            ops.nms(boxes.to("xla"), scores.to("xla"), 0.3),
            ops.deform_conv2d(*(t.to("xla") for t in (x, offset, weight))),
        )
    want = ops.nms(boxes, scores.float(), 0.3), ops.deform_conv2d(x.float(), offset, weight).bfloat16()
    torch.testing.assert_close(lazyxla.to_cpu(got), want)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerators_forms(platform):
    with forms_of(platform):
        matches_cpu(lambda *args: ops.nms(*args, 0.4), boxes_within(2100, 50), torch.rand(2100))
        for pool in POOLS.values():
            matches_cpu(with_gradients(pool), torch.randn(2, 6, 9, 9, requires_grad=True), regions(9, 2, 18))


def test_the_ops_run_inside_torch_compile():
    def crops(x, boxes, scores):
        return ops.roi_align(x * 2, [boxes[ops.nms(boxes, scores, 0.4)]], 2)

    def compiled(x, *rest):
        return (crops if x.is_cpu else torch.compile(crops, backend="openxla"))(x, *rest)

    matches_cpu(
        with_gradients(compiled), torch.randn(1, 3, 9, 9, requires_grad=True), boxes_within(20, 9), torch.rand(20)
    )

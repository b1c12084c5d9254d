"""torchvision's detectors and transforms on the device."""

import copy
import random

import pytest
import torch
from harness import counting, matches_cpu
from torch import nn

import lazyxla

torchvision = pytest.importorskip("torchvision")
detection, v2 = torchvision.models.detection, pytest.importorskip("torchvision.transforms.v2")
pytestmark = pytest.mark.libraries

#: Multiples of the detectors' own padding, whose equal scores `topk` may put in any order.
IMAGE_SIZES = (64, 96), (96, 64), (64, 128), (64, 64), (128, 64)
#: The samplers then take every candidate, so that their random numbers, which are not the CPU's, do not matter.
TAKES_ALL = {"rpn_batch_size_per_image": 10_000, "box_batch_size_per_image": 1000}
COMMON = {"num_classes": 3, "min_size": 64, "max_size": 128}


class Pyramid(nn.Module):
    out_channels = 8

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 8, 3, 2, 1)

    def forward(self, images):
        fine = self.fine(images).tanh()
        return {"0": fine, "1": self.coarse(fine).tanh()}


def anchors():
    return detection.anchor_utils.AnchorGenerator(((16,), (40,)), ((0.5, 1, 2),) * 2)


def pool():
    return torchvision.ops.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=24)


def two_stages(kind=detection.FasterRCNN, **options):
    limits = {f"rpn_post_nms_top_n_{mode}": 30 for mode in ("train", "test")} | {"box_detections_per_img": 4}
    return kind(
        Pyramid(), rpn_anchor_generator=anchors(), box_roi_pool=pool(), **COMMON, **TAKES_ALL, **limits, **options
    )


def ssd():
    boxes = detection.anchor_utils.DefaultBoxGenerator([[2], [2]])
    backbone = Pyramid()
    backbone.out_channels = [8, 8]
    return detection.ssd.SSD(backbone, boxes, (64, 64), 3, detections_per_img=10)


def one_stage(kind, **options):
    backbone = Pyramid()
    backbone.coarse, backbone.fine, backbone.out_channels = nn.Conv2d(32, 32, 3, 2, 1), nn.Conv2d(3, 32, 8, 8), 32
    model = kind(backbone, **COMMON, **options, score_thresh=0.0, detections_per_img=10)
    for weight in model.head.classification_head.parameters():
        if weight.dim() == 4:  # With the library's small weights, the scores would differ only by rounding.
            nn.init.kaiming_uniform_(weight)
    return model


DETECTORS = {
    "Faster R-CNN": two_stages,
    "Mask R-CNN": lambda: two_stages(detection.MaskRCNN, mask_roi_pool=pool(), mask_head=nn.Conv2d(8, 256, 1)),
    "Keypoint R-CNN": lambda: two_stages(
        detection.KeypointRCNN, keypoint_roi_pool=pool(), keypoint_head=nn.Conv2d(8, 512, 1), num_keypoints=2
    ),
    "RetinaNet": lambda: one_stage(detection.RetinaNet, anchor_generator=anchors()),
    "FCOS": lambda: one_stage(
        detection.FCOS, anchor_generator=detection.anchor_utils.AnchorGenerator(((8,), (16,)), ((1.0,),) * 2)
    ),
    "SSD": ssd,
}


def batch(size, counts):
    def target(count):
        corner, sides = (torch.rand(2, count, 2) * torch.tensor([0.5, 0.3])[:, None, None]) * torch.tensor(size[::-1])
        points = corner[:, None] + torch.rand(count, 2, 2) * 12
        return {
            "boxes": torch.cat([corner, corner + sides + 12], 1),
            "labels": torch.randint(1, 3, (count,)),
            "masks": torch.randint(0, 2, (count, *size), dtype=torch.uint8),
            "keypoints": torch.cat([points, torch.ones(count, 2, 1)], 2),
        }

    return [torch.rand(3, *size) for _ in counts], list(map(target, counts))


def train_step(model, optimizer, images, targets):
    losses = model.train()(images, targets)
    optimizer.zero_grad()
    sum(losses.values()).backward()
    optimizer.step()
    return {name: loss.detach() for name, loss in losses.items()}


def predict(model, images):
    with torch.no_grad():
        return model.eval()(images)


class Pair:
    """One model on the CPU and on the device. Each method compares the two, and says how many programs it compiled."""

    def __init__(self, make):
        torch.manual_seed(0)
        self.cpu = make()
        self.xla = copy.deepcopy(self.cpu).to("xla")
        self.optimizers = [torch.optim.SGD(model.parameters(), 0.003, 0.9) for model in (self.cpu, self.xla)]

    def train(self, data):
        want = train_step(self.cpu, self.optimizers[0], *data)
        return self._compare(lambda: train_step(self.xla, self.optimizers[1], *lazyxla.to_device(data)), want)

    def predict(self, images):
        return self._compare(lambda: predict(self.xla, lazyxla.to_device(images)), predict(self.cpu, images))

    def _compare(self, on_device, want):
        with counting() as cost:
            got = lazyxla.to_cpu(on_device())
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(lazyxla.to_cpu(self.xla.state_dict()), self.cpu.state_dict())
        assert not cost.fallbacks
        return cost.compiles


@pytest.mark.parametrize("make", DETECTORS.values(), ids=DETECTORS)
def test_a_detector_trains_and_predicts(make):
    pair = Pair(make)
    pair.train(batch(IMAGE_SIZES[0], (3, 0)))
    pair.predict(batch(IMAGE_SIZES[0], (0, 0))[0])


class LateCompiles(AssertionError):
    """Sets the known failure apart from a wrong value."""


LONG_TAIL = pytest.mark.xfail(
    raises=LateCompiles, reason="each new pattern of counts that are 0, 1 or equal by chance compiles one small program"
)


@pytest.mark.parametrize(
    ("sizes", "predicts"),
    [
        pytest.param(IMAGE_SIZES[:1], True, id="one size"),
        pytest.param(IMAGE_SIZES, False, id="training at changing sizes"),
        pytest.param(IMAGE_SIZES, True, id="predicting at changing sizes", marks=LONG_TAIL),
    ],
)
def test_faster_rcnn_stops_compiling(sizes, predicts):
    pair, rng = Pair(two_stages), random.Random(0)
    batches = [batch(rng.choice(sizes), [rng.randint(1, 6) for _ in range(2)]) for _ in range(36)]
    for compiles in list(map(pair.train, batches)), [pair.predict(images) for images, _ in batches if predicts]:
        # One is allowed, for a count that changes, or is 0 or 1, for the first time.
        if sum(compiles[10:]) > 1:
            raise LateCompiles(compiles)


F = v2.functional
TRANSFORMS = {
    "resize": lambda x: F.resize(x, [11, 30]),
    "resize bicubic": lambda x: F.resize(x, [30, 11], v2.InterpolationMode.BICUBIC),
    "crop and flip": lambda x: F.horizontal_flip(F.resized_crop(x, 2, 3, 12, 14, [8, 8])),
    "pad": lambda x: F.pad(x, [1, 2], padding_mode="symmetric"),
    "rotate": lambda x: F.rotate(x, 33.0, v2.InterpolationMode.BILINEAR, expand=True),
    "perspective": lambda x: F.perspective(x, None, None, coefficients=[1.1, 0.1, 1, 0.05, 0.9, 2, 0.003, 0.001]),
    "colour": lambda x: F.adjust_hue(F.adjust_contrast(F.adjust_saturation(x, 1.4), 0.7), 0.2),
    "blur and sharpen": lambda x: F.adjust_sharpness(F.gaussian_blur(x, [3, 5]), 2.0),
    "tones": lambda x: F.autocontrast(F.solarize(F.adjust_gamma(x, 0.8), 0.6)),
    "normalize and erase": lambda x: F.erase(F.normalize(x, [0.4] * 3, [0.2] * 3), 1, 2, 5, 6, x.new_zeros(1)),
    "equalize": lambda x: F.equalize(F.posterize(F.to_dtype(x, torch.uint8, scale=True), 6)),
}


@pytest.mark.optimized
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms(transform):
    matches_cpu(transform, torch.rand(2, 3, 19, 23))


def test_a_random_pipeline_moves_boxes_and_masks_with_the_image():
    pipeline = v2.Compose(
        [
            v2.RandomZoomOut(p=1),
            v2.RandomIoUCrop(),
            v2.RandomHorizontalFlip(1),
            v2.SanitizeBoundingBoxes(),
            v2.Resize([24, 24]),
        ]
    )
    (image,), (target,) = batch((40, 50), (5,))

    def transform(image, boxes, masks, labels):
        torch.default_generator.manual_seed(3)
        kinds = torchvision.tv_tensors
        boxes = kinds.BoundingBoxes(boxes, format="XYXY", canvas_size=(40, 50))
        image, moved = pipeline(kinds.Image(image), {"boxes": boxes, "masks": kinds.Mask(masks), "labels": labels})
        return [x.as_subclass(torch.Tensor) for x in (image, *moved.values())]

    matches_cpu(transform, image, target["boxes"], target["masks"], target["labels"])

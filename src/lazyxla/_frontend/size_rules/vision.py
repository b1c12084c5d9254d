"""Rules for torchvision's ops. They are loaded when torchvision is."""

from lazyxla._frontend.size_rules.arithmetic import Shape, divided, require, same
from lazyxla._frontend.size_rules.table import renames, size_rule
from lazyxla._frontend.size_rules.windows import convolution

renames(
    """torchvision::_roi_align_backward torchvision::_roi_pool_backward
    torchvision::_ps_roi_align_backward torchvision::_ps_roi_pool_backward""",
    sizes=("batch_size", "channels", "height", "width"),
)
renames("torchvision::_deform_conv2d_backward")


@size_rule("lazyxla::rank_boxes")
def rank_boxes(boxes: Shape) -> None:
    same(boxes[1], 4)


@size_rule("torchvision::box_iou_rotated")
def box_iou_rotated(first: Shape, second: Shape) -> None:
    same((first[1], second[1]), (5, 5))


@size_rule("torchvision::roi_align torchvision::roi_pool")
def roi_pool(images: Shape, boxes: Shape, scale: float, rows: int, columns: int) -> Shape:
    return boxes[0], images[1], rows, columns


@size_rule("torchvision::ps_roi_align torchvision::ps_roi_pool")
def ps_roi_pool(images: Shape, boxes: Shape, scale: float, rows: int, columns: int) -> Shape:
    return boxes[0], divided(images[1], rows * columns), rows, columns


@size_rule("torchvision::deform_conv2d")
def deform_conv2d(
    x: Shape,
    weight: Shape,
    offset: Shape,
    mask: Shape,
    bias: Shape,
    stride_y: int,
    stride_x: int,
    padding_y: int,
    padding_x: int,
    dilation_y: int,
    dilation_x: int,
    groups: int,
    offset_groups: int,
    uses_mask: bool,
) -> Shape:
    stride, padding, dilation = (stride_y, stride_x), (padding_y, padding_x), (dilation_y, dilation_x)
    require(min(*stride, *dilation, groups, offset_groups) > 0 and min(padding) >= 0)
    batch, _, *space = shape = convolution(x, weight, bias, stride, padding, dilation, False, (0, 0), groups)
    divided(weight[0], groups)
    divided(x[1], offset_groups)
    taps = offset_groups * weight[2] * weight[3]
    same(offset, (batch, 2 * taps, *space))
    if uses_mask:
        same(mask, (batch, taps, *space))
    return shape

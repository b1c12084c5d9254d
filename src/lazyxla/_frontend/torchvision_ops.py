"""The device's kernels for torchvision's ops. This module is imported only once torchvision has defined them."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._frontend import fallback, kernel_table, recorder
from lazyxla._frontend.kernels import autocast
from lazyxla._frontend.op_rules import OP_RULES
from lazyxla._frontend.size_rules import REFUSALS, vision
from lazyxla._frontend.sizes import padded
from lazyxla._lowering import vision as lowerings
from lazyxla._lowering.registry import LOWERINGS
from lazyxla._lowering.vision.region_pooling import POOLS
from lazyxla._torch_private import OpOverload

#: PyTorch removes a library's ops when it dies.
_own_ops = torch.library.Library("lazyxla", "FRAGMENT")


def _rank_boxes_on_cpu(boxes: Tensor, scores: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    kept = torch.ops.torchvision.nms(boxes, scores, threshold)
    order = scores.argsort(descending=True, stable=True)
    return order, torch.isin(order, kept)


def _nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """The number of survivors is that of a mask's true elements, and is read or left dynamic as any other such."""
    order, survives = torch.ops.lazyxla.rank_boxes(boxes, scores, threshold)
    kept: Tensor = order[survives]
    return kept


def _pooling_kernel(name: str) -> Callable[..., Any]:
    """Refuses the calls for which the CPU's kernel, which gives the results' types, would read out of bounds."""
    record = recorder.recording_kernel(name, name)

    def pool(images: Tensor, boxes: Tensor, scale: float, rows: int, columns: int, *options: object) -> Any:
        if images.dim() != 4:
            raise RuntimeError(f"{name}: input must have shape [N, C, H, W], but got {list(images.shape)}")
        if boxes.dim() != 2 or boxes.shape[1] != 5:
            raise RuntimeError(f"{name}: rois must have shape as Tensor[K, 5], but got {list(boxes.shape)}")
        if "ps_roi" in name and min(rows, columns) <= 0:
            raise RuntimeError(f"{name}: the output size must be positive, but got {(rows, columns)}")
        batch, _, *space = images.shape
        if any(type(size) is int and size == 0 for size in (batch, *space)) and len(boxes):
            raise RuntimeError(f"{name}: there are boxes, but the input of shape {list(images.shape)} has no pixels")
        return record(images, boxes, scale, rows, columns, *options)

    return pool


def _deform_conv2d_kernel(name: str) -> Callable[..., Any]:
    """torchvision's meta kernel, which stands in for the CPU's at large sizes, checks nothing."""
    record = recorder.recording_kernel(name, name)

    def convolve(*args: Any) -> Any:
        if not any(map(padded.is_symbolic, args[:5])):
            try:
                shapes: list[Any] = [tuple(x.shape) for x in args[:5]]
                vision.deform_conv2d(*shapes, *args[5:])
            except REFUSALS:
                return fallback.run_on_cpu(_torch_private.find_op(name), *args)  # For its error.
        return record(*args)

    return convolve


def _in_float32_and_back(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, object]) -> object:
    """As torchvision does on CUDA, where the result has the dtype of the images."""
    result: Any = autocast.in_float32(op, args, kwargs)
    return (result[0].to(args[0].dtype), result[1]) if isinstance(result, tuple) else result.to(args[0].dtype)


def _is_ours(name: str) -> bool:
    return name == "lazyxla::rank_boxes" or name.startswith("torchvision::")


def register() -> None:
    """Hands the kernels to the dispatcher, but for the ops that this release of torchvision lacks."""
    for family in pkgutil.iter_modules(lowerings.__path__):
        importlib.import_module(f"{lowerings.__name__}.{family.name}")
    _own_ops.define("rank_boxes(Tensor boxes, Tensor scores, float threshold) -> (Tensor, Tensor)")
    _own_ops.impl("rank_boxes", _rank_boxes_on_cpu, "CPU")

    pools, convolution = [f"torchvision::{name}" for name in POOLS], "torchvision::deform_conv2d"
    kernel_table.declare("torchvision::nms", _nms)
    kernel_table.declare(convolution, _deform_conv2d_kernel(convolution))
    autocast.declare("torchvision::nms", autocast.in_float32)
    for name in pools:
        kernel_table.declare(name, _pooling_kernel(name))
    for name in *pools, convolution:
        autocast.declare(name, _in_float32_and_back)
    for name in filter(_is_ours, LOWERINGS):
        recorder.declare_recording_kernels(name)
    kernel_table.register_as_defaults(list(filter(_is_ours, OP_RULES)))

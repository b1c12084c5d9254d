"""The shape, strides and dtype of a tensor, interned so that the hot path compares them by identity."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import TypeAlias

import torch

from lazyxla._backend import platform
from lazyxla._ir.op import Spec, leaf_op_of
from lazyxla._ir.window import storage_order
from lazyxla._lowering import platforms
from lazyxla._lowering.dtypes import TO_NUMPY
from lazyxla._tables import TABLE_LIMIT, WeakTable, remember

#: Below this, the bytes of a tensor of any dtype can be counted in 64 bits, so PyTorch has no objection to its size.
MAX_ELEMENTS = 1 << 56


class Symbolic(Exception):
    """A kernel for fixed sizes met a dynamic one. It has changed nothing yet."""


class Layout:
    """How a tensor of fixed size lies in its storage, apart from its offset. Get one from `layout` or `layout_of`."""

    __slots__ = (
        "__weakref__",
        "dtype",
        "extent",
        "is_complex",
        "is_contiguous",
        "is_dense",
        "leaf_op",
        "nbytes",
        "numel",
        "pattern",
        "shape",
        "spec",
        "stride",
    )

    def __init__(self, shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> None:
        if dtype not in TO_NUMPY:
            raise TypeError(f"The xla device has no {dtype} tensors, because XLA has no such type")
        if dtype.is_complex and platforms.lacks(platform.name(), TO_NUMPY[dtype]):
            raise TypeError(f"The {platform.name().upper()} platform has no {dtype} tensors")
        self.shape, self.stride, self.dtype = shape, stride, dtype
        self.is_complex = dtype.is_complex
        self.leaf_op = leaf_op_of(Spec(shape, dtype))
        self.spec = self.leaf_op.spec
        self.numel = math.prod(shape)
        self.is_contiguous = stride == contiguous_strides(shape)
        #: How many elements of its storage the tensor spans.
        self.extent = self.numel
        #: Every element of the span is in the tensor exactly once.
        self.is_dense = True
        if self.numel and not self.is_contiguous:
            self.extent = 1 + sum(map(operator.mul, shape, stride)) - sum(stride)
            self.is_dense = self.extent == self.numel and _is_dense(shape, stride)
        self.nbytes = self.extent * dtype.itemsize
        #: The layout without its sizes, once `stride_patterns.pattern_of` has been asked for that.
        self.pattern: tuple[object, ...] | None = None

    @property
    def overlaps_itself(self) -> bool:
        return self.numel > 0 and any(size > 1 and step == 0 for size, step in zip(self.shape, self.stride))

    def on_meta(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")


#: The layouts of one of the things that an op returns or writes: a tensor, a list of tensors, or nothing.
Layouts: TypeAlias = "Layout | tuple[Layouts, ...] | list[Layouts] | None"


def _is_dense(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    expected = 1
    for dim in reversed(storage_order(stride)):
        if shape[dim] != 1 and stride[dim] != expected:
            return False
        expected *= shape[dim]
    return True


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size if size > 1 else 1
    strides.reverse()
    return tuple(strides)


_Numbers: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]

#: The layouts that were asked for lately.
LAYOUTS: dict[_Numbers, Layout] = {}
#: Every layout in use. A weight keeps its layout for life, and must still find the same one after `LAYOUTS` is emptied.
_alive: WeakTable[_Numbers, Layout] = WeakTable()


def layout(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Layout:
    """The one layout with these numbers. Raises `Symbolic` if any is a dynamic size."""
    key = (tuple(shape), tuple(stride), dtype)
    try:
        known = LAYOUTS.get(key)
    except TypeError:  # A SymInt has no hash.
        raise Symbolic from None
    return known or remember(LAYOUTS, key, _alive.get(key) or _alive.add(key, Layout(*key)))


def layout_of(tensor: torch.Tensor) -> Layout:
    return layout(tensor.size(), tensor.stride(), tensor.dtype)


def contiguous(shape: Sequence[int], dtype: torch.dtype) -> Layout:
    return layout(shape, contiguous_strides(shape), dtype)


@functools.lru_cache(TABLE_LIMIT)
def like(source: Layout, dtype: torch.dtype, memory_format: torch.memory_format | None = None) -> Layout:
    """The layout of `torch.empty_like`."""
    if source.is_dense and memory_format in (None, torch.preserve_format):
        return layout(source.shape, source.stride, dtype)
    if memory_format == torch.contiguous_format:
        return contiguous(source.shape, dtype)
    return layout_of(torch.empty_like(source.on_meta(), dtype=dtype, memory_format=memory_format))

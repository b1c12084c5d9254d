"""Making, copying and moving dynamic tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lazyxla import _torch_private
from lazyxla._containers import map_tensors
from lazyxla._engine import transfer
from lazyxla._frontend import device_index, host, storage
from lazyxla._frontend.kernels import memory
from lazyxla._frontend.layout import contiguous, like
from lazyxla._frontend.sizes import expr, in_graph, on_host, padded, strides, view_ops
from lazyxla._frontend.sizes.expr import Dim, bound
from lazyxla._frontend.sizes.padded import NoRule, Padded
from lazyxla._frontend.sizes.rule_table import tensor_rule
from lazyxla._frontend.sizes.shape_checks import aligned_with, unify, valid_size
from lazyxla._frontend.sizes.sym_node import Integer, dims, from_torch, to_torch


@tensor_rule("empty", "_efficientzerotensor")
def empty(size: Sequence[int], **options: Any) -> Tensor:
    if options["device"] is not None and options["device"].type != "xla":
        raise NoRule
    shape = list(map(valid_size, dims(size)))
    return padded.to_tensor(padded.from_buffer(torch.empty(list(map(bound, shape)), **options), shape), "empty")


@tensor_rule("new_empty")
def new_empty(x: Tensor, size: Sequence[int], **options: Any) -> Tensor:
    return empty(size, **options | {"dtype": options["dtype"] or x.dtype, "device": options["device"] or x.device})


@tensor_rule("empty_like")
def empty_like(x: Tensor, **options: Any) -> Tensor:
    if options["device"] is not None and options["device"].type != "xla":
        raise NoRule
    value = padded.read(x)
    return padded.to_tensor(
        padded.from_buffer(torch.empty_like(value.to_buffer(), **options), value.shape), "empty_like"
    )


@tensor_rule("empty_strided")
def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    shape, steps = tuple(map(valid_size, dims(size))), dims(stride)
    device_index.check(options["device"])
    dtype = options["dtype"] or torch.get_default_dtype()
    if strides.is_dense(shape, steps):
        return padded.new_tensor(None, shape, strides.order_of(steps), dtype, "empty_strided")
    extent = expr.maximum(1 + sum((size - 1) * step for size, step in zip(shape, steps)), 0)
    return padded.alias(torch.empty([to_torch(extent)], **options), shape, steps, 0)


@tensor_rule("new_empty_strided")
def new_empty_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    return torch.empty_strided(size, stride, dtype=options["dtype"] or x.dtype, device=options["device"] or x.device)


@tensor_rule("arange")
def arange(*numbers: Any, dtype: torch.dtype | None, device: torch.device | None, **_: object) -> Tensor:
    start, end, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    first, last, stride = map(from_torch, (start, end, step))
    if not all(map(expr.is_integer, (first, last))) or not isinstance(stride, int) or stride == 0:
        raise NoRule
    distance = (last - first) * (1 if stride > 0 else -1)
    message = "upper bound and lower bound inconsistent with step sign"
    in_graph.require(expr.compare("ge", distance, 0), RuntimeError, message)
    count = valid_size(expr.maximum((distance + (abs(stride) - 1)) // abs(stride), 0))
    values = torch.arange(bound(count), device=device)
    if (first, stride) != (0, 1):
        values = values * stride + start
    return padded.to_tensor(padded.from_buffer(values.to(dtype or torch.int64), [count]), "arange")


@tensor_rule("clone", "_to_copy")
def to_copy(x: Tensor, *, memory_format: torch.memory_format | None, **options: Any) -> Tensor:
    dtype, device = options.get("dtype"), options.get("device")
    if device is not None and device.type != "xla":
        return download(x).to(device, dtype, memory_format=memory_format or torch.preserve_format)
    memory.check_placement(options.get("layout"), device)
    value = padded.read(x)
    new = like(value.layout, dtype or x.dtype, memory_format)
    node = value.node if new.dtype == x.dtype else storage.convert(value.node, new)
    return padded.to_tensor(Padded(node, new, value.shape), "to")


def download(x: Tensor) -> Tensor:
    """A CPU tensor with the real elements. The padding is cut off on the host, where a new size compiles nothing."""
    value = padded.read(x)
    on_host.read_all(value.shape, also=[value.node])
    shape = tuple(map(on_host.read, value.shape))
    result = host.empty_on_cpu(padded.dense_like(shape, value.layout))
    transfer.download(value.node, result, lambda buffer: buffer[tuple(map(slice, shape))])
    return result


@tensor_rule("copy")
def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not storage.is_xla(target):
        return target.copy_(download(source))
    if not isinstance(source, Tensor):
        return target.fill_(source)
    shape = dims(target.shape)
    if storage.is_xla(source):
        value = aligned_with(padded.read(source), shape)
    else:
        value = _upload(source, shape[len(shape) - source.dim() :], target.dtype)
    if math.prod(map(bound, shape)):
        padded.write(target, value)
    return target


def _upload(source: Tensor, shape: Sequence[Dim], dtype: torch.dtype) -> Padded:
    """Pads on the host, where a new size compiles nothing."""
    if len(shape) != source.dim():
        raise NoRule
    shape = [size if on_host.are_equal(size, n) else unify(1, n) for size, n in zip(shape, source.shape)]
    layout = contiguous(list(map(bound, shape)), dtype)
    with _torch_private.plain_dispatch():
        buffer = torch.zeros(layout.shape, dtype=dtype, device="cpu")
        buffer[tuple(map(slice, source.shape))] = source.detach()
    return Padded(transfer.upload(buffer, layout.leaf_op), layout, tuple(shape))


@tensor_rule("_local_scalar_dense")
def item(x: Tensor) -> complex:
    return padded.read(x).resized([1] * x.dim()).to_buffer().item()


@tensor_rule("set")
def set_(
    x: Tensor,
    source: Tensor | UntypedStorage | None = None,
    offset: Integer = 0,
    size: Sequence[int] | None = None,
    stride: Sequence[int] = (),
) -> Tensor:
    if isinstance(source, Tensor):
        if source.dtype != x.dtype:
            raise RuntimeError(f"Could not set tensor of type {source.dtype} to a tensor of type {x.dtype}")
        offset, size, stride, source = source.storage_offset(), source.shape, source.stride(), source.untyped_storage()
    elif source is None:
        source, size = torch.empty(0, device=x.device).untyped_storage(), [0]
    elif size is None:
        size = [padded.fix_storage(source)[1].nbytes // x.dtype.itemsize]
    stride = stride or list(map(to_torch, strides.dense_strides(dims(size))))
    _torch_private.set_symbolic_storage(x, source, offset, size, stride)
    return x


@tensor_rule("resize")
def resize_(x: Tensor, size: Sequence[int], *, memory_format: torch.memory_format | None) -> Tensor:
    if dims(size) == dims(x.shape) and memory_format is None:
        return x
    layout = memory.new_layout(list(map(int, size)), None, x.dtype, memory_format)
    held, offset = x.untyped_storage(), int(x.storage_offset())
    needed = offset * x.dtype.itemsize + layout.nbytes
    storage.resize(held, max(needed, padded.fix_storage(held)[1].nbytes))
    return set_(x, held, offset, layout.shape, layout.stride)


@tensor_rule("resize_as")
def resize_as_(x: Tensor, other: Tensor, *, memory_format: torch.memory_format | None) -> Tensor:
    return resize_(x, other.shape, memory_format=None if memory_format == torch.preserve_format else memory_format)


@tensor_rule("squeeze")
def squeeze_(x: Tensor, which: int | Sequence[int] | None = None) -> Tensor:
    return set_(x, view_ops.squeeze(x, which))


def _register_copy_of(view: str) -> None:
    def copy(*args: object, **kwargs: object) -> object:
        views = getattr(torch.ops.aten, view)(*args, **kwargs)
        return map_tensors(views, lambda x: x.clone(memory_format=torch.contiguous_format))

    tensor_rule(f"{view}_copy")(copy)


_COPIED_VIEWS = """alias diagonal expand narrow permute select slice split split_with_sizes squeeze t transpose unbind
    unfold unsqueeze""".split()  # noqa: SIM905
for _view in _COPIED_VIEWS:
    _register_copy_of(_view)


@tensor_rule("view_copy")
def view_copy(x: Tensor, size: Sequence[int] | torch.dtype) -> Tensor:
    if isinstance(size, torch.dtype):
        raise NoRule
    return x.clone(memory_format=torch.contiguous_format).view(size)


@tensor_rule("equal")
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())

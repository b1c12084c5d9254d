"""View ops on dynamic sizes, which PyTorch's own kernels refuse. Each only works out sizes, strides and an offset."""

from collections.abc import Sequence

from torch import Tensor

from lazyxla._frontend.sizes import exact, expr, in_graph, on_host, strides
from lazyxla._frontend.sizes.expr import Dim
from lazyxla._frontend.sizes.padded import NoRule, alias, strided_parts
from lazyxla._frontend.sizes.rule_table import view_rule
from lazyxla._frontend.sizes.shape_checks import is_one, require_equal, valid_size, with_size, wrap_dim
from lazyxla._frontend.sizes.sym_node import Integer, dims, from_torch


@view_rule("as_strided", "_reshape_alias")
def as_strided(x: Tensor, size: Sequence[Integer], stride: Sequence[Integer], offset: Integer | None = None) -> Tensor:
    return alias(x, dims(size), dims(stride), from_torch(x.storage_offset() if offset is None else offset))


@view_rule("view", "_unsafe_view")
def view(x: Tensor, size: Sequence[Integer]) -> Tensor:
    shape, stride, offset = strided_parts(x)
    new, total = dims(size), strides.numel(shape)
    known = strides.numel([valid_size(size) for size in new if size != -1])
    if new.count(-1) == 1 and known != 0:
        message = f"view: a shape with -1 is invalid for input of size {{value}}: {list(new)}"
        in_graph.require(expr.compare("eq", expr.modulo(total, known), 0), RuntimeError, message, total)
        new = with_size(new, new.index(-1), total // known)
    elif -1 in new:
        raise NoRule
    elif known != total and strides.is_contiguous(shape, stride):
        require_equal(known, total, f"view: shape {list(new)} is invalid for input of size {total}")
    elif not on_host.are_equal(known, total):
        raise NoRule
    new_stride = strides.for_view(shape, stride, new)
    if new_stride is None:
        raise NoRule
    return alias(x, new, new_stride, offset)


@view_rule("expand")
def expand(x: Tensor, size: Sequence[Integer], implicit: bool = False) -> Tensor:
    if exact.thread.is_making_view:
        return exact.alias(x)
    shape, stride, offset = strided_parts(x)
    new, added = list(dims(size)), len(size) - len(shape)
    if added < 0 or -1 in new[:added]:
        raise NoRule
    new_stride: list[Dim] = [0] * added
    for dim, (old, step) in enumerate(zip(shape, stride), added):
        new[dim] = old if new[dim] == -1 else new[dim]
        keeps = old == new[dim] or (old != 1 and on_host.are_equal(old, new[dim]))
        if not keeps and not is_one(old):
            raise NoRule
        new_stride.append(step if keeps else 0)
    return alias(x, list(map(valid_size, new)), new_stride, offset)


@view_rule("permute")
def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    order = [wrap_dim(dim, x.dim()) for dim in order]
    if sorted(order) != list(range(x.dim())):
        raise NoRule
    return _keeping(x, order)


def _keeping(x: Tensor, kept: Sequence[int], skip: Dim = 0) -> Tensor:
    shape, stride, offset = strided_parts(x)
    return alias(x, [shape[dim] for dim in kept], [stride[dim] for dim in kept], offset + skip)


@view_rule("squeeze", "squeeze.dim", "squeeze.dims")
def squeeze(x: Tensor, which: int | Sequence[int] | None = None) -> Tensor:
    """With no dimension named, a dynamic one stays even if it is 1: the rank must not depend on the data."""
    shape = dims(x.shape)
    if which is None:
        return _keeping(x, [dim for dim, size in enumerate(shape) if size != 1])
    named = [wrap_dim(dim, x.dim()) for dim in ([which] if isinstance(which, int) else which)]
    if len(set(named)) < len(named):
        raise NoRule
    return _keeping(x, [dim for dim, size in enumerate(shape) if dim not in named or not is_one(size)])


def _from_end(index: Dim, size: Dim) -> Dim:
    return expr.choose(expr.compare("lt", index, 0), index + size, index)


@view_rule("select.int")
def select(x: Tensor, dim: int, position: Integer) -> Tensor:
    if x.dim() == 0:
        raise NoRule
    dim, index = wrap_dim(dim, x.dim()), from_torch(position)
    size, step = from_torch(x.shape[dim]), from_torch(x.stride(dim))
    index = _from_end(index, size)
    for condition in (expr.compare("ge", index, 0), expr.compare("lt", index, size)):
        in_graph.require(condition, IndexError, "select(): index out of range for a dimension of size {value}", size)
    if expr.span(index)[0] >= expr.bound(size):
        raise NoRule
    return _keeping(x, [other for other in range(x.dim()) if other != dim], index * step)


@view_rule("slice.Tensor")
def slice_(
    x: Tensor, dim: int = 0, start: Integer | None = None, end: Integer | None = None, step: Integer = 1
) -> Tensor:
    shape, stride, offset = strided_parts(x)
    step = on_host.read(from_torch(step))
    if not shape or step <= 0:
        raise NoRule
    dim = wrap_dim(dim, x.dim())
    size = shape[dim]
    first: Dim = 0 if start is None else expr.maximum(_from_end(from_torch(start), size), 0)
    last = size if end is None else expr.minimum(_from_end(from_torch(end), size), size)
    if isinstance(start, int) and start < 0 and last == size:
        # The same as below, in a form whose bound is tight.
        length = expr.minimum(size, -start)
    else:
        length = expr.maximum(last - first, 0)
    length = (length + (step - 1)) // step
    first = expr.minimum(first, expr.bound(size))
    return alias(
        x, with_size(shape, dim, length), with_size(stride, dim, stride[dim] * step), offset + first * stride[dim]
    )


@view_rule("split_with_sizes", "unsafe_split_with_sizes")
def split_with_sizes(x: Tensor, lengths: Sequence[Integer], dim: int = 0) -> list[Tensor]:
    shape, stride, offset = strided_parts(x)
    dim = wrap_dim(dim, x.dim())
    parts = list(map(valid_size, dims(lengths)))
    if not shape:
        raise NoRule
    require_equal(sum(parts), shape[dim], f"split_with_sizes expects {parts} to sum exactly to {shape[dim]}")
    starts = [sum(parts[:index]) for index in range(len(parts))]
    return [alias(x, with_size(shape, dim, n), stride, offset + at * stride[dim]) for at, n in zip(starts, parts)]


def _fixed_size(x: Tensor, dim: int) -> int:
    """For a dimension whose size decides how many results there are."""
    size = from_torch(x.shape[wrap_dim(dim, x.dim())]) if x.dim() else None
    if not isinstance(size, int):
        raise NoRule
    return size


@view_rule("split.Tensor", "unsafe_split.Tensor")
def split(x: Tensor, length: Integer, dim: int = 0) -> list[Tensor]:
    size, length = _fixed_size(x, dim), on_host.read(from_torch(length))
    if length <= 0 or size == 0:
        raise NoRule
    return split_with_sizes(x, [min(length, size - start) for start in range(0, size, length)], dim)


@view_rule("unbind.int")
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [select(x, dim, index) for index in range(_fixed_size(x, dim))]


@view_rule("diagonal")
def diagonal(x: Tensor, shift: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    shape, stride, offset = strided_parts(x)
    rows, columns = wrap_dim(dim1, x.dim()), wrap_dim(dim2, x.dim())
    if rows == columns:
        raise NoRule
    length = expr.maximum(expr.minimum(shape[rows] - max(-shift, 0), shape[columns] - max(shift, 0)), 0)
    offset += stride[columns] * shift if shift > 0 else stride[rows] * -shift
    others = [dim for dim in range(x.dim()) if dim not in (rows, columns)]
    new_stride = [*(stride[dim] for dim in others), stride[rows] + stride[columns]]
    return alias(x, [*(shape[dim] for dim in others), length], new_stride, offset)


@view_rule("unfold")
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    shape, stride, offset = strided_parts(x)
    dim = wrap_dim(dim, x.dim())
    if not shape or step <= 0 or size < 0:
        raise NoRule
    message = f"maximum size for tensor at dimension {dim} is {{value}} but size is {size}"
    in_graph.require(expr.compare("ge", shape[dim], size), RuntimeError, message, shape[dim])
    count = expr.maximum((shape[dim] - size) // step + 1, 0)
    return alias(
        x, (*with_size(shape, dim, count), size), (*with_size(stride, dim, stride[dim] * step), stride[dim]), offset
    )

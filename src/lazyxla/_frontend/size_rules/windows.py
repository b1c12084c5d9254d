"""Rules for ops over spatial dimensions: convolution, pooling, padding and resampling."""

from collections.abc import Hashable

from lazyxla._frontend.size_rules.arithmetic import Ints, Shape, Size, divided, fixed, product, require, same, smaller
from lazyxla._frontend.size_rules.table import renames, size_rule

#: The lowerings of max pooling track positions in 32 bits, and PyTorch takes a window's numbers as such.
_MAX_POSITIONS = (1 << 31) - 1


def _each(values: Ints, rank: int) -> Ints:
    """One value stands for all dimensions."""
    return values * rank if len(values) == 1 else values


def _backend_of_convolution(x: Shape, weight: Shape) -> Hashable:
    """What the CPU chooses a backend by. The backends differ in which memory formats they keep."""
    return weight, x[0] >= 16, product(x[:4]) > 20480


def _backend_of_gradient(grad: Shape, x: Shape, weight: Shape) -> Hashable:
    return _backend_of_convolution(x, weight)


@size_rule("convolution _convolution", regime=_backend_of_convolution)
def convolution(
    x: Shape,
    weight: Shape,
    bias: Shape | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Shape:
    rank = len(x) - 2
    channels = weight[1] * groups if transposed else weight[0]
    same(x[1], weight[0] if transposed else weight[1] * groups)
    if bias is not None:
        same(bias, (channels,))
    shape = [x[0], channels]
    options = _each(stride, rank), _each(padding, rank), _each(dilation, rank), _each(output_padding, rank)
    for size, kernel, step, pad, gap, extra in zip(x[2:], weight[2:], *options, strict=True):
        span = gap * (kernel - 1) + 1
        shape.append((size - 1) * step - 2 * pad + span + extra if transposed else (size + 2 * pad - span) // step + 1)
        require(shape[-1] > 0)
    return tuple(shape)


@size_rule("convolution_backward", regime=_backend_of_gradient)
def convolution_backward(
    grad: Shape,
    x: Shape,
    weight: Shape,
    bias: Shape | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> None:
    same(grad, convolution(x, weight, None, stride, padding, dilation, transposed, output_padding, groups))


def _pooled(x: Shape, rank: int, kernels: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool) -> Shape:
    require(product(x[-rank:]) < _MAX_POSITIONS)
    shape = list(x[:-rank])
    options = _each(kernels, rank), _each(stride or kernels, rank), _each(padding, rank), _each(dilation, rank)
    for size, kernel, step, pad, gap in zip(x[-rank:], *options, strict=True):
        require(2 * pad <= kernel)
        require(kernel + step < _MAX_POSITIONS)
        room = size + 2 * pad - gap * (kernel - 1) - 1
        # With `ceil` a last window may hang over the end, but it must not start in the padding.
        steps = smaller((room + step - 1) // step, (size + pad - 1) // step) if ceil else room // step
        require(steps >= 0)
        shape.append(steps + 1)
    return tuple(shape)


def _declare_pooling(rank: int) -> None:
    # A window that covers the whole input changes with it.
    numbers = ("kernel_size", "stride")

    @size_rule(f"max_pool{rank}d_with_indices", numbers=numbers)
    def max_pool(x: Shape, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool) -> Shape:
        return _pooled(x, rank, kernel, stride, padding, dilation, ceil)

    @size_rule(f"max_pool{rank}d_with_indices_backward", numbers=numbers)
    def max_pool_backward(
        grad: Shape, x: Shape, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool
    ) -> None:
        same(grad, max_pool(x, kernel, stride, padding, dilation, ceil))

    @size_rule(f"avg_pool{rank}d", numbers=numbers)
    def avg_pool(x: Shape, kernel: Ints, stride: Ints, padding: Ints, ceil: bool) -> Shape:
        if rank == 3:
            for size, window in zip(x[-rank:], _each(kernel, rank)):
                require(window <= size)
        return _pooled(x, rank, kernel, stride, padding, (1,), ceil)

    @size_rule(f"avg_pool{rank}d_backward", numbers=numbers)
    def avg_pool_backward(grad: Shape, x: Shape, kernel: Ints, stride: Ints, padding: Ints, ceil: bool) -> None:
        same(grad, avg_pool(x, kernel, stride, padding, ceil))

    @size_rule(f"adaptive_max_pool{rank}d", sizes=("output_size",))
    def adaptive_max_pool(x: Shape) -> None:
        require(product(x[-rank:]) < _MAX_POSITIONS)

    @size_rule(f"max_unpool{rank}d", sizes=("output_size",))
    def max_unpool(x: Shape, indices: Shape, output: Shape) -> Shape:
        fixed(*output)
        return output

    renames(f"_adaptive_avg_pool{rank}d", sizes=("output_size",))
    renames(f"_adaptive_avg_pool{rank}d_backward adaptive_max_pool{rank}d_backward")


_declare_pooling(2)
_declare_pooling(3)


@size_rule("constant_pad_nd", numbers=("pad",))
def pad(x: Shape, padding: Ints) -> Shape:
    shape = list(x)
    for index, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        require(shape[-1 - index] + smaller(before, 0) + smaller(after, 0) >= 0)
        shape[-1 - index] += before + after
    return tuple(shape)


@size_rule("replication_pad1d replication_pad2d replication_pad3d", numbers=("padding",))
def replication_pad(x: Shape, padding: Ints) -> Shape:
    for index, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        require(x[-1 - index] + smaller(before, 0) + smaller(after, 0) > 0)
    return pad(x, padding)


@size_rule("reflection_pad1d reflection_pad2d reflection_pad3d", numbers=("padding",))
def reflection_pad(x: Shape, padding: Ints) -> Shape:
    for index, amount in enumerate(padding):
        require(amount < x[-1 - index // 2], "Padding size should be less than the corresponding input dimension")
    return replication_pad(x, padding)


@size_rule("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward", numbers=("padding",))
def replication_pad_backward(grad: Shape, x: Shape, padding: Ints) -> None:
    same(grad, replication_pad(x, padding))


@size_rule("reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward", numbers=("padding",))
def reflection_pad_backward(grad: Shape, x: Shape, padding: Ints) -> None:
    same(grad, reflection_pad(x, padding))


def _nearest(x: Shape, output: Shape, *scales: float | None) -> None:
    """The lowering declines a scale factor that is close to 1 or 2, and gives the size that 1 or 2 would."""
    for before, after, scale in zip(x[2:], output, scales, strict=True):
        require(after < 1 << 24)  # Beyond that, float32 cannot tell positions apart.
        if scale is not None:
            require(scale == 1 or after != before)
            require(scale == 2 or after != 2 * before)


@size_rule("upsample_nearest1d", sizes=("output_size",))
def nearest1d(x: Shape, output: Shape, scale: float | None) -> None:
    _nearest(x, output, scale)


@size_rule("upsample_nearest2d", sizes=("output_size",))
def nearest2d(x: Shape, output: Shape, height: float | None, width: float | None) -> None:
    _nearest(x, output, height, width)


@size_rule("upsample_nearest3d", sizes=("output_size",))
def nearest3d(x: Shape, output: Shape, depth: float | None, height: float | None, width: float | None) -> None:
    _nearest(x, output, depth, height, width)


_OTHER_MODES = """
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa
"""
renames(_OTHER_MODES, sizes=("output_size",))
for _name in "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", *_OTHER_MODES.split():
    renames(f"{_name}_backward", sizes=("output_size", "input_size"))


@size_rule("grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Shape, grid: Shape) -> None:
    same(grid[-1], len(x) - 2)


@size_rule("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample_backward(grad: Shape, x: Shape, grid: Shape) -> None:
    grid_sample(x, grid)


def _patches(space: Shape, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Size:
    return product(convolution((1, 1, *space), (1, 1, *kernel), None, stride, padding, dilation, False, (0,), 1))


@size_rule("im2col")
def im2col(x: Shape, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Shape:
    return (*x[:-3], x[-3] * product(kernel), _patches(x[-2:], kernel, dilation, padding, stride))


@size_rule("col2im", sizes=("output_size",))
def col2im(x: Shape, output: Shape, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Shape:
    same(x[-1], _patches(output, kernel, dilation, padding, stride))
    return (*x[:-2], divided(x[-2], product(kernel)), *output)

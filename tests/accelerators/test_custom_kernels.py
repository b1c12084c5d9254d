"""`torch_xla.experimental.custom_kernel`, in every platform's forms."""

import functools

import jax
import pytest
import torch
from jax.experimental import pallas as pl
from plugins.forms import forms_of

import lazyxla
from torch_xla.experimental import custom_kernel


@pytest.fixture(params=["cpu", "cuda", "tpu"])
def any_platform(request):
    with forms_of(request.param):
        yield


def compare(ours, reference, *operands, **tolerance):
    def run(function, device):
        inputs = [x.detach().to(device).requires_grad_(x.is_floating_point()) for x in operands]
        output = function(*inputs)
        return output, torch.autograd.grad(output.sin().sum() + output.sum(), [x for x in inputs if x.requires_grad])

    torch.testing.assert_close(lazyxla.to_cpu(run(ours, "xla")), run(reference, "cpu"), **tolerance)


@pytest.mark.parametrize("length", [9, 128])
def test_flash_attention_with_segments(any_platform, length):
    def reference(q, k, v, ids):
        is_visible = (ids[:, None, :, None] == ids[:, None, None]).tril()
        return (q @ k.mT * 0.25).where(is_visible, -torch.inf).softmax(-1) @ v

    def ours(q, k, v, ids):
        return custom_kernel.flash_attention(q, k, v, True, ids, ids, sm_scale=0.25)

    compare(ours, reference, *torch.randn(3, 2, 2, length, 8), torch.randint(3, (2, length)).sort().values)


def test_flash_attention_scales_its_bias_too_and_by_default_not_at_all(any_platform):
    operands = *torch.randn(3, 2, 2, 6, 4), torch.randn(2, 2, 6, 6)
    ours = custom_kernel.flash_attention
    compare(
        lambda *x: ours(*x[:3], sm_scale=0.3, ab=x[3]),
        lambda q, k, v, ab: ((q @ k.mT + ab) * 0.3).softmax(-1) @ v,
        *operands,
    )
    compare(ours, lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *operands[:3])


def test_flash_attention_names_bad_arguments():
    x, ids = torch.ones(1, 2, 3, 4, device="xla"), torch.zeros(1, 3)
    for arguments, options, message in [
        ((x, x[0], x), {}, r"float32\[2, 3, 4\]"),
        ((x, x, x), {"q_segment_ids": ids}, "or neither"),
        ((x, x, x), {"q_segment_ids": ids, "kv_segment_ids": ids[:, 1:]}, r"shape \[1, 3\]"),
        ((x, x, x), {"partition_spec": ("data", None, None, None)}, "needs a mesh"),
    ]:
        with pytest.raises(ValueError, match=message):
            custom_kernel.flash_attention(*arguments, **options)


@pytest.mark.parametrize(("depth", "width", "is_transposed"), [(8, 4, False), (5, 3, True)])
def test_gmm(any_platform, depth, width, is_transposed):
    def reference(lhs, rhs, sizes):
        *groups, rest = lhs.split([*sizes.tolist(), len(lhs) - sizes.sum().item()])
        products = [rows @ (matrix.T if is_transposed else matrix) for rows, matrix in zip(groups, rhs)]
        return torch.cat([*products, rest.new_zeros(len(rest), width)])

    rhs = torch.randn(3, width, depth) if is_transposed else torch.randn(3, depth, width)
    ours = functools.partial(custom_kernel.gmm, tiling=(128, 128, 128), transpose_rhs=is_transposed)
    compare(ours, reference, torch.randn(11, depth), rhs, torch.tensor([4, 0, 5], dtype=torch.int32))


def test_gmm_backward_gives_the_gradients_of_gmm():
    lhs, rhs = (torch.randn(shape, device="xla", requires_grad=True) for shape in [(6, 4), (2, 4, 3)])
    sizes, grad = torch.tensor([2, 4]), torch.randn(6, 3, device="xla")
    want = torch.autograd.grad(custom_kernel.GMM.apply(lhs, rhs, sizes), (lhs, rhs), grad)
    torch.testing.assert_close(lazyxla.to_cpu(custom_kernel.gmm_backward(grad, lhs, rhs, sizes)), lazyxla.to_cpu(want))


def test_gmm_refuses_groups_that_do_not_fit():
    lhs, rhs = torch.ones(6, 4, device="xla"), torch.ones(2, 4, 4, device="xla")
    with pytest.raises(ValueError, match=r"got \[6, 4\], \[2, 4, 4\], \[3\]"):
        custom_kernel.gmm(lhs, rhs, torch.tensor([1, 2, 3]))
    with pytest.raises(RuntimeError, match="more than the rows"):
        custom_kernel.gmm(lhs, rhs, torch.tensor([4, 4])).cpu()


@functools.partial(jax.jit, static_argnames="factor")
def scaled_sum(x, y, factor):
    def kernel(x_ref, y_ref, out_ref):
        out_ref[...] = x_ref[...] + y_ref[...] * factor

    rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
    return pl.pallas_call(
        kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=(2,), in_specs=[rows] * 2, out_specs=rows
    )(x, y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_pallas_kernel_runs_on_every_platform(any_platform, dtype):
    custom_kernel.jax_import_guard()
    kernel = custom_kernel.make_kernel_from_pallas(scaled_sum, lambda x, y: [(x.shape, x.dtype)])
    x, y = torch.randint(99, (2, 16, 128)).to(dtype)
    torch.testing.assert_close(kernel(x.to("xla"), y.to("xla"), factor=3, static_argnames=["factor"]).cpu(), x + 3 * y)


def test_a_pallas_kernel_must_give_what_was_declared():
    kernel = custom_kernel.make_kernel_from_pallas(scaled_sum, lambda x, y: [((3,), x.dtype)])
    with pytest.raises(ValueError, match=r"shapes \[\[16, 128\]\]"):
        kernel(*torch.ones(2, 16, 128, device="xla"), factor=1)


def test_the_kernels_work_under_compile_and_torch_func():
    x, matrices, sizes = torch.randn(1, 2, 5, 4), torch.randn(2, 4, 4), torch.tensor([2, 3])

    def ours(x, matrices):
        return custom_kernel.gmm(custom_kernel.flash_attention(x, x, x)[0, 0], matrices, sizes)

    def reference(x, matrices):
        return (((x @ x.mT).softmax(-1) @ x)[0, 0, :, None] @ matrices.repeat_interleave(sizes, 0))[:, 0]

    compare(torch.compile(ours, backend="openxla"), reference, x, matrices)
    got = torch.func.grad(lambda x: custom_kernel.flash_attention(x, x, x).sum())(x.to("xla"))
    torch.testing.assert_close(got.cpu(), torch.func.grad(lambda x: ((x @ x.mT).softmax(-1) @ x).sum())(x))

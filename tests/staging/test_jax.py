"""JAX functions in the graph, and arrays shared with JAX."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from harness import counting, late_compiles
from jax.experimental import pallas

import lazyxla
from torch_xla.core.xla_builder import call_jax
from torch_xla.utils import dlpack


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_a_jax_function_joins_the_program_with_its_gradient(dtype):
    x, index = torch.randn(4, 3, dtype=dtype, requires_grad=True), torch.tensor([2, 0, 2])
    want = (x[index].sin() * 3).abs().sum()
    moved = x.detach().to("xla").requires_grad_()
    with counting() as cost:
        result = call_jax(
            lambda x, rows, scale: {"y": jnp.sin(x[rows]) * scale}, (moved * 1, index.to("xla")), {"scale": 3}
        )
        got = result["y"].abs().sum()
        found = lazyxla.to_cpu([got, torch.autograd.grad(got, moved)])
    torch.testing.assert_close(found, [want, torch.autograd.grad(want, x)])
    assert cost.executions == 1 and not jax.enable_x64.value


def test_a_lambda_that_is_made_again_does_not_compile_but_a_new_constant_is_seen():
    x = torch.ones(2, device="xla")

    def scaled(factor):
        return call_jax(lambda x: x * factor, (x,)).tolist()

    assert late_compiles(lambda step: scaled(2)) == 0
    assert scaled(3) == [3, 3]
    options = SimpleNamespace()
    for options.factor in 1, 2:
        assert call_jax(lambda x: x * options.factor, (x,)).tolist() == [options.factor] * 2
        assert call_jax(eval("lambda x: x * K", {"K": options.factor}), (x,)).tolist() == [options.factor] * 2


def test_a_pallas_kernel_runs_in_interpret_mode():
    def kernel(x_ref, y_ref, out_ref):
        out_ref[...] = x_ref[...] * y_ref[...] + pallas.program_id(0)

    def run(x, y):
        block = pallas.BlockSpec((2, 8), lambda row: (row, 0))
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pallas.pallas_call(kernel, shape, grid=(2,), in_specs=[block] * 2, out_specs=block, interpret=True)(x, y)

    x, y = torch.randn(2, 4, 8)
    got = call_jax(run, (x.to("xla"), y.to("xla")))
    torch.testing.assert_close(got.cpu(), x * y + torch.tensor([[0], [0], [1], [1]]))


def test_an_integer_that_jax_would_truncate_raises():
    with pytest.raises(OverflowError, match="64-bit"):
        call_jax(jnp.negative, (torch.tensor([1 << 40]).to("xla"),)).cpu()


def test_arrays_are_shared_without_a_transfer_and_writes_do_not_reach_them():
    array = jnp.arange(4.0)
    with counting() as cost:
        tensor = lazyxla.from_jax(array)
        assert lazyxla.to_jax(tensor).unsafe_buffer_pointer() == array.unsafe_buffer_pointer()
        seen = [lazyxla.to_jax(tensor.add_(1)) for _ in range(3)]
    assert cost.fallbacks == {}
    np.testing.assert_array_equal([array, *seen], np.arange(4) + np.arange(4)[:, None])
    assert dlpack.from_dlpack(dlpack.to_dlpack(tensor)).tolist() == [3, 4, 5, 6]
    assert lazyxla.from_jax(lazyxla.to_jax(tensor.long() << 40)).tolist() == [n << 40 for n in (3, 4, 5, 6)]

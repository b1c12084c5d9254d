"""Which dtype and precision an accelerator's products and convolutions get."""

import re

import pytest
import torch
import torch.nn.functional as F
from harness import counting, matches_cpu, recorded_ops, run_program
from plugins.forms import forms_of
from torch.utils.checkpoint import checkpoint

from lazyxla._engine.engine import engine
from torch_xla import _XLAC


def kinds_of(*tensors):
    """For products and for convolutions, each operand dtype and precision that the tensors' program has."""
    hlo = _XLAC._get_xla_tensors_hlo(list(tensors))
    dtypes = dict(re.findall(r"([\w.-]+) = (\w+)\[", hlo))
    found = {"dot": set(), "convolution": set()}
    for op, operand, rest in re.findall(r" (dot|convolution)\(%?([\w.-]+)(.*)", hlo):
        precision = re.search(r"operand_precision=\{(\w+)", rest)
        found[op].add(f"{dtypes[operand]} {precision[1] if precision else 'default'}")
    return [", ".join(sorted(kinds)) for kinds in found.values()]


def both_passes(dtype=torch.float32):
    shapes = (2, 4, 6, 8), (4, 4, 3, 3), (8, 8)
    x, kernel, weight = inputs = [torch.ones(shape, dtype=dtype).to("xla").requires_grad_() for shape in shapes]
    y = F.linear(F.conv2d(x, kernel, padding=1), weight)
    y = F.scaled_dot_product_attention(y, y, y @ weight)
    return y, *torch.autograd.grad(y.sum(), inputs)


def test_float32_is_exact_and_narrow_floats_stay_narrow(accelerator):
    assert kinds_of(*both_passes()) == ["f32 highest"] * 2
    assert kinds_of(*both_passes(torch.bfloat16)) == ["bf16 default"] * 2


def test_pytorchs_flags_set_the_precision():
    """In a process of its own, since PyTorch cannot unset its flags."""
    done = run_program("""
        from accelerators.test_precision import both_passes, forms_of, kinds_of
        backends = torch.backends
        def show(): print(*kinds_of(*both_passes()), lazyxla.get_matmul_precision())
        with forms_of("cuda"):
            backends.cudnn.allow_tf32 = False
            with backends.cudnn.flags(enabled=False):
                torch.compile(torch.sin, backend="eager")(torch.ones(1))
                show()
            pending = both_passes()
            torch.set_float32_matmul_precision("high")
            print(lazyxla.metrics.executions())
            show()
            torch.set_float32_matmul_precision("medium"); show()
            backends.cuda.matmul.allow_tf32 = False; backends.cudnn.allow_tf32 = True; show()
            backends.cudnn.conv.fp32_precision = "ieee"; backends.cuda.matmul.fp32_precision = "tf32"
            lazyxla.set_matmul_precision("highest"); show()
            lazyxla.set_matmul_precision(None); show()
    """)
    assert done.stdout.replace("f32 ", "").splitlines() == [
        "highest highest highest",
        "1",
        "high highest high",
        "default highest default",
        "highest high highest",
        "highest highest highest",
        "default highest default",
    ], done.stderr


@pytest.mark.parametrize("variable", ["XLA_USE_BF16", "XLA_DOWNCAST_BF16"])
def test_the_variables_narrow_the_products_and_no_tensor(accelerator, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    results = both_passes()
    assert kinds_of(*results) == ["bf16 default"] * 2 and {x.dtype for x in results} == {torch.float32}
    x = torch.randn(8, 8)
    assert torch.equal((x.to("xla") + 1).cpu(), x + 1)
    positions = torch.arange(2048.0)[None]
    matches_cpu(torch.mm, x[:, :1], positions, rtol=0, atol=0)
    rounded = x.bfloat16().float()
    torch.testing.assert_close((x.to("xla") @ x.to("xla")).cpu(), rounded @ rounded)


def test_the_cpu_platform_follows_none_of_them(monkeypatch):
    if engine.start().name != "cpu":
        pytest.skip("needs the CPU platform")
    monkeypatch.setenv("XLA_USE_BF16", "1")
    matches_cpu(torch.mm, *torch.randn(2, 8, 8))
    with torch.autocast("cuda"):
        assert not torch.is_autocast_enabled("xla")


def test_autocast_for_cuda_covers_the_device_on_a_gpu():
    done = run_program("""
        import warnings
        from plugins.forms import forms_of
        warnings.simplefilter("error", UserWarning)
        with forms_of("cuda"):
            x = torch.ones(2, 2, device="xla")
            multiply = torch.autocast("cuda", torch.bfloat16)(torch.mm)
            with torch.autocast(device_type="cuda"):
                with torch.autocast("cuda", enabled=False):
                    print((x @ x).dtype)
                print((x @ x).dtype, multiply(x, x).dtype)
            print((x @ x).dtype, torch.get_autocast_dtype("xla"))
            print(torch.compile(multiply, backend="openxla")(x, x).dtype)

            class Wide(torch.autograd.Function):
                forward = torch.amp.custom_fwd(lambda _, x: x @ x, device_type="cuda", cast_inputs=x.dtype)

            with torch.autocast("cuda"):
                print(Wide.apply(x @ x).dtype)
    """)
    assert done.stdout.replace("torch.", "").split() == [
        "float32",
        "float16",
        "bfloat16",
        "float32",
        "bfloat16",
        "bfloat16",
        "float32",
    ], done.stderr


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_layers_give_the_cpus_values(accelerator, dtype):
    def layers(x, kernel, weight, bias):
        y = F.linear(F.conv2d(x, kernel, bias[:4], padding=1), weight, bias)
        y = torch.addmm(bias, y.flatten(0, 2), weight, alpha=0.5)
        return y, torch.autograd.grad(y, (x, kernel, weight, bias), (y > 0).to(dtype))

    # Sums of these are small whole numbers, so no order of rounding changes them.
    shapes = (1, 2, 3, 8), (4, 2, 3, 3), (8, 8), (8,)
    operands = [(torch.rand(shape) < 0.15).to(dtype).requires_grad_() for shape in shapes]
    matches_cpu(layers, *operands, rtol=0, atol=0)


def test_a_matrix_is_added_before_a_narrow_product_is_rounded(accelerator):
    a, b = torch.tensor([[256.0, 1.0]]).bfloat16(), torch.ones(2, 2).bfloat16()
    assert matches_cpu(torch.addmm, torch.full((1, 2), -256.0).bfloat16(), a, b).tolist() == [[1, 1]]


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_tensor_has_one_value_for_all_of_its_readers(accelerator, dtype):
    x, weight, bias = (torch.randn(shape).to("xla", dtype) for shape in [(64, 64), (64, 64), (64,)])
    for y in x * weight, F.linear(x, weight, bias), (x * 3).exp() / 7:
        assert (y - y.min()).min().item() == 0 == (y - y.max()).max().item()


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_checkpoint_recomputes_behind_a_barrier(name, use_reentrant):
    def gradients(x, weight):
        checkpoint(lambda x: (x @ weight).sin() @ weight, x, use_reentrant=use_reentrant).square().sum().backward()
        if not x.is_cpu:
            assert "opt-barrier" in _XLAC._get_xla_tensors_hlo(
                [x.grad]
            ) and "barrier" not in _XLAC._get_xla_tensors_text([x])
        return x.grad, weight.grad

    with forms_of(name), counting() as cost:
        matches_cpu(gradients, *(torch.randn(4, 4).double().requires_grad_() for _ in range(2)))
    assert cost.executions == 1


def test_a_checkpoint_in_a_compiled_region_gets_its_barrier_too():
    def gradient(x):
        def block(x):
            return checkpoint(lambda x: (x @ x).sin() @ x, x, use_reentrant=False)

        (grad,) = torch.autograd.grad((block if x.is_cpu else torch.compile(block, backend="openxla"))(x).sum(), x)
        assert x.is_cpu or "xla::optimization_barrier" in recorded_ops(grad)
        return grad

    matches_cpu(gradient, torch.randn(4, 4, requires_grad=True))

"""What is most likely to differ on an accelerator, against PyTorch on the CPU. It needs no test framework."""

import copy
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lazyxla
from benchmarks import models
from benchmarks.accelerator.records import report


def _both_passes(function: Callable[..., Tensor], operands: list[Tensor]) -> list[Tensor]:
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in operands]
    output = function(*inputs)
    grad = torch.arange(output.numel()).sin().view(output.shape).bfloat16().to(output)
    return lazyxla.to_cpu([output, *torch.autograd.grad(output, [x for x in inputs if x.requires_grad], grad)])


def _is_near_float64(function: Callable[..., Tensor], *operands: Tensor) -> None:
    """Within three roundings of the largest element for a narrow float, and far closer than TF32 for float32."""
    exact = _both_passes(function, [x.double() if x.is_floating_point() else x for x in operands])
    for got, want in zip(_both_passes(function, [x.to("xla") for x in operands]), exact):
        bound = max(3 * torch.finfo(got.dtype).eps, 1e-5) * want.abs().max().item()
        assert_close(got.double(), want, rtol=0, atol=bound)


def attention(dtype: torch.dtype, key_heads: int = 4, is_masked: bool = False, length: int = 256) -> None:
    operands = [torch.randn(2, length, heads, 64).to(dtype).transpose(1, 2) for heads in (4, key_heads, key_heads)]
    mask = torch.rand(2, 1, length, length) < 0.7
    mask[0, 0, 3] = False
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=not is_masked, enable_gqa=True)
    _is_near_float64(attend, *operands, *[mask] * is_masked)


def attention_at_changing_lengths() -> None:
    for length in 136, 200, 177:
        _is_near_float64(F.scaled_dot_product_attention, *torch.randn(3, 2, 2, length, 64).bfloat16())


def attention_with_dropout() -> None:
    """Large enough for the loops of the blocked form."""

    def run() -> list[Tensor]:
        torch.manual_seed(0)
        return _both_passes(functools.partial(F.scaled_dot_product_attention, dropout_p=0.2, is_causal=True), operands)

    operands = list(torch.randn(3, 2, 4, 1536, 16).to("xla"))
    with sdpa_kernel(SDPBackend.MATH):
        unfused = run()
    assert_close(run(), unfused, rtol=1e-4, atol=1e-4)


def layers(dtype: torch.dtype) -> None:
    shapes = (4, 16, 12, 12), (32, 16, 3, 3), (32,), (24, 12), (24,)
    x, kernel, shift, weight, bias = (torch.randn(shape).to(dtype) for shape in shapes)
    _is_near_float64(functools.partial(F.conv2d, padding=1), x, kernel, shift)
    _is_near_float64(lambda *operands: checkpoint(F.linear, *operands, use_reentrant=False), x, weight, bias)


def one_value_for_each_tensor() -> None:
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        x, weight = torch.randn(2, 512, 512).to("xla", dtype)
        for y in x * weight, F.linear(x, weight, x[0]), (x * 2).exp() / 7:
            assert (y - y.min()).min().item() == 0 == (y - y.max()).max().item()


def training(name: str, **sizes: int) -> None:
    """Four captured steps in float32."""
    model, _, batch = models.WORKLOADS[name](**sizes)
    batches = [batch() for _ in range(4)]

    def losses(device: str) -> list[float]:
        own = copy.deepcopy(model).to(device)
        optimizer = torch.optim.SGD(own.parameters(), 0.01)

        def step(x: Tensor, y: Tensor) -> Tensor:
            optimizer.zero_grad()
            (loss := own(x, y)).backward()
            optimizer.step()
            return loss.detach()

        run = lazyxla.capture(step) if device == "xla" else step
        return [run(x.to(device), y.to(device)).item() for x, y in batches]

    assert_close(losses("xla"), losses("cpu"), rtol=1e-3, atol=0)


def indices() -> None:
    # With many more, the CPU shares repeated writes among its threads, and the last no longer wins.
    x, index = torch.randn(50, 8), torch.randint(50, (200,))

    def run(x: Tensor, index: Tensor) -> list[Tensor]:
        return [x.sort(0).indices, x.argmax(0), x[x > 0], x.index_put((index,), x[index.flip(0)]), index.bincount()]

    assert_close(lazyxla.to_cpu(run(x.to("xla"), index.to("xla"))), run(x, index))
    try:
        x.to("xla")[index.to("xla") + 50].cpu()
    except IndexError:
        return
    raise AssertionError("An index out of range did not raise")


def cuda_tensors() -> None:
    before = lazyxla.metrics.report([], ["InboundData", "OutboundData"])
    for dtype in torch.float32, torch.bfloat16, torch.int64:
        x = torch.randint(9, (64, 32), device="cuda").to(dtype).T
        assert_close((x.to("xla") + 1).to("cuda"), x + 1)
    assert lazyxla.metrics.report([], ["InboundData", "OutboundData"]) == before, "A tensor went through the host"
    free, total = torch.cuda.mem_get_info()
    assert free > total / 2, f"Only {free} of {total} bytes are left for torch.cuda"


def no_fallbacks() -> None:
    assert not lazyxla.metrics.fallbacks(), lazyxla.metrics.fallbacks()


CHECKS: dict[str, Callable[[], None]] = {
    "causal attention": lambda: attention(torch.bfloat16),
    "masked attention with grouped heads": lambda: attention(torch.bfloat16, key_heads=2, is_masked=True),
    "float16 attention": lambda: attention(torch.float16, is_masked=True),
    "float32 attention": lambda: attention(torch.float32),
    "attention at changing lengths": attention_at_changing_lengths,
    "attention with dropout": attention_with_dropout,
    "bfloat16 layers": lambda: layers(torch.bfloat16),
    "float32 layers": lambda: layers(torch.float32),
    "one value for each tensor": one_value_for_each_tensor,
    "a GPT's losses": lambda: training("gpt", width=64, depth=1, words=128, length=32),
    "a ResNet's losses": lambda: training("resnet", width=8, side=16, batch=8),
    "indices and their errors": indices,
    **({"CUDA tensors": cuda_tensors} if torch.cuda.is_available() else {}),
    "no fallbacks": no_fallbacks,
}

if __name__ == "__main__":
    for name, check in CHECKS.items():
        torch.manual_seed(0)
        report(name, check)

"""Tensors, autograd, random numbers and host habits, as on any device."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from harness import counting, matches_cpu
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazyxla

DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"


@pytest.mark.parametrize("name", [*DTYPES.split(), "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.optimized
def test_every_dtype_keeps_every_bit(name):
    bits = torch.randint(2 if name == "bool" else 256, (64,), dtype=torch.uint8)
    moved = bits.view(getattr(torch, name)).to("xla")
    assert moved.dtype == getattr(torch, name)
    assert moved.cpu().view(torch.uint8).equal(bits)


@pytest.mark.optimized
def test_64_bit_values_are_not_narrowed_and_narrow_ones_are_rounded():
    def run(device):
        wide = torch.tensor([1 + 1e-12], dtype=torch.float64, device=device)
        return wide * (1 + 1e-13) - 1, torch.tensor([2**62], device=device) + 1, (wide.float() / 3).bfloat16().float()

    matches_cpu(run, rtol=1e-3, atol=0)


def test_printing_shows_the_values_and_the_device():
    x = torch.tensor([1.0, 2.0], device="xla", requires_grad=True)
    assert repr(x * 2) == "tensor([2., 4.], device='xla:0', grad_fn=<MulBackward0>)"
    assert f"{x.sum():.1f}" == "3.0"


def test_a_0d_cpu_tensor_is_taken_as_a_scalar():
    matches_cpu(lambda x: (x * torch.tensor(2.5, dtype=torch.float64), torch.tensor(3) - x), torch.ones(3))


def test_default_dtype_and_device_are_followed():
    def run(device):
        torch.set_default_dtype(torch.float64)
        try:
            with torch.device(device):
                return torch.arange(3) / 7, nn.Linear(2, 2).weight.detach() * 0
        finally:
            torch.set_default_dtype(torch.float32)

    matches_cpu(lambda device: torch.arange(3, device=device) / 7)
    matches_cpu(run)


def test_results_have_the_cpus_strides():
    def strides(device):
        x = torch.randn(2, 3, 4, 4).to(device, memory_format=torch.channels_last)
        results = x + 1, F.conv2d(x, x[:, :, :2, :2]), x.transpose(0, 3).exp(), x[..., ::2].clone()
        return [result.stride() for result in results]

    matches_cpu(strides)


def test_hooks_and_double_backward():
    def run(x, weight, bias):
        hidden = F.linear(x, weight, bias).tanh()
        hidden.register_hook(lambda grad: grad * 2)
        (slope,) = torch.autograd.grad(hidden.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, weight, bias))

    matches_cpu(
        run, *(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 5, 3), (4, 3), (4,)])
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_same_dropout(reentrant):
    x = torch.ones(200, device="xla", requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x * x, 0.5), x, use_reentrant=reentrant)
    y.sum().backward()
    assert x.grad.equal(2 * y) and 0 < y.count_nonzero() < 200


def test_inference_mode():
    def run(device):
        torch.manual_seed(0)
        model = nn.Linear(4, 2).to(device)
        with torch.inference_mode():
            y = model(torch.ones(2, 3, 4, device=device)).relu_()
            return y, model.weight.t()[1], y.is_inference()

    matches_cpu(run)


def test_random_ops_stay_in_the_graph_and_follow_seeds_and_states():
    with counting() as cost:
        torch.manual_seed(1)
        first, state, saved = torch.rand(8, device="xla"), lazyxla.get_rng_state(), torch.xla.get_rng_state()
        second = torch.rand(8, device="xla")
        lazyxla.set_rng_state(state)
        with lazyxla.fork_rng():
            forked = torch.rand(8, device="xla")
        resumed = torch.rand(8, device="xla")
        torch.xla.set_rng_state(saved)
        restored = torch.rand(8, device="xla")
        torch.manual_seed(1)
        again = torch.rand(8, device="xla")
    assert (cost.executions, cost.fallbacks) == (0, {})
    assert first.equal(again) and not first.equal(second)
    assert second.equal(forked) and second.equal(resumed) and second.equal(restored)


def test_device_random_ops_leave_the_cpus_stream_alone():
    state = torch.get_rng_state()
    torch.randn(37, device="xla"), torch.randint(9, (37,), device="xla"), F.dropout(torch.ones(37, device="xla"))
    assert torch.get_rng_state().equal(state)


def test_a_generator_is_a_stream_of_its_own():
    generator = torch.Generator(device="xla").manual_seed(5)
    state, default = generator.get_state(), lazyxla.get_rng_state()
    first, second = (torch.randn(6, device="xla", generator=generator) for _ in range(2))
    assert torch.randn(6, device="xla", generator=generator.set_state(state)).equal(first)
    assert not first.equal(second) and lazyxla.get_rng_state() == default
    assert (generator.device.type, generator.initial_seed()) == ("xla", 5)
    assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)


def test_a_cpu_generators_pickle_does_not_need_lazyxla():
    generator = torch.Generator().manual_seed(5)
    stored = pickle.dumps(generator)
    assert b"lazyxla" not in stored
    assert torch.rand(3, generator=pickle.loads(stored)).equal(torch.rand(3, generator=generator))


def test_cuda_habits_around_host_memory():
    loader = torch.utils.data.DataLoader(torch.arange(8.0), batch_size=4, pin_memory=True)
    sums = [batch.to("xla", non_blocking=True).sum().to("cpu", non_blocking=True) for batch in loader]
    torch.accelerator.synchronize()
    assert [total.item() for total in sums] == [6, 22]
    assert torch.ones(2).pin_memory().tolist() == [1, 1]


@pytest.mark.skipif(not hasattr(torch.accelerator, "random"), reason="new in torch 2.14")
def test_torch_accelerator_gives_the_random_state():
    torch.manual_seed(7)
    (state,) = torch.accelerator.random.get_rng_state_all()
    first = torch.rand(4, device="xla").tolist()
    torch.xla.set_rng_state(state)
    assert torch.rand(4, device="xla").tolist() == first and torch.accelerator.random.initial_seed() == 7


def test_torch_accelerator_names_the_device():
    accelerator = torch.accelerator
    assert (accelerator.current_accelerator().type, accelerator.device_count()) == ("xla", 1)
    accelerator.set_device_index(accelerator.current_device_index())
    accelerator.current_stream().synchronize()
    accelerator.empty_cache()
    before, kept = accelerator.memory_allocated(), torch.ones(1000).to("xla")
    assert accelerator.memory_allocated() - before == kept.nbytes


def test_dlpack_exports_a_copy_and_refuses_to_pretend_otherwise():
    import numpy as np

    x = torch.arange(4.0).to("xla") * 2
    assert np.from_dlpack(x).tolist() == torch.from_dlpack(x).tolist() == [0, 2, 4, 6]
    with pytest.raises(BufferError, match="copy"):
        np.from_dlpack(x, copy=False)

import _thread
import copy
import queue
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from harness import counting, late_compiles
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazyxla
from lazyxla import _torch_private
from lazyxla._frontend.op_rules import AUTOCAST_KEY

HALVES = [torch.bfloat16, torch.float16]


def test_covers_the_ops_that_cuda_does():
    def covered(key):
        names = _torch_private.all_op_names()
        return {name for name in names if name.startswith("aten::") and _torch_private.has_kernel(name, key)}

    ours, cudas = covered(AUTOCAST_KEY), covered("AutocastCUDA")
    assert ours == {
        name for name in cudas if not any(part in name.lower() for part in ("cudnn", "miopen", "dimname", ".names_"))
    }


@pytest.mark.parametrize("half", HALVES)
def test_each_rule_gives_its_dtype(half):
    x = torch.rand(4, 4, device="xla")
    low, double, labels = x.to(half), x.double(), torch.arange(4, device="xla")
    lstm = nn.LSTM(4, 4).to("xla")
    with torch.autocast("xla", dtype=half):
        results = {
            half: [
                x @ x,
                F.linear(x, low, x[0]),
                torch.einsum("ij,jk", x, low),
                F.conv1d(x[None], x[..., None]),
                F.scaled_dot_product_attention(x[None, None], low[None, None], x[None, None]),
                lstm(x)[0],
                low.relu(),
                torch.addcmul(low, low, low),
                low.sum(dtype=half),
            ],
            torch.float32: [
                low.exp(),
                low**2,
                low.softmax(0),
                low.sum(),
                low.cumsum(0),
                low.norm(),
                F.layer_norm(low, [4], x[0]),
                F.cross_entropy(low, labels),
                F.mse_loss(low, x),
                torch.dot(low[0], x[0]),
                torch.mm(x, x, out=torch.empty_like(x)),
                x.cpu() @ x.cpu(),
            ],
            torch.float64: [double @ double, double.sum(), double.exp()],
            torch.int64: [labels.sum(), labels**2],
        }
        with torch.autocast("xla", enabled=False):
            results[torch.float32].append(x @ x)
    for dtype, tensors in results.items():
        assert [tensor.dtype for tensor in tensors] == [dtype] * len(tensors)
    assert (x @ x).dtype == torch.float32


def test_an_error_leaves_autocast_on():
    x = torch.rand(4, device="xla")
    with torch.autocast("xla"):
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x, x)
        assert torch.is_autocast_enabled("xla")


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("call", [nn.Module.__call__, lambda *args: checkpoint(*args, use_reentrant=False)])
def test_gradients_are_the_cpus(half, call):
    model, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)), torch.randn(5, 8)

    def gradients(device):
        copied = copy.deepcopy(model).to(device)
        with torch.autocast(device, dtype=half):
            loss = call(copied, x.to(device)).float().square().mean()
        return lazyxla.to_cpu(torch.autograd.grad(loss, list(copied.parameters())))

    epsilon = torch.finfo(half).eps
    torch.testing.assert_close(gradients("xla"), gradients("cpu"), rtol=2 * epsilon, atol=epsilon / 4)


@pytest.mark.parametrize("cache_enabled", [True, False])
def test_a_cast_weight_is_never_stale(cache_enabled):
    weight, x = torch.ones(2, 2, device="xla", requires_grad=True), torch.ones(1, 2, device="xla")
    with torch.autocast("xla", cache_enabled=cache_enabled):
        with torch.no_grad():
            before = F.linear(x, weight)
            weight.mul_(2)
        after = F.linear(x, weight) + F.linear(x, weight)
        assert torch.is_autocast_cache_enabled() == cache_enabled
    after.sum().backward()
    assert (before.tolist(), after.tolist(), weight.grad.tolist()) == ([[2, 2]], [[8, 8]], [[2, 2], [2, 2]])


def test_dynamic_sizes_stay_dynamic():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 3)).to("xla")
    x, labels = torch.randn(5, 8), torch.arange(5) % 3

    def gradients(x, labels):
        with torch.autocast("xla", dtype=torch.bfloat16):
            logits = model(x)
            loss = F.cross_entropy(logits, labels) + logits.softmax(1).pow(2).sum()
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    with counting() as cost:
        got = gradients(*lazyxla.bounded([x, labels], 0, 8))
    assert not cost.executions and not any(name.startswith(("ExactShape", "aten::")) for name in cost.counters)
    want = gradients(x.to("xla"), labels.to("xla"))
    torch.testing.assert_close(lazyxla.to_cpu(got), lazyxla.to_cpu(want), rtol=1.6e-2, atol=1e-5)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_overflows_as_on_the_cpu(fused):
    def train(device):
        weight = nn.Parameter(torch.ones(2, 4, device=device))
        optimizer = torch.optim.Adam([weight], lr=0.125, fused=fused)
        scaler, scales = torch.amp.GradScaler(device, init_scale=2.0**17, growth_interval=2), []

        def step(_):
            optimizer.zero_grad()
            with torch.autocast(device, dtype=torch.float16):
                loss = F.linear(torch.ones(1, 4, device=device), weight).float().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())

        assert late_compiles(step, steps=9, warm_up=6) == 0
        return scales, weight.detach().cpu()

    got, want = train("xla"), train("cpu")
    assert want[0][:3] == [2.0**16, 2.0**15, 2.0**15]
    torch.testing.assert_close(got, want)


def dtypes_by_default():
    asked = torch.get_autocast_dtype("xla")
    with torch.autocast("xla"):
        x = torch.ones(2, 2, device="xla")
        return asked, (x @ x).dtype


def test_the_default_is_bfloat16_in_every_thread():
    with ThreadPoolExecutor(1) as pool:
        assert dtypes_by_default() == pool.submit(dtypes_by_default).result() == (torch.bfloat16, torch.bfloat16)


def test_the_default_is_bfloat16_in_a_thread_that_threading_did_not_start():
    results = queue.SimpleQueue()
    _thread.start_new_thread(lambda: results.put(dtypes_by_default()[1]), ())
    assert results.get(timeout=60) == torch.bfloat16


def test_a_region_without_a_dtype_keeps_that_of_the_region_around_it():
    with torch.autocast("xla", torch.float16):
        assert dtypes_by_default() == (torch.float16, torch.float16)
    assert dtypes_by_default() == (torch.bfloat16, torch.bfloat16)

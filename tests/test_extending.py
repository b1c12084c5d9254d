"""Users' own lowerings, mixed precision under PyTorch/XLA's names, and `torch.compile`."""

import pytest
import torch
from harness import counting, late_compiles, matches_cpu

import lazyxla
import torch_xla
import torch_xla.amp
import torch_xla.backends
from examples.custom_op import soft_cap
from torch_xla.amp import syncfree


def test_a_users_lowering_keeps_their_op_in_the_graph():
    matches_cpu(lambda x: (y := soft_cap(x, 2.0), torch.autograd.grad(y.sum(), x)), torch.randn(5, requires_grad=True))
    x = torch.ones(3, device="xla")
    assert late_compiles(lambda step: x.copy_(soft_cap(x, step + 0.5))) == 0


@pytest.mark.parametrize(("name", "message"), [("example::missing", "There is no op"), ("aten::sin", "already has")])
def test_a_lowering_that_cannot_be_used_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        lazyxla.register_lowering(name)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_sync_free_optimizers_skip_a_bad_step_without_a_read(name):
    def train(module, device, factors):
        weight = torch.nn.Parameter(torch.ones(3).to(device))
        optimizer = getattr(module, name)([weight], lr=0.1)
        scaler = torch_xla.amp.GradScaler(init_scale=4.0, enabled=device == "xla")
        for factor in factors:
            optimizer.zero_grad()
            scaler.scale((weight.square() * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight, optimizer, scaler

    with counting() as cost:
        weight, optimizer, scaler = train(syncfree, "xla", [1.0, torch.inf, 2.0])
        optimizer.step(found_inf=torch.ones(1, device="xla"))
    assert "aten::_local_scalar_dense" not in cost.counters and not cost.fallbacks
    torch.testing.assert_close(weight.cpu(), train(torch.optim, "cpu", [1.0, 2.0])[0])
    assert scaler.get_scale() == 2


def test_upstreams_autocast_is_bfloat16():
    x = torch.ones(2, 2, device="xla")
    with torch_xla.amp.autocast(torch_xla.device()):
        assert (x @ x).dtype == torch.bfloat16


def test_matmul_precision_is_part_of_the_program():
    x = torch.ones(7, 11).to("xla")
    assert torch_xla.backends.get_mat_mul_precision() == "highest"
    with counting() as cost:
        for precision in ("default", "highest", "default", "highest"):
            torch_xla.backends.set_mat_mul_precision(precision)
            assert (x @ x.t()).sum().item() == 7 * 7 * 11
    assert cost.compiles == 2
    with pytest.raises(ValueError, match="default, high, highest"):
        lazyxla.set_matmul_precision("fast")
    lazyxla.set_matmul_precision(None)


def test_torch_compile_gives_the_same_step():
    def run(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.GELU()).to(device)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        forward = torch.compile(model, backend="openxla") if device.type == "xla" else model
        forward(torch.randn(2, 3).to(device)).sum().backward()
        optimizer.step()
        return list(model.parameters())

    matches_cpu(run)

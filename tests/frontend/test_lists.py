"""Ops on lists go through their entries in order, as the CPU's do."""

import pytest
import torch
from harness import counting, matches_cpu
from torch import nn

ALIASED = {
    "listed twice": lambda x, y: torch._foreach_lerp_([x, y, x], [y + 1, y + 2, y + 3], 0.5),
    "overlapping views": lambda x, y: torch._foreach_mul_([x[:4], x[2:], y], [2.0, 3.0, 4.0]),
    "a later entry reads an earlier one": lambda x, y: torch._foreach_add_([x, y], [y, x], alpha=2),
    "a chain of copies": lambda x, y: torch._foreach_copy_([x[:3], x[3:]], [y[:3], x[:3]]),
    "the shared operand is written": lambda x, y: torch._foreach_mul_([x[2], y], x[2]),
    "interleaved": lambda x, y: torch._foreach_neg_([x[::2], x[1::2], x[::3]]),
}


@pytest.mark.parametrize("name", ALIASED)
def test_aliased_entries(name):
    matches_cpu(lambda x, y: (ALIASED[name](x, y), x, y)[1:], torch.randn(6), torch.randn(6))


def test_separate_parts_of_one_storage_are_one_op():
    parts = list(torch.ones(8).to("xla").split(2))
    with counting() as cost:
        torch._foreach_addcmul_(parts, parts, parts)
    assert cost.counters == {"xla::_foreach_addcmul_": 1}


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
def test_parameters_that_share_memory(kind):
    def run(x):
        parameters = [nn.Parameter(x[:4]), nn.Parameter(x[2:])]
        optimizer = kind(parameters, lr=0.1, weight_decay=0.5)
        for _ in range(2):
            (parameters[0] * parameters[1]).sum().backward()
            optimizer.step()
        return x

    matches_cpu(run, torch.randn(6))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
def test_a_backward_pass_after_a_step_refuses_the_changed_weights(kind):
    weight = nn.Parameter(torch.ones(3).to("xla"))
    loss = weight.square().sum()
    loss.backward(retain_graph=True)
    kind([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_have_no_version_to_bump():
    with torch.inference_mode():
        matches_cpu(lambda x: (torch._foreach_add_([x], 1), x)[1], torch.ones(2))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.Adam, {"fused": True, "amsgrad": True}),
        (torch.optim.SGD, {"fused": True, "momentum": 0.9}),
    ],
)
def test_state_of_another_shape_is_refused_and_loses_nothing(kind, options):
    small, large = (nn.Parameter(torch.ones(size, size).to("xla")) for size in (2, 512))
    old, new = kind([small], **options), kind([large], **options)
    small.grad, large.grad = torch.ones_like(small), torch.ones_like(large)
    old.step()
    new.load_state_dict(old.state_dict())
    with pytest.raises(RuntimeError, match=r"shape \[2, 2\], but its parameter has shape \[512, 512\]"):
        new.step()
    assert large.min().item() == 1


def test_a_fused_step_takes_an_expanded_gradient():
    def run(x):
        parameter = nn.Parameter(x)
        parameter.grad = x.new_ones(()).expand(x.shape)
        torch.optim.Adam([parameter]).step()
        return x

    matches_cpu(run, torch.randn(512, 512))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.NAdam, torch.optim.Adagrad])
def test_a_parameter_that_is_listed_twice(kind):
    def run(x):
        parameter = nn.Parameter(x)
        optimizer = kind([parameter, parameter], lr=0.1)
        for _ in range(2):
            parameter.square().sum().backward()
            optimizer.step()
        return parameter

    matches_cpu(run, torch.randn(6))


def test_nesterovs_momentum_leaves_the_gradients():
    def run(x):
        parameter = nn.Parameter(x)
        parameter.square().sum().backward()
        torch.optim.SGD([parameter], 0.1, momentum=0.9, nesterov=True).step()
        return parameter, parameter.grad

    matches_cpu(run, torch.randn(6))


def test_a_list_copy_crosses_devices():
    sources = [torch.randn(2, 3), torch.randn(()), torch.randn(4).to("xla"), torch.randn(2).to("xla")]
    for devices in ["xla"] * 4, ["cpu"] * 4, ["cpu", "xla"] * 2:
        targets = [torch.zeros_like(x, device=device) for x, device in zip(sources, devices)]
        with counting() as cost:
            torch._foreach_copy_(targets, sources, non_blocking=True)
        torch.testing.assert_close(targets, sources, check_device=False)
        assert (cost.fallbacks, [x._version for x in targets]) == ({}, [1] * 4)


def test_each_entry_of_a_list_is_computed_on_its_own_device():
    def run(xs):
        torch._foreach_lerp_(xs, torch._foreach_mul(xs, 3), 0.5)
        return [*torch._foreach_norm(xs), *torch._foreach_pow(2, xs), *torch._foreach_addcmul(xs, xs, xs)]

    on_cpu, devices = [torch.randn(3), torch.randn(2), torch.randn(())], ["xla", "cpu", "cpu"]
    got = run([x.to(device, copy=True) for x, device in zip(on_cpu, devices)])
    torch.testing.assert_close(got, run(on_cpu), check_device=False)
    assert [x.device.type for x in got] == devices * 3

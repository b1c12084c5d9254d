"""Each optimizer of `torch.optim` that reads no value: one program a step, with the CPU's results."""

import io
import random

import pytest
import torch
from harness import counting, matches_cpu
from torch import nn, optim

CASES = [
    *((name, {}) for name in ("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam")),
    *((name, {}) for name in ("RMSprop", "Rprop")),
    ("Adafactor", {"weight_decay": 0.1, "maximize": True, "d": 2.0, "eps": (1e-6, 0.5), "foreach": True}),
    ("ASGD", {"t0": 2, "lambd": 0.1, "weight_decay": 0.1, "foreach": False}),
    ("AdamW", {"foreach": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.5, "nesterov": True, "maximize": True}),
]


def take_steps(parameters, optimizer, count):
    for _ in range(count):
        optimizer.zero_grad()
        sum(p.sin().sum() for p in parameters).backward()
        optimizer.step()


@pytest.mark.parametrize(("name", "options"), CASES)
@pytest.mark.parametrize("is_loaded_on_the_cpu", [False, True])
def test_a_step_is_one_program_before_and_after_a_checkpoint(name, options, is_loaded_on_the_cpu):
    def run(*tensors):
        parameters = list(map(nn.Parameter, tensors))
        optimizer, file = getattr(optim, name)(parameters, lr=0.05, **options), io.BytesIO()
        with counting() as before:
            take_steps(parameters, optimizer, 3)
        torch.save(optimizer.state_dict(), file)
        location = "cpu" if is_loaded_on_the_cpu else tensors[0].device
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location=location))
        with counting() as after:
            take_steps(parameters, optimizer, 2)
        assert tensors[0].is_cpu or (before.executions, after.executions) == (3, 2)
        return parameters

    matches_cpu(run, torch.randn(2, 3, 4), torch.randn(5))


def test_sgds_first_step_has_the_program_of_the_others():
    parameters = [nn.Parameter(torch.randn(3).to("xla"))]
    with counting() as cost:
        take_steps(parameters, optim.SGD(parameters, 0.1, momentum=0.9), 3)
    assert cost.compiles == 1


def test_sgd_starts_the_momentum_of_a_parameter_that_joins_late():
    def run(*tensors):
        parameters = list(map(nn.Parameter, tensors))
        optimizer = optim.SGD(parameters, 0.1, momentum=0.9, dampening=0.5)
        take_steps(parameters[:1], optimizer, 2)
        take_steps(parameters, optimizer, 2)
        return parameters, [state["momentum_buffer"] for state in optimizer.state.values()]

    matches_cpu(run, torch.randn(3), torch.randn(4))


@pytest.mark.parametrize("name", ["SGD", "ASGD"])
def test_a_differentiable_step_has_its_gradient(name):
    def run(x):
        weight = x.clone().requires_grad_()
        updated = weight.clone()
        optimizer = getattr(optim, name)([updated], 0.1, differentiable=True)
        for _ in range(2):
            updated.grad = weight * 3
            optimizer.step()
        return torch.autograd.grad(updated.sum(), weight)

    matches_cpu(run, torch.randn(3))


def test_asgd_takes_a_group_that_is_partly_on_the_cpu():
    def run(x):
        parameters = [nn.Parameter(x), nn.Parameter(torch.ones(2))]
        for p in parameters:
            p.grad = p.detach().sin()
        optim.ASGD(parameters).step()
        return parameters[0]

    matches_cpu(run, torch.randn(3))


def test_a_long_list_is_read_anew_when_a_tensor_becomes_a_view():
    def run(x):
        tensors = [x + at for at in range(10)]
        first = torch._foreach_mul(tensors, 2.0)
        tensors[3], tensors[7] = tensors[3].t(), torch._neg_view(tensors[7])
        return first, torch._foreach_mul(tensors, 2.0)

    matches_cpu(run, torch.randn(3, 3))


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 1e25])
def test_adafactor_keeps_a_bad_gradient_to_its_own_element(bad):
    def run(x, grad):
        parameter = nn.Parameter(x)
        parameter.grad = grad
        optimizer = optim.Adafactor([parameter], 0.1)
        optimizer.step()
        optimizer.step()
        return parameter

    matches_cpu(run, torch.randn(4), torch.tensor([bad, 1.0, -2.0, 3.0]))


@pytest.mark.parametrize("name", ["Adafactor", "Adam", "NAdam", "RMSprop"])
def test_a_parameter_joins_late_when_the_device_is_the_default(name):
    def run(*tensors):
        parameters = list(map(nn.Parameter, tensors))
        with tensors[0].device:
            optimizer = getattr(optim, name)(parameters, 0.05)
            take_steps(parameters[:1], optimizer, 2)
            take_steps(parameters, optimizer, 2)
            with counting() as cost:
                take_steps(parameters, optimizer, 2)
        assert tensors[0].is_cpu or cost.executions == 2
        return parameters

    matches_cpu(run, torch.randn(3), torch.randn(4))


@pytest.mark.parametrize("name", ["Adam", "NAdam"])
@pytest.mark.parametrize("count", [lambda p: torch.tensor(7), lambda p: p.new_tensor(7.0)], ids=["integer", "device"])
def test_one_count_is_replaced(name, count):
    def run(*tensors):
        parameters = list(map(nn.Parameter, tensors))
        optimizer = getattr(optim, name)(parameters, 0.05)
        take_steps(parameters, optimizer, 2)
        optimizer.state[parameters[1]]["step"] = count(parameters[1])
        take_steps(parameters, optimizer, 2)
        assert [state["step"].item() for state in optimizer.state.values()] == [4, 9]
        return parameters

    matches_cpu(run, torch.randn(3), torch.randn(4))


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="This PyTorch has no `grad_dtype`.")
@pytest.mark.parametrize(("options", "dtype"), [({}, torch.bfloat16), ({"momentum": 0.9}, torch.float64)])
def test_sgd_takes_gradients_of_another_dtype(options, dtype):
    def run(x, grad):
        parameter = nn.Parameter(x)
        parameter.grad_dtype = dtype
        parameter.grad = grad
        optimizer = optim.SGD([parameter], 0.1, **options)
        optimizer.step()
        optimizer.step()
        return parameter

    matches_cpu(run, torch.randn(4), torch.randn(4, dtype=dtype))


def test_sgd_keeps_its_momentum_when_the_model_changes_its_dtype():
    def run(x):
        parameters = nn.ParameterList([x])
        optimizer = optim.SGD(parameters, 0.1, momentum=0.9)
        take_steps(parameters, optimizer, 2)
        take_steps(parameters.float(), optimizer, 2)
        return parameters[0]

    matches_cpu(run, torch.randn(4, dtype=torch.float64))


def test_adam_stops_compiling_when_parameters_miss_steps_at_random():
    def run(x):
        parameters, choice = [nn.Parameter(row.clone()) for row in x], random.Random(0)
        optimizer = optim.Adam(parameters, 0.05)
        for _ in range(2):
            with counting() as cost:
                for _ in range(15):
                    take_steps(choice.sample(parameters, 7), optimizer, 1)
        assert cost.compiles == 0
        return parameters

    matches_cpu(run, torch.randn(10, 3))

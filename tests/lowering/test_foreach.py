"""Ops on lists of tensors, and the fused optimizers."""

import math

import pytest
import torch
from harness import matches_cpu


def tensors(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in ((3, 2), (), (5,))]


def test_every_kind_of_operand():
    def apply(xs):
        weights, ys = [0.5, 2, -1.5], torch._foreach_exp(xs)
        results = [
            torch._foreach_add(xs, ys, alpha=0.3),
            torch._foreach_add(xs, xs[1], alpha=2),
            torch._foreach_sub(xs, weights),
            torch._foreach_div(xs, 3),
            torch._foreach_addcmul(xs, xs, ys, weights),
            torch._foreach_addcdiv(xs, xs, ys, torch.tensor(weights)),
            torch._foreach_lerp(xs, ys, weights),
            torch._foreach_pow(2.0, xs),
            torch._foreach_pow(xs, 2),
            torch._foreach_clamp_min(xs, 0.1),
        ]
        torch._foreach_mul_(xs, ys)
        copies = [torch.empty_like(x, dtype=torch.float64) for x in xs]
        torch._foreach_copy_(copies, xs)
        torch._foreach_zero_(ys)
        return results, [copy.float() for copy in copies], ys

    matches_cpu(apply, tensors())


def test_lists_may_mix_dtypes_and_hold_empty_tensors():
    mixed = [torch.arange(3), torch.ones(0), torch.ones(2).bfloat16()]
    matches_cpu(lambda xs: (torch._foreach_mul(xs, 0.5), torch._foreach_sqrt(xs)), mixed)


def test_norms_and_maxima_keep_nan():
    def reduce(xs):
        norms = [torch._foreach_norm(xs, order) for order in (0, 1, 2, 3.5, -1, math.inf, -math.inf)]
        return norms, torch._foreach_max(xs)

    spoiled = torch.ones(8000).index_fill(0, torch.tensor(4321), math.nan)
    matches_cpu(reduce, [tensors()[0], spoiled, torch.ones(1000).bfloat16()])


@pytest.mark.parametrize(
    ("optimizer", "options", "scaled"),
    [
        (torch.optim.Adam, {"weight_decay": 0.1, "maximize": True}, False),
        (torch.optim.AdamW, {"amsgrad": True, "lr": torch.tensor(0.1)}, True),
        (torch.optim.SGD, {}, False),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, True),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3}, False),
        (torch.optim.Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1}, True),
    ],
)
def test_fused_optimizers(optimizer, options, scaled):
    def train(params):
        stepper = optimizer(params, fused=True, **{"lr": 0.1} | options)
        for step in range(3):
            for param in params:
                param.grad = param.sin()
            if scaled:
                stepper.grad_scale = torch.tensor(4.0, device=params[0].device)
                stepper.found_inf = torch.tensor(float(step == 1), device=params[0].device)
            stepper.step()
        return params, [param.grad for param in params]

    matches_cpu(train, tensors()[:2])


def test_loss_scaling():
    def update(grads, scale, streak):
        history = []
        for batch in (grads[:1], grads[:1], grads):
            found_inf = torch.zeros_like(scale)
            torch._amp_foreach_non_finite_check_and_unscale_(batch, found_inf, scale.reciprocal())
            torch._amp_update_scale_(scale, streak, found_inf, 2.0, 0.25, 2)
            history.append((found_inf, scale.clone(), streak.clone()))
        return history, grads

    grads = [torch.ones(3), torch.tensor([1, math.inf])]
    matches_cpu(update, grads, torch.tensor([8.0]), torch.zeros(1, dtype=torch.int32))

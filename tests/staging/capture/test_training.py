"""Whole training steps are replayed, and end where the plain Python ends."""

import copy
import functools
import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import counting
from staging.capture.twins import Training, batch, both_ways, network, on_device
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import lazyxla
import torch_xla.core.xla_model as xm


class Lion(optim.Optimizer):
    """It keeps a Python count, and branches on that."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state["step"] = state.get("step", 0) + 1
            state["mean"] = state.get("mean", 0) * 0.9 + p.grad
            p.sub_(state["mean"].tanh() if state["step"] % 5 else p.grad, alpha=self.param_groups[0]["lr"])


OPTIMIZERS = {
    **{name: getattr(optim, name) for name in ("Adafactor", "Adam", "ASGD", "NAdam", "RAdam", "Rprop", "SGD")},
    "amsgrad": functools.partial(optim.AdamW, amsgrad=True),
    "fused": functools.partial(optim.Adam, fused=True),
    "nesterov": functools.partial(optim.SGD, momentum=0.9, nesterov=True),
    "own": Lion,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_follows_its_schedule(name):
    def program(wrap):
        training = Training(wrap, lambda parameters: OPTIMIZERS[name](parameters, lr=0.01))
        schedule = optim.lr_scheduler.CosineAnnealingLR(training.optimizer, 12)
        for _ in range(12):
            with counting() as cost:
                training.train(1)
            assert cost.executions == 1
            schedule.step()
        return training.outcome()

    assert both_ways(program).replays == 9


def test_a_replay_shares_the_plain_steps_program_and_records_nothing():
    Training(lambda step: step).train(3)
    with counting() as warm_up:
        training = Training(lazyxla.capture).train(4)
    with counting() as cost:
        training.train(20)
    assert (warm_up.compiles, cost.compiles, cost.executions) == (0, 0, 20)
    assert not [name for name in cost.counters if name.startswith("xla::")]


def test_checks_thin_out():
    assert next(Training(lazyxla.capture).train(240).runs) == 3 + 3


def test_autocast_inside_and_around_the_step():
    def program(wrap):
        training = Training(wrap).train(5)
        training.context = functools.partial(torch.autocast, "xla")
        training.train(5)
        predict, x = wrap(torch.no_grad()(training.model.eval())), on_device(8, 6)
        with torch.autocast("xla"):
            narrow = [predict(x) for _ in range(4)]
        return training.outcome(), narrow, predict(x)

    assert both_ways(program).replays == 2 + 3 + 2


@pytest.mark.parametrize("where", ["a_loop_inside", "a_flag", "the_optimizer_outside"])
def test_accumulation(where):
    def program(wrap):
        model = network()
        optimizer = optim.Adam(model.parameters(), 0.01)

        def update():
            optimizer.step()
            optimizer.zero_grad()

        @wrap
        def step(batches, is_last):
            for x, y in batches:
                F.cross_entropy(model(x), y).backward()
            if is_last:
                update()

        for _ in range(8):
            if where == "a_loop_inside":
                step([batch() for _ in range(3)], True)
            else:
                for at in range(3):
                    step([batch()], where == "a_flag" and at == 2)
            if where == "the_optimizer_outside":
                update()
        return model.state_dict()

    assert both_ways(program).replays >= (5 if where == "a_loop_inside" else 15)


def test_changing_shapes_share_padded_programs():
    def program(wrap):
        training = Training(wrap)
        for rows in [5, 7, 6] * 5:
            training.train(1, rows)
        return training.outcome()

    assert both_ways(program, rtol=1e-4, atol=1e-5).replays >= 7


def test_sizes_from_data_and_bounded_arguments():
    def program(wrap):
        model = nn.Linear(6, 1).to("xla")
        optimizer = optim.Adam(model.parameters(), 0.01)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = model(x[x[:, 0] > 0]).square().sum() / x.shape[0]
            loss.backward()
            optimizer.step()
            return loss

        with lazyxla.dynamic_shapes():
            fixed = [step(on_device(8, 6)) for _ in range(6)]
            return fixed, [step(lazyxla.bounded(torch.randn(rows, 6), 0, 8)) for rows in [4, 7] * 4]

    assert both_ways(program).replays == 3 + 4


def test_a_gan_with_checkpointing_and_a_mean_of_its_weights():
    def program(wrap):
        maker, critic = nn.Sequential(nn.Linear(2, 6), nn.Dropout(0.2)).to("xla"), network()
        mean = copy.deepcopy(maker).requires_grad_(False)
        # The batch norm leaves some gradients zero but for rounding, which the usual eps would scale to a whole step.
        first = optim.RMSprop(critic.parameters(), 0.01, eps=1e-2)
        second = optim.Adam(maker.parameters(), 0.01, eps=1e-2)

        @wrap
        def step(real):
            fake = checkpoint(maker, torch.randn(8, 2, device="xla"), use_reentrant=False)
            first.zero_grad()
            (critic(fake.detach()) - critic(real)).mean().backward()
            before = critic[0].weight.detach().clone()
            xm.optimizer_step(first, barrier=True)
            critic.requires_grad_(False)
            second.zero_grad()
            (-critic(fake).mean()).backward()
            second.step()
            critic.requires_grad_(True)
            torch._foreach_lerp_(list(mean.parameters()), [p.detach() for p in maker.parameters()], 0.1)
            return (critic[0].weight.detach() - before).norm()

        return [step(on_device(8, 6)) for _ in range(8)], mean.state_dict(), critic.state_dict()

    assert both_ways(program).replays == 5


def test_a_sample_keeps_its_history_for_the_generators_step():
    def program(wrap):
        maker, critic = nn.Linear(2, 2).to("xla"), nn.Linear(2, 1).to("xla")

        @wrap
        def judge(noise):
            critic((fake := maker(noise)).detach()).sum().backward()
            return fake

        for _ in range(6):
            judge(on_device(2)).sum().backward()
        return maker.weight.grad

    assert "autograd still tracks" in both_ways(program).report


def test_an_optimizer_that_replaces_a_storage_now_and_then():
    class Lookahead(optim.SGD):
        steps = 0

        def step(self):
            super().step()
            self.steps += 1
            for p in self.param_groups[0]["params"] if self.steps % 5 == 0 else ():
                p.data = p.data * 0.9

    def program(wrap):
        weight = nn.Parameter(on_device(2))
        optimizer = Lookahead([weight], 0.01)

        @wrap
        def step():
            optimizer.zero_grad()
            weight.sin().sum().backward()
            optimizer.step()
            return weight.data.mul_(0.99).sum()

        return [step() for _ in range(36)]

    assert both_ways(program).replays == 31


@pytest.mark.parametrize("make", [optim.Adam, optim.RAdam])
def test_a_failed_step_is_skipped_and_not_counted(make):
    def program(wrap):
        training = Training(wrap, make).train(6)
        with pytest.raises(IndexError):
            training.step(on_device(8, 6), torch.full((8,), 7).to("xla")).item()
        assert {state["step"].item() for state in training.optimizer.state.values()} == {6}
        return training.train(6).outcome()

    assert both_ways(program).replays >= 7


def test_a_replay_advances_version_counters():
    training = Training(lazyxla.capture).train(6)
    loss = training.model(on_device(8, 6)).sum()
    training.train(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_replayed_loss_refuses_a_second_backward_pass():
    loss = Training(lazyxla.capture).train(6).results[-1]
    with pytest.raises(RuntimeError, match="result of a captured step"):
        loss.backward()


def test_nothing_outlives_the_captured_function():
    training = Training(lazyxla.capture).train(6)
    weight = weakref.ref(training.model[0].weight)
    del training
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("whole_layer", [False, True])
def test_weights_that_the_program_has_replaced_are_let_go(whole_layer):
    model = nn.Sequential(nn.Linear(2, 2)).to("xla")
    step, weight = lazyxla.capture(torch.no_grad()(model)), weakref.ref(model[0].weight)
    step(on_device(2))
    if whole_layer:
        model[0] = nn.Linear(2, 3).to("xla")
    else:
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    step(on_device(2))
    gc.collect()
    assert weight() is None


def _reload(training, kept):
    weights, state = copy.deepcopy((training.model.state_dict(), training.optimizer.state_dict()))
    training.train(1)
    training.model.load_state_dict(weights)
    training.optimizer.load_state_dict(state)


def _set_data(training, kept):
    training.model[0].weight.data = random.choice([on_device(8, 6), on_device(6, 8).t(), on_device(9, 6)[1:]])


def _hook(training, kept):
    module, parameter = training.model[3], training.model[4].bias
    handle = random.choice(
        [lambda: module.register_forward_hook(lambda *args: args[2] * 2), lambda: parameter.register_hook(torch.neg)]
    )()
    training.train(4)
    handle.remove()


def _keep(training, kept):
    weight = training.model[4].weight
    grad = weight.grad if weight.grad is not None else weight.detach()
    kept.append(random.choice([lambda: grad, grad.detach, grad[0].clone, grad.t, weight.detach().clone])())


BETWEEN_STEPS = [
    _reload,
    _set_data,
    _hook,
    _keep,
    _keep,
    lambda t, kept: t.model.train(not t.model.training),
    lambda t, kept: setattr(t.model[2], "p", random.choice([0.1, 0.3])),
    lambda t, kept: t.model[1].weight.requires_grad_(not t.model[1].weight.requires_grad),
    lambda t, kept: t.model[4].weight.detach().mul_(0.9),
    lambda t, kept: t.optimizer.param_groups[0].update(lr=random.random() / 100, weight_decay=random.random()),
    lambda t, kept: t.optimizer.param_groups[0].update(maximize=not t.optimizer.param_groups[0]["maximize"]),
    lambda t, kept: t.optimizer.zero_grad(set_to_none=random.random() < 0.5),
    lambda t, kept: t.optimizer.state.clear(),
    lambda t, kept: t.optimizer.step(),
    lambda t, kept: t.train(3, scale=0.5),
    lambda t, kept: kept.append(torch.rand(2, device="xla")),
    lambda t, kept: kept.append(lazyxla.from_jax(lazyxla.to_jax(t.model[4].bias))),
    lambda t, kept: torch.manual_seed(random.randrange(100)),
]


@pytest.mark.parametrize("seed", range(4))
def test_random_changes_between_calls(seed):
    def program(wrap):
        random.seed(seed)
        make = functools.partial(optim.SGD, momentum=0.9) if seed % 2 else optim.AdamW
        training, kept = Training(wrap, lambda parameters: make(parameters, lr=0.01)), []
        for change in random.sample(BETWEEN_STEPS, 9):
            training.train(random.randrange(4, 7))
            change(training, kept)
        return training.train(3).outcome(), kept

    assert both_ways(program, rtol=1e-4, atol=1e-5).replays >= 15

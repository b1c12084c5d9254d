"""What a captured step sees of its arguments and of Python's state, and what it leaves there."""

import abc
import collections
import contextlib
import dataclasses
import gc
import itertools
import random
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import counting
from staging.capture.twins import both_ways, on_device
from torch import nn

import lazyxla

SCALE = 1.0


class Settings:
    __slots__ = ("scale",)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * SCALE


class ScaledConvolution(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x[None], weight * SCALE, bias)


def _gradient_through_scaled(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(Scaled.apply(x).sum(), x)


def _set_global(value):
    globals().update(SCALE=value)


def _unless_one(holder):
    return lambda value: value == 1 or setattr(holder, "scale", value)


def _holders():
    """For each kind of place, a step that reads a number there and a function that sets it."""
    table, items, space, slotted = {"scale": 1.0}, [1.0], types.SimpleNamespace(scale=1.0), Settings()
    array, tensor, members, queue = np.ones(2), torch.ones(()), {1.0}, collections.deque([1.0], 1)
    kind = type("Kind", (), {"scale": 1.0, "__module__": __name__})
    instance, slotted.scale = kind(), 1.0
    subclass, module = type("Subclass", (kind,), {"__module__": __name__}), types.ModuleType("settings")
    module.__file__, mask = __file__, on_device(2)
    return {
        "global": (lambda x: x * SCALE, _set_global),
        "dict": (lambda x: x * table["scale"], lambda value: table.update(scale=value)),
        "list": (lambda x: x * items[-1], items.append),
        "attribute": (lambda x: x * space.scale, lambda value: setattr(space, "scale", value)),
        "slot": (lambda x: x * slotted.scale, lambda value: setattr(slotted, "scale", value)),
        "class": (lambda x: x * kind.scale, lambda value: setattr(kind, "scale", value)),
        "shadow": (lambda x: x * instance.scale, lambda value: setattr(instance, "scale", value)),
        "new_in_class": (lambda x: x * subclass.scale, _unless_one(subclass)),
        "new_in_module": (lambda x: x * getattr(module, "scale", 1.0), _unless_one(module)),
        "new_on_tensor": (lambda x: x * getattr(mask, "scale", 1.0), _unless_one(mask)),
        "on_tensor": (lambda x: x * mask.scale, lambda value: setattr(mask, "scale", value)),
        "backward": (_gradient_through_scaled, _set_global),
        "override": (ScaledConvolution(1, 1, 1).to("xla").requires_grad_(False), _set_global),
        "array": (lambda x: x * float(array[0]), array.fill),
        "cpu_tensor": (lambda x: x * tensor, tensor.fill_),
        "set": (lambda x: x * max(members), members.add),
        "deque": (lambda x: x * queue[0], queue.append),
    }


@pytest.mark.parametrize("place", _holders())
def test_a_change_is_seen_at_once(place):
    def program(wrap):
        step, set_to = _holders()[place]
        step, results = wrap(step), []
        for value in 1.0, 2.0:
            set_to(value)
            results += [step(on_device(2)) for _ in range(4)]
        return results

    assert both_ways(program).replays == 4


def test_a_count_that_the_step_never_reads_is_no_obstacle():
    class Trainer:
        def __init__(self):
            self.weight, self.step = nn.Parameter(on_device(2)), 0
            self.optimizer = torch.optim.SGD([self.weight], 0.1)

        def __call__(self):
            self.optimizer.zero_grad()
            self.weight.square().sum().backward()
            self.optimizer.step()

    def program(wrap):
        trainer = Trainer()
        step = wrap(trainer)
        for _ in range(8):
            step()
            trainer.step += 1
        return trainer.weight

    assert both_ways(program).replays == 5


@pytest.mark.parametrize("base", [object, abc.ABC])
def test_a_trainers_loop_and_its_count_are_no_part_of_the_step(base):
    def program(wrap):
        @dataclasses.dataclass
        class Trainer(base):
            model: nn.Module
            last: torch.Tensor
            steps: int = 0

            @wrap
            def predict(self, x):
                self.last = self.model.train()(x)

            def train(self):
                while self.steps < 6:
                    self.predict(on_device(2))
                    self.steps += 1
                return self.last

        return Trainer(nn.Tanh(), on_device(2)).train()

    assert both_ways(program).replays == 4


@dataclasses.dataclass
class Batch:
    x: torch.Tensor

    def scaled(self):
        return self.x * SCALE


class Table(dict):
    pass


def _gradient(x):
    return torch.autograd.grad(x.sin().sum(), x)


@pytest.mark.parametrize(
    ("make", "step", "change"),
    [
        (Batch, lambda batch: batch.scaled(), lambda batch: _set_global(2.0)),
        (lambda x: Table(x=x), lambda table: table["x"] * getattr(table, "k", 1), lambda table: setattr(table, "k", 2)),
        (lambda x: x, lambda x: x * getattr(x, "scale", 1), lambda x: setattr(x, "scale", 2)),
        (nn.Parameter, _gradient, lambda x: x.register_hook(torch.neg)),
    ],
)
def test_the_state_behind_an_argument_is_seen(make, step, change):
    def program(wrap):
        _set_global(1.0)
        argument, captured = make(on_device(2)), wrap(step)
        results = [captured(argument) for _ in range(4)]
        change(argument)
        return results, [captured(argument) for _ in range(4)]

    assert both_ways(program).replays == 4


def test_a_hook_on_a_parameter_that_has_replaced_another():
    def program(wrap):
        weights = {}
        step, results = wrap(lambda: _gradient(weights["only"])), []
        for _ in range(2):
            weights["only"] = nn.Parameter(on_device(2))
            results += [step() for _ in range(3)]
        weights["only"].register_hook(torch.neg)
        return results, step()

    assert both_ways(program).replays == 4


def test_hooks_for_saved_tensors_and_anomaly_detection_get_the_python():
    def program(wrap):
        step, x = wrap(lambda x: _gradient(x.detach().requires_grad_())), on_device(2)
        results = [step(x) for _ in range(3)]
        with torch.autograd.set_detect_anomaly(True), pytest.warns(), pytest.raises(RuntimeError, match="nan"):
            step(x * torch.nan)
        with torch.autograd.graph.saved_tensors_hooks(torch.round, torch.clone):
            return results, step(x)

    assert both_ways(program).replays == 1


def test_a_result_of_inference_mode_is_an_inference_tensor():
    step = lazyxla.capture(torch.inference_mode()(lambda x: x * 2))
    assert all(step(on_device(2)).is_inference() for _ in range(4))


def test_a_generator_that_the_step_seeds_is_not_taken_for_the_default_one():
    def program(wrap):
        step = wrap(lambda: torch.rand(2, device="xla", generator=torch.Generator("xla").manual_seed(0)))
        return [step() for _ in range(4)], torch.rand(2, device="xla"), step()

    assert "sets a seed" in both_ways(program).report


@pytest.mark.parametrize(
    "step",
    [
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        lambda x: lazyxla.scan(lambda total, row: (total + row, total), x[0], x),
    ],
)
def test_a_traced_function_that_draws_nothing(step):
    def program(wrap):
        captured = wrap(step)
        return [captured(on_device(3, 2)) for _ in range(5)]

    assert both_ways(program).replays == 3


def test_a_changing_array_is_not_kept_for_each_call():
    array, x = np.zeros(1 << 17), on_device(2)
    step = lazyxla.capture(lambda: x * array.size)
    step()
    tracemalloc.start()
    for array[0] in range(12):
        step()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 5 * array.nbytes


def test_a_learning_rate_that_the_step_reads_is_guarded():
    def program(wrap):
        weight = nn.Parameter(on_device(2))
        optimizer = torch.optim.SGD([weight], 0.1)
        step, results = wrap(lambda x: x * optimizer.param_groups[0]["lr"]), []
        for optimizer.param_groups[0]["lr"] in [0.1] * 4 + [0.2] * 4:
            results.append(step(on_device(2)))
        return results

    assert both_ways(program).replays == 4


def test_tensors_that_are_rebound_by_the_step_or_between_calls():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(2))
            self.last = self.hidden = torch.zeros(2, device="xla")

        def forward(self, x):
            self.last, self.hidden = self.hidden, (self.hidden + x).tanh()
            self.mean = 0.9 * self.mean + 0.1 * self.hidden
            return self.last

    def program(wrap):
        module, x, results = Recurrent().to("xla"), None, []
        step = wrap(lambda: module(x))
        for _ in range(8):
            x = on_device(2)
            results.append(step())
        return results, module.mean, module.hidden

    assert both_ways(program).replays == 5


@dataclasses.dataclass
class Output:
    whole: torch.Tensor
    parts: dict


def test_results_keep_their_structure_and_aliasing():
    @lazyxla.capture
    def step(x, *, extra):
        y = (x + extra["bias"][0]).t()
        return Output(y, {"row": y[1], "again": y, "given": x, "view": x[0], "top": y.max(0), "name": "out"})

    for _ in range(5):
        x = torch.arange(6.0).view(2, 3).to("xla")
        out = step(x, extra={"bias": [torch.ones(3).to("xla")]})
        assert out.parts["again"] is out.whole and out.parts["given"] is x and out.parts["name"] == "out"
        assert out.whole.stride() == (1, 3) and out.parts["top"].values.tolist() == [3, 6]
        out.parts["row"].zero_(), out.parts["view"].fill_(9)
        assert (out.whole.tolist(), x.tolist()) == ([[1, 4], [0, 0], [3, 6]], [[9, 9, 9], [3, 4, 5]])
    assert lazyxla.metrics.counters()["CaptureReplay"]


def test_a_clone_is_told_from_its_original():
    def program(wrap):
        step, x = wrap(lambda a, b: b * 2), on_device(2)
        return [step(x, x.clone()) for _ in range(4)], step(x, on_device(2))

    assert both_ways(program).replays == 3


def test_a_copy_of_a_value_that_is_then_overwritten():
    def program(wrap):
        now, before = on_device(2), on_device(2)
        step = wrap(lambda: (before.copy_(now), now.add_(1))[0].clone())
        return [step() for _ in range(6)], now

    assert both_ways(program).replays == 4


@pytest.mark.parametrize(
    ("step", "replays"),
    [(lambda x, y: x[:, 1:].sum() + y.mean(), 6), (lambda x, y: x.mul_(2).sum(), 0), (lambda x, y: y[0], 0)],
)
def test_slices_that_move_along_a_data_set(step, replays):
    def program(wrap):
        data, captured = on_device(20, 3), wrap(step)
        return [captured(data[at : at + 2], data[at + 1 : at + 3]) for at in range(0, 16, 2)], data

    assert both_ways(program).replays == replays


def test_a_count_of_a_mask_is_not_frozen():
    def program(wrap):
        mask = torch.tensor([True, False, True]).to("xla")
        step = wrap(lambda x: x[mask].sum())
        results = [step(on_device(3)) for _ in range(5)]
        mask.fill_(True)
        return results, step(on_device(3))

    assert both_ways(program).replays == 0


def test_cpu_arguments_that_the_step_moves_to_the_device():
    def program(wrap):
        step = wrap(lambda batch: batch["x"].to("xla", torch.float64).sum() / len(batch["ids"]))
        return [step({"x": torch.randn(3), "ids": torch.randint(99, (3,))}) for _ in range(6)]

    assert both_ways(program).replays == 4


@pytest.mark.parametrize(
    "use", [lambda x: x.to("xla") * x[0].item(), lambda x: torch.as_tensor(x, device="xla") + x.to("xla")]
)
def test_cpu_arguments_that_the_step_computes_with(use):
    def program(wrap):
        step = wrap(use)
        return [step(torch.full((100,), value)) for value in [1.0] * 4 + [2.0]]

    assert both_ways(program).replays == 2


def test_generators_of_the_device_stay_live():
    def program(wrap):
        generator = torch.Generator("xla").manual_seed(5)
        step = wrap(lambda: torch.rand(2, device="xla", generator=generator) + torch.rand(2, device="xla"))
        results = [step() for _ in range(5)]
        generator.manual_seed(5)
        return results, step(), generator.get_state(), torch.rand(2, device="xla")

    assert both_ways(program).replays == 4


def test_a_gradient_for_an_argument():
    def program(wrap):
        step = wrap(lambda x: x.requires_grad_().sin().sum().backward())
        inputs = [on_device(2) for _ in range(5)]
        for x in inputs:
            step(x)
        return inputs, [x.grad for x in inputs]

    assert both_ways(program).replays == 3


def test_a_tensor_out_of_reach_is_still_read_and_written():
    def program(wrap):
        total = on_device(2)
        hidden = itertools.repeat(total)
        step = wrap(lambda x: next(hidden).add_(x) * 2)
        results = [step(on_device(2)) for _ in range(5)]
        total.zero_()
        return results, step(on_device(2)), total

    assert both_ways(program).replays == 3


def test_a_method_and_a_nested_captured_function():
    def program(wrap):
        inner = wrap(torch.sin)

        class Model:
            def __init__(self, scale):
                self.scale = scale

            @wrap
            def predict(self, x):
                return inner(x) * self.scale

        models = Model(2), Model(3)
        return [model.predict(on_device(2)) for _ in range(4) for model in models]

    assert both_ways(program).replays == 4


def test_a_step_may_be_longer_than_the_limit_of_other_code(monkeypatch):
    monkeypatch.setenv("LAZYXLA_MAX_PENDING_OPS", "8")

    @lazyxla.capture
    def step(x):
        for _ in range(40):
            x = x.sin()
        return x

    with counting() as cost:
        for _ in range(4):
            step(on_device(2))
    assert (cost.executions, cost.counters["CaptureReplay"]) == (4, 2)


def _obstacles(device="xla"):
    log, counter, weight, generator = (
        [],
        torch.zeros(()),
        nn.Parameter(torch.ones(2, device=device)),
        np.random.default_rng(0),
    )
    pair, numbers = {"state": (torch.ones(2, device=device), 1)}, itertools.count()
    optimizer, on_cpu = torch.optim.SGD([weight], 0.1), nn.Parameter(torch.ones(2))
    return {
        "CPU tensor that requires": lambda x: (on_cpu.sum().backward(), x)[1],
        "an optimizer's settings": lambda x: (optimizer.param_groups[0].update(lr=0.1), x)[1],
        "assign to `data`": lambda x: (setattr(weight, "data", x + 1), x)[1],
        "reading a tensor": lambda x: x * x.sum().item(),
        "changes Python state: step.log": lambda x: (log.append(x), x * len(log))[1],
        "writes to a CPU tensor": lambda x: x * counter.add_(1),
        "random numbers on the host": lambda x: x * (random.random() < 2),
        "draws random numbers": lambda x: x * (generator.random() < 2),
        "sets a seed": lambda x: (lazyxla.manual_seed(1), torch.rand_like(x))[1],
        "autograd still tracks": lambda x: x + weight,
        "replaces a tuple": lambda x: (pair["state"][0] + 0, pair.update(state=(x + 1, 1)))[0],
        "another shape": lambda x: x.unsqueeze_(0),
        "returns a CPU tensor": lambda x: torch.ones(2),
        "returns other Python values": lambda x: next(numbers),
        "the number": lambda x: x + next(numbers),
        "closure for the end": lambda x: (lazyxla.after_step(int), x)[1],
        "passes a closure": lambda x: optimizer.step(lambda: x + 1),
    }


@pytest.mark.parametrize("reason", _obstacles("cpu"))
def test_what_cannot_be_captured_runs_as_python_and_is_explained(reason):
    def program(wrap):
        step = wrap(_obstacles()[reason])
        return [step(on_device(2)) for _ in range(8)]

    found = both_ways(program)
    assert found.replays == 0
    assert reason in found.report and "test_state.py" in found.report


def test_an_argument_that_always_changes_is_explained_and_seldom_watched(monkeypatch):
    from lazyxla._staging.capture import watching

    watched, original = [], watching.watch
    monkeypatch.setattr(watching, "watch", lambda *args: (watched.append(1), original(*args))[1])

    def program(wrap):
        step, x = wrap(torch.mul), on_device(2)
        return [step(x, float(at)) for at in range(150)]

    assert "a plain argument changes between calls" in both_ways(program).report
    assert len(watched) < 30


@pytest.mark.parametrize(
    ("later", "words"),
    [(3.0, "the number 2.0 became 3.0"), ("branch", "aten::sin in the place of"), ("read", "reading a tensor")],
)
def test_a_check_raises_on_what_was_frozen_wrongly(later, words):
    unseen = itertools.chain([2.0] * 2, itertools.repeat(later))

    @lazyxla.capture
    def step(x):
        value = next(unseen)
        return x.sin() if value == "branch" else x * (x.sum().item() if value == "read" else value)

    x = torch.ones(1).to("xla")
    with pytest.raises(lazyxla.CaptureError, match=words) as caught:
        for _ in range(40):
            step(x)
    assert "> return x.sin() if" in str(caught.value)
    assert step(x).item() == pytest.approx({3.0: 3, "branch": np.sin(1), "read": 1}[later])


def test_a_check_does_not_blame_the_step_for_a_loaders_ops():
    with ThreadPoolExecutor(1) as loader:
        batches = []
        meanwhile = itertools.chain([int] * 2, itertools.repeat(lambda: batches.append(loader.submit(load).result())))
        step, x = lazyxla.capture(lambda x: (next(meanwhile)(), x * 2)[1]), on_device(2)

        def load():
            return x + 1

        for _ in range(35):
            step(x)
    assert len(batches) == 2


def test_a_check_does_not_depend_on_when_garbage_is_collected():
    weight = nn.Parameter(on_device(2))
    optimizer = torch.optim.RMSprop([weight])

    @lazyxla.capture
    def step():
        cycle = [weight.detach() * 2]
        cycle.append(cycle)
        del cycle
        optimizer.zero_grad()
        weight.square().sum().backward()
        optimizer.step()

    with contextlib.ExitStack() as stack:
        stack.callback(gc.set_threshold, *gc.get_threshold())
        for at in range(36):
            gc.set_threshold(100_000 if at < 30 else 2, 1000, 1000)
            step()


def test_inside_a_larger_step_the_python_runs():
    def program(wrap):
        step = wrap(torch.sin)
        with lazyxla.step():
            return [step(on_device(2)) for _ in range(4)]

    assert "inside a larger step" in both_ways(program).report


def test_only_a_callable_is_taken():
    with pytest.raises(TypeError, match="needs a function or a module, but got int"):
        lazyxla.capture(3)

"""A trace serves another call, or another layer, only if the Python state that it read is the same."""

import copy
import dataclasses
import functools
import random
import types

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import counting, late_compiles, matches_cpu
from torch import nn

import lazyxla

OPTIONS = {"scale": 2.0}


@dataclasses.dataclass(slots=True)
class Config:
    scale: float = 2.0


class Trainer:
    def __init__(self):
        self.config, self.steps = Config(), 0

    @property
    def scale(self):
        return self.config.scale

    def apply(self, x):
        return x * self.scale


def scaled_by_global(x):
    return x * OPTIONS["scale"]


def changing_state():
    """For each kind of state, a function that multiplies by it, and a function that sets it."""
    table, items, array, names = {"a": {"b": 2.0}}, [2.0], np.array([2.0]), types.SimpleNamespace(scale=2.0)
    trainer, scalar, vector, slope = Trainer(), torch.tensor(2.0), torch.full([3], 2.0), nn.LeakyReLU(2.0)
    steps = {"f": lambda x: x * 2.0}
    return {
        "dict": (lambda x: x * table["a"]["b"], lambda to: table["a"].update(b=to)),
        "list": (functools.partial(lambda xs, x: x * xs[-1], items), items.append),
        "array": (lambda x: x * float(array[0]), array.fill),
        "namespace": (lambda x: x * names.scale, functools.partial(setattr, names, "scale")),
        "method": (trainer.apply, functools.partial(setattr, trainer.config, "scale")),
        "global": (lambda x: scaled_by_global(x), lambda to: OPTIONS.update(scale=to)),
        "callable": (lambda x: steps["f"](x), lambda to: steps.update(f=lambda x: x * to)),
        "cpu_item": (lambda x: x * scalar.item(), scalar.fill_),
        "cpu_scalar": (lambda x: x * scalar, scalar.fill_),
        "cpu_through_numpy": (lambda x: x * vector[1], vector.numpy().fill),
        "cpu_upload": (lambda x: x * vector.to(x.device), vector.fill_),
        "module": (lambda x: -slope(-x), functools.partial(setattr, slope, "negative_slope")),
    }


def as_pure_scan(function):
    def body(carry, row):
        return function(carry), None

    return lambda x: lazyxla.scan(body, x, x[:1], pure=True)[0]


def through_jax(function):
    return lambda x: lazyxla.call_jax(function, (x,))


KINDS = list(changing_state())


@pytest.mark.parametrize(
    ("wrap", "kind"),
    [(wrap, kind) for wrap in (lazyxla.assume_pure, as_pure_scan) for kind in KINDS]
    + [(through_jax, kind) for kind in KINDS[:8]],
)
def test_changed_state_is_seen(wrap, kind):
    (function, assign), x = changing_state()[kind], torch.ones(3, device="xla")
    wrapped = wrap(function)
    with counting() as cost:
        for scale in (2.0, 5.0, 2.0):
            assign(scale)
            assert wrapped(x).tolist() == [scale] * 3
    assert "ControlFlowOpByOp" not in cost.counters


def test_state_that_is_not_read_or_that_the_function_changes_itself_is_no_reason_to_trace():
    calls, trainer = [], Trainer()
    pure = lazyxla.assume_pure(lambda x: calls.append(1) or trainer.apply(x))
    for step in range(6):
        trainer.steps += 1
        pure(torch.ones(step % 2 + 1, device="xla"))
    assert len(calls) == 2


def test_a_changing_cpu_scalar_does_not_keep_compiling():
    scale, x = torch.tensor(0.0), torch.ones(3, device="xla")
    pure = lazyxla.assume_pure(lambda x: x * scale)
    assert late_compiles(lambda step: (scale.fill_(step + 0.3), pure(x).cpu())) == 0


def test_a_cpu_scalar_gets_its_gradient():
    scale = torch.tensor(2.0, requires_grad=True)
    lazyxla.assume_pure(lambda x: x * scale.to(x.device))(torch.ones(3, device="xla")).sum().backward()
    assert scale.grad == 3


@pytest.fixture
def restored_default_dtype():
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("wrap", [lazyxla.assume_pure, functools.partial(torch.compile, backend="lazyxla")])
def test_the_default_dtype_autocast_and_grad_mode_are_seen(wrap, restored_default_dtype):
    def function(x, counts):
        return x @ x, counts / 3

    args = torch.ones(2, 2, device="xla", requires_grad=True), torch.ones(2, dtype=torch.int64, device="xla")
    wrapped = wrap(function)

    def check():
        got, want = wrapped(*args), function(*args)
        assert [(x.dtype, x.tolist()) for x in got] == [(x.dtype, x.tolist()) for x in want]
        assert got[0].requires_grad == want[0].requires_grad

    for mode in (torch.no_grad(), torch.enable_grad(), torch.autocast("xla", torch.bfloat16)):
        with mode:
            check()
    torch.set_default_dtype(torch.float64)
    check()


def test_call_jax_follows_the_settings_of_jax():
    def function(x):
        return x + x[None]

    x = torch.ones(3, device="xla")
    lazyxla.call_jax(function, (x,))
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        lazyxla.call_jax(function, (x,))


@pytest.mark.parametrize("source", ["python", "numpy", "generator"])
def test_a_body_that_draws_on_the_host_draws_in_every_pass(source):
    def run(xs):
        random.seed(0), np.random.seed(0)
        generator = torch.Generator().manual_seed(0)
        draws = {"python": random.random, "numpy": np.random.rand}
        draw = draws.get(source, lambda: torch.rand((), generator=generator).item())
        return lazyxla.scan(lambda carry, x: (carry, x * draw()), xs[0], xs)[1]

    matches_cpu(run, torch.ones(3))


class Layer(nn.Linear):
    def __init__(self, option, use):
        super().__init__(2, 2)
        self.option, self.use = option, use

    def forward(self, x):
        return self.use(self, super().forward(x))


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.seen = []

    def forward(self, x):
        self.seen.append(1)
        return super().forward(x) * len(self.seen)


def hooked(factor):
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(lambda module, args, result: result * factor)
    return layer


#: Each builds equal layers from equal numbers.
LAYERS = {
    "function": lambda at: Layer([F.silu, torch.tanh][at], lambda self, x: self.option(x)),
    "closure": lambda at: Layer(lambda x: x * (at + 1), lambda self, x: self.option(x)),
    "partial": lambda at: Layer(
        functools.partial(F.leaky_relu, negative_slope=at), lambda self, x: self.option(-x * x)
    ),
    "dict": lambda at: Layer({"scale": [at + 1]}, lambda self, x: x * self.option["scale"][0]),
    "object": lambda at: Layer(Config(at + 1), lambda self, x: x * self.option.scale),
    "array": lambda at: Layer(np.array([at + 1.0]), lambda self, x: x * float(self.option[0])),
    "cpu_scalar": lambda at: Layer(torch.tensor(at + 1.0), lambda self, x: x * self.option),
    "none": lambda at: Layer([None, 1][at], lambda self, x: x if self.option is None else -x),
    "dtype": lambda at: Layer([torch.float32, torch.int32][at], lambda self, x: x.to(self.option) + x),
    "submodule": lambda at: nn.Sequential(nn.Linear(2, 2), [nn.Tanh, nn.Sigmoid][at]()),
    "mode": lambda at: nn.Sequential(nn.Linear(2, 2), nn.Dropout(1).train(bool(at))),
    "hook": lambda at: hooked(at + 1),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_layers_are_scanned_only_if_they_are_alike(kind):
    x = torch.randn(3, 2)
    for numbers in ((0, 0), (0, 1)):
        start = nn.Sequential(*map(LAYERS[kind], numbers))
        with counting() as cost:
            got = lazyxla.scan_layers(copy.deepcopy(start).to("xla"), x.to("xla"))
        torch.testing.assert_close(got.cpu(), start(x))
        assert ("ControlFlowOpByOp" in cost.counters) == any(numbers)


def test_pure_layers_that_are_changed_later():
    layers, x = nn.Sequential(*map(LAYERS["dict"], (0, 0))).to("xla"), torch.ones(2, device="xla")
    for scales in ((1, 1), (2, 2), (2, 3), (1, 1)):
        for layer, scale in zip(layers, scales):
            layer.option["scale"][0] = scale
        torch.testing.assert_close(lazyxla.scan_layers(layers, x, pure=True).cpu(), layers(x).cpu())


def test_a_layer_that_changes_itself_does_so_once_in_each_layer():
    layers, x = nn.Sequential(Counting(), Counting()), torch.ones(2)
    moved = copy.deepcopy(layers).to("xla")
    torch.testing.assert_close(lazyxla.scan_layers(moved, x.to("xla")).cpu(), layers(x))
    assert [(type(layer), layer.seen) for layer in moved] == [(Counting, [1])] * 2


def test_a_buffer_that_layers_share_gets_each_update():
    def run(x):
        layers = [nn.BatchNorm1d(2).to(x.device) for _ in range(2)]
        layers[1].running_mean = layers[0].running_mean
        return lazyxla.scan_layers(layers, x), layers[0].running_mean

    matches_cpu(run, torch.randn(3, 2))


@pytest.mark.parametrize("functions", [(torch.relu, torch.tanh), (torch.Tensor.sin, torch.Tensor.cos)])
def test_functions_written_in_c_are_told_apart(functions):
    class Layer(nn.Linear):
        def forward(self, x):
            return self.activation(super().forward(x))

    layers = [Layer(3, 3).to("xla") for _ in functions]
    for layer, function in zip(layers, functions):
        layer.activation = function
    x = torch.randn(4, 3).to("xla")
    torch.testing.assert_close(lazyxla.scan_layers(layers, x).cpu(), nn.Sequential(*layers)(x).cpu())

    chosen = {}
    pure = lazyxla.assume_pure(lambda x: chosen["function"](x))
    for chosen["function"] in functions:
        torch.testing.assert_close(pure(x).cpu(), chosen["function"](x.cpu()))

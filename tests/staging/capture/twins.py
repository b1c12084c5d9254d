"""Runs one program with a captured step and with a plain one, which must end alike."""

import contextlib
import itertools
import random
from types import SimpleNamespace

import torch
from torch import nn

import lazyxla


def on_device(*shape):
    return torch.randn(shape).to("xla")


def batch(rows=8):
    return on_device(rows, 6), torch.randint(3, (rows,)).to("xla")


def network():
    layers = nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 3)
    return nn.Sequential(*layers).to("xla")


def both_ways(program, **tolerance):
    """`program(wrap)` gets `lazyxla.capture`, or else nothing. Gives the captured run's `replays` and `report`."""
    outcomes, found = [], SimpleNamespace()
    for wrap in lambda step: step, lazyxla.capture:
        torch.manual_seed(0)
        random.seed(0)
        before = lazyxla.metrics.counters().get("CaptureReplay", 0)
        with lazyxla.explain(quiet=True) as report:
            outcomes.append(lazyxla.to_cpu(program(wrap)))
        found.replays = lazyxla.metrics.counters().get("CaptureReplay", 0) - before
        found.report = "\n".join(str(cause) for cause in report.causes if cause.kind == "uncaptured call")
    torch.testing.assert_close(outcomes[1], outcomes[0], equal_nan=True, **tolerance)
    return found


class Training:
    """The usual step. Its Python counts its runs where capture cannot see."""

    def __init__(self, wrap, make_optimizer=lambda parameters: torch.optim.AdamW(parameters, 0.01)):
        self.model, self.runs = network(), itertools.count()
        self.optimizer, self.context = make_optimizer(self.model.parameters()), contextlib.nullcontext
        self.step, self.results = wrap(self._step), []

    def _step(self, x, y, scale=1.0):
        next(self.runs)
        self.optimizer.zero_grad()
        with self.context():
            loss = nn.functional.cross_entropy(self.model(x), y) * scale
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        return loss

    def train(self, steps, rows=8, **options):
        self.results += [self.step(*batch(rows), **options) for _ in range(steps)]
        return self

    def outcome(self):
        grads = [p.grad for p in self.model.parameters() if p.grad is not None]
        states = [list(state.values()) for state in self.optimizer.state.values()]
        return self.results, self.model.state_dict(), states, grads

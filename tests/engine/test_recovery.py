"""A failure that the device finds late spoils what depends on it, and nothing else."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from harness import counting, matches_cpu, run_program, slow
from torch import nn

import lazyxla
from lazyxla._frontend.inspection import program_of


def ones(*shape):
    return torch.ones(shape).to("xla")


def bad(*shape):
    return ones(4)[torch.full(shape, 9).to("xla")] if shape else bad(1).sum()


def index(*values):
    return torch.tensor(values).to("xla")


WRITES = {
    "in place": lambda x: x.add_(bad()),
    "several": lambda x: x.add_(bad()).mul_(2).sub_(1),
    "copy": lambda x: x.copy_(bad(2, 3)),
    "copy of a finished result": lambda x: (y := bad(2, 3), lazyxla.sync(), x.copy_(y)),
    "out": lambda x: torch.add(bad(2, 3), 1, out=x),
    "a row": lambda x: x[1].add_(bad()),
    "every other element": lambda x: x.view(-1)[::2].copy_(bad(3)),
    "reshaped": lambda x: x.view(-1).add_(bad()).view(3, 2).mul_(2),
    "transposed": lambda x: x.t().add_(bad()),
    "as another dtype": lambda x: x.view(torch.int32).add_(bad().int()),
    "list": lambda x: torch._foreach_add_([x], [bad(2, 3)]),
    "bad values at good places": lambda x: x.index_put_((index(0),), bad(3)),
    "good values at bad places": lambda x: x.index_put_((index(1, 9),), ones(3), accumulate=True),
    "by a mask": lambda x: x.index_put_((x > 0,), bad()),
    "index_copy": lambda x: x.index_copy_(0, index(1, 9), ones(2, 3)),
    "index_fill": lambda x: x.index_fill_(1, index(1, 9), 7),
    "scatter's mean": lambda x: x.scatter_reduce_(0, index([1, 0, 1]), bad(1, 3), "mean", include_self=False),
    "after an assertion": lambda x: (torch._assert_async(ones(1) == 0), x.add_(1)),
}


@pytest.mark.parametrize("earlier", ["computed", "pending"])
@pytest.mark.parametrize("name", WRITES)
def test_a_failed_write_raises_once_and_leaves_the_earlier_value(name, earlier):
    x, other = torch.arange(6.0).reshape(2, 3).to("xla").add_(1), ones(2)
    if earlier == "computed":
        lazyxla.sync()
    other.add_(1)
    WRITES[name](x)
    with pytest.raises((IndexError, RuntimeError), match=r"9|nonzero"):
        x.tolist()
    assert (x.tolist(), (x + 1).tolist()) == ([[1, 2, 3], [4, 5, 6]], [[2, 3, 4], [5, 6, 7]])
    assert other.tolist() == [2, 2]


def test_what_does_not_depend_on_a_failure_is_read_without_an_error():
    before, after = ones(2).add_(1), ones(2)
    failed = bad()
    after.add_(2)
    fresh = before * 5
    lazyxla.sync()
    assert (before.tolist(), after.tolist(), fresh.tolist()) == ([2, 2], [3, 3], [10, 10])
    for _ in range(2):
        with pytest.raises(IndexError):
            failed.item()


def test_a_value_computed_from_a_skipped_write_raises_until_the_error_is_known():
    total = ones()
    total += bad()
    lazyxla.sync()
    double = total * 2
    lazyxla.sync()
    with pytest.raises(IndexError):
        double.item()
    assert (total.item(), double.item()) == (1, 2)


def test_a_lost_result_that_is_used_again_raises_again():
    failed, total = bad(), ones()
    with pytest.raises(IndexError):
        failed.item()
    total += failed
    with pytest.raises(IndexError):
        total.item()
    assert total.item() == 1


def test_only_the_first_of_a_chain_of_failures_is_raised():
    with pytest.raises(IndexError, match="index 9"):
        ones(4)[(bad(1) * 100).long()].tolist()
    lazyxla.sync(wait=True)


def test_a_guarded_write_to_a_part_stays_in_place():
    table = torch.zeros(1 << 20).to("xla")
    table[index(5)] = ones(4)[index(1)]
    table[7:9] = ones(4)[index(1, 2)]
    text = program_of(None).lower().as_text()
    assert "scatter" in text and not [line for line in text.splitlines() if "select" in line and "1048576" in line]


def test_the_program_of_a_chain_of_checked_writes_grows_in_proportion():
    def lines(count):
        lazyxla.sync()
        table = ones(4)
        for _ in range(count):
            table[index(1)] = table[index(3)]
        return len(program_of(None).lower().compile().as_text().splitlines())

    assert lines(16) < 4.5 * lines(4)


class Network(nn.Module):
    """Its batch norm and its counter come after one check and before another."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)
        self.unchecked = nn.Parameter(torch.ones(()))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens):
        x = self.embedding(tokens)
        self.calls += 1
        return self.head(self.norm(x))


OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.1),
    "AdamW, foreach": lambda parameters: torch.optim.AdamW(parameters, 0.1, foreach=True),
    "AdamW, one by one": lambda parameters: torch.optim.AdamW(parameters, 0.1, foreach=False),
    "AdamW, fused": lambda parameters: torch.optim.AdamW(parameters, 0.1, fused=True),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1),
    "NAdam": lambda parameters: torch.optim.NAdam(parameters, 0.1),
}
GOOD, BAD_TOKEN, BAD_LABEL = (0, 0), (7, 0), (0, 7)


def train(device, make_optimizer, batches, read):
    torch.manual_seed(0)
    model = Network().to(device)
    optimizer, skipped = make_optimizer(model.parameters()), []
    for number, (token, label) in enumerate(batches):
        tokens, labels = torch.tensor([token, 1, 2, 3 + number % 2]), torch.tensor([label, 1, 2, 1])
        try:
            if read != "before zero_grad":
                optimizer.zero_grad()
            loss = F.cross_entropy(model(tokens.to(device)), labels.to(device)) + model.unchecked**2
            read == "before backward" and loss.item()
            loss.backward()
            read == "before zero_grad" and loss.item()
            read == "after a sync" and lazyxla.sync()
            optimizer.step()
            read == "before zero_grad" and optimizer.zero_grad()
            loss.item()
        except IndexError:
            skipped.append(number)
    return lazyxla.to_cpu([skipped, model.state_dict(), optimizer.state_dict()["state"]])


@pytest.mark.parametrize(
    ("name", "read"),
    [(name, "after the step") for name in OPTIMIZERS]
    + [(name, read) for name in ("AdamW", "SGD") for read in ("before backward", "before zero_grad", "after a sync")],
)
def test_a_loop_that_skips_bad_batches_ends_as_on_the_cpu(name, read):
    batches = [BAD_LABEL, GOOD, BAD_TOKEN, BAD_LABEL, GOOD, BAD_TOKEN]
    ours, theirs = (train(device, OPTIMIZERS[name], batches, read) for device in ("xla", "cpu"))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_a_loop_that_never_reads_does_not_count_the_bad_step():
    weight = nn.Parameter(ones(3, 2))
    optimizer, errors = torch.optim.Adam([weight]), 0
    for row in (0, 7, 0, 0, 0, 0, 0):
        try:
            optimizer.zero_grad()
            F.embedding(index(row), weight).square().sum().backward()
            optimizer.step()
        except IndexError:
            errors += 1
    assert (errors, optimizer.state[weight]["step"].item()) == (1, 6)
    assert weight.cpu()[0, 0] < 1 == weight.cpu()[1, 0]


def test_a_total_that_waits_for_the_next_step_does_not_spoil_that_step():
    def run(device):
        weight, total = nn.Parameter(torch.ones(3, 2).to(device)), torch.zeros(()).to(device)
        optimizer = torch.optim.SGD([weight], 0.1)
        for row in (0, 7, 1):
            with contextlib.suppress(IndexError):
                optimizer.zero_grad()
                loss = F.embedding(torch.tensor([row]).to(device), weight).square().sum()
                loss.backward()
                optimizer.step()
                total += loss.detach()
                loss.item()
        return weight, total

    matches_cpu(run)


@pytest.mark.parametrize("how", ["backward", "grad", "func"])
def test_a_gradient_fails_with_a_loss_that_is_not_held(how):
    def loss(weight):
        return F.binary_cross_entropy(weight, torch.ones_like(weight))

    weight = (ones(3) + 0.5).requires_grad_()
    if how == "backward":
        loss(weight).backward()
    gradient = {
        "backward": lambda: weight.grad,
        "grad": lambda: torch.autograd.grad(loss(weight), weight, create_graph=True)[0],
        "func": lambda: torch.func.grad(loss)(weight),
    }[how]()
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        gradient.cpu()


def test_a_step_that_cannot_fit_leaves_the_model_and_its_optimizer():
    def run(device):
        torch.manual_seed(0)
        model = nn.Linear(4, 4).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, foreach=True)
        for rows in (2, 1 << 42, 2):
            with contextlib.suppress(torch.OutOfMemoryError if device.type == "xla" else RuntimeError):
                optimizer.zero_grad()
                model(torch.arange(4.0 * rows, device=device).view(rows, 4)).square().mean().backward()
                optimizer.step()
        assert [state["step"] for state in optimizer.state.values()] == [2, 2]
        return model.state_dict()

    matches_cpu(run)


def test_a_failed_check_ends_a_while_loop():
    table = ones(4)
    inside = lazyxla.while_loop(lambda i: table[i[None]].sum() > 0, lambda i: (i + 1,), (index(0)[0],))[0]
    before = lazyxla.while_loop(lambda x: x > 0, lambda x: (x * 1,), (bad(),))[0]
    for result in (inside, before):
        with pytest.raises(IndexError):
            result.item()


def test_a_skipped_batch_costs_later_steps_no_compile():
    train("xla", OPTIMIZERS["AdamW"], [GOOD, GOOD], "after the step")
    with counting() as cost:
        train("xla", OPTIMIZERS["AdamW"], [GOOD, BAD_LABEL, GOOD, BAD_TOKEN, GOOD], "after the step")
    assert cost.compiles == 0


BAD_WRITE = "x = torch.ones(1).to('xla'); x += x[torch.tensor([9]).to('xla')]"
LAST_WORDS = {
    "IndexError": BAD_WRITE,
    "ZeroDivisionError": "lazyxla.after_step(lambda: 1 / 0, run_async=True)",
    "SystemExit": "lazyxla.after_step(sys.exit, ('loss is nan',), run_async=True)",
}


@pytest.mark.parametrize("error", ["IndexError", "ZeroDivisionError", slow("SystemExit")])
def test_an_error_that_nothing_raised_is_shown_at_exit(error, tmp_path):
    log = tmp_path / "log"
    program = f"""
        x, log = torch.ones(1), open({str(log)!r}, "w")
        atexit.register(lambda: log.write(str(x.tolist())))
        {LAST_WORDS[error]}
        lazyxla.sync()
    """
    done = run_program(program, imports="atexit, sys, torch, lazyxla")
    assert (done.returncode, error in done.stderr, log.read_text()) == (1, True, "[1.0]")


def test_a_forked_process_shows_its_last_error_too():
    program = f"""
        def work():
            {BAD_WRITE}
            lazyxla.sync()
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        print(child.exitcode)
    """
    done = run_program(program, imports="multiprocessing, torch, lazyxla")
    assert (done.stdout, "IndexError" in done.stderr) == ("1\n", True)


def test_a_shape_that_would_overflow_the_compilers_sizes_is_refused():
    with pytest.raises(torch.OutOfMemoryError):
        torch.randn(1 << 58, 4, device="xla").sum().item()


class Training:
    """A model, and the other things that a loop may update beside it."""

    def __init__(self, device, optimizer=torch.optim.AdamW):
        torch.manual_seed(0)
        self.model, self.second = nn.Linear(3, 3).to(device), nn.Linear(3, 3).to(device)
        self.optimizer, self.second_optimizer = (optimizer(m.parameters(), 0.1) for m in (self.model, self.second))
        self.scaler = torch.amp.GradScaler(device)
        self.average = self.model.weight.detach().clone()
        self.x = torch.randn(2, 3).to(device)

    def loss(self, labels):
        self.optimizer.zero_grad()
        return F.cross_entropy(self.model(self.x), labels)

    def plain(self, labels):
        (loss := self.loss(labels)).backward()
        self.optimizer.step()
        return loss

    def scaled(self, labels):
        self.scaler.scale(loss := self.loss(labels)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def scaled_and_clipped(self, labels):
        self.scaler.scale(loss := self.loss(labels)).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def averaged(self, labels):
        loss = self.plain(labels)
        self.average.mul_(0.9).add_(self.model.weight.detach(), alpha=0.1)
        return loss

    def averaged_and_synced(self, labels):
        loss = self.averaged(labels)
        lazyxla.sync()
        return loss

    def by_hand(self, labels):
        (loss := self.loss(labels)).backward()
        for parameter in self.model.parameters():
            parameter.data.mul_(0.9).sub_(parameter.grad, alpha=0.1)
        lazyxla.sync()
        return loss

    def by_assignment(self, labels):
        (loss := self.loss(labels)).backward()
        for parameter in self.model.parameters():
            parameter.data = parameter.data - 0.1 * parameter.grad
        return loss

    def clamped(self, labels):
        loss = self.plain(labels)
        self.model.weight.data = self.model.weight.data.clamp(-0.3, 0.3)
        return loss

    def with_a_rebound_buffer(self, labels):
        if not hasattr(self.model, "mean"):
            self.model.register_buffer("mean", torch.zeros(()).to(labels.device))
        self.model.mean = 0.9 * self.model.mean + self.x.gather(1, labels[:, None]).mean()
        return self.model.mean

    def adversarial(self, labels):
        loss = self.plain(labels)
        self.second_optimizer.zero_grad()
        self.model(self.second(self.x)).square().mean().backward()
        self.second_optimizer.step()
        return loss

    def run(self, step):
        skipped = []
        for number, label in enumerate((0, 1, 7, 2, 0)):
            try:
                getattr(self, step)(torch.tensor([label, 1]).to(self.x.device)).item()
            except (IndexError, RuntimeError):
                skipped.append(number)
        parts = self.model, self.second, self.scaler
        states = [each.state_dict()["state"] for each in (self.optimizer, self.second_optimizer)]
        return lazyxla.to_cpu([skipped, self.average, states, [part.state_dict() for part in parts]])


STEPS = """scaled scaled_and_clipped averaged averaged_and_synced by_hand by_assignment clamped with_a_rebound_buffer
adversarial"""


@pytest.mark.parametrize(
    ("step", "optimizer"), [*((step, torch.optim.AdamW) for step in STEPS.split()), ("plain", torch.optim.ASGD)]
)
def test_all_that_a_skipped_step_would_update_is_as_on_the_cpu(step, optimizer):
    ours, theirs = (Training(device, optimizer).run(step) for device in ("xla", "cpu"))
    assert ours[0] == [2]
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_a_count_in_an_optimizers_group_is_put_back():
    class Counting(torch.optim.SGD):
        __hash__ = None  # As for any subclass with `__eq__`.

        def step(self):
            self.param_groups[0]["step"] = self.param_groups[0].get("step", 0) + 1
            super().step()

    training = Training("xla", Counting)
    training.run("plain")
    assert training.optimizer.param_groups[0]["step"] == 4

"""What `torch.xla` and `torch.accelerator` offer besides tensors: streams, events, memory figures and pinning."""

import copy
import re
import time

import pytest
import torch
from harness import counting, matches_cpu

import lazyxla
from lazyxla._torch_private import pinning

MIB = 1 << 20
EVENTS = {"neutral": torch.Event, "named": lambda **flags: torch.Event("xla", **flags), "module": torch.xla.Event}


@pytest.mark.parametrize("spelling", EVENTS)
def test_events_with_timing_enclose_their_work(spelling, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lazyxla.metrics.executions)  # Each program takes one second.
    start, end = (EVENTS[spelling](enable_timing=True) for _ in range(2))
    before = torch.ones(2).to("xla") + 1
    start.record()
    inside = before * 2
    assert torch.accelerator.current_stream().record_event(end) is end
    after = inside * 2
    end.synchronize()
    assert end.query() and start.elapsed_time(end) == 1000
    assert after.tolist() == [8, 8]


def test_an_event_without_a_time_says_why():
    timed, plain = torch.Event(enable_timing=True), torch.Event()
    plain.record()
    with pytest.raises(ValueError, match="enable_timing=True"):
        timed.elapsed_time(plain)
    with pytest.raises(ValueError, match="must be recorded"):
        timed.elapsed_time(timed)
    with pytest.raises(NotImplementedError, match="cannot share"):
        torch.xla.Event(interprocess=True)


@pytest.mark.parametrize("module", [torch, torch.xla])
def test_streams_and_plain_events_leave_a_step_whole(module):
    x, side, main = torch.ones(2).to("xla"), module.Stream(priority=-1), torch.xla.current_stream()
    with counting() as cost:
        side.wait_stream(main)
        with side, torch.xla.stream(side):
            y = x * 2
            y.record_stream(side)
            event = side.record_event()
        main.wait_event(event)
        event.wait()
        event.synchronize()
        side.synchronize()
        torch.accelerator.set_stream(main)
        assert event.query() and side.query()
        assert (y + 1).tolist() == [3, 3]
    assert (cost.executions, copy.deepcopy(side).priority, side.device) == (1, -1, x.device)


def test_a_plain_event_waits_for_what_was_launched():
    x = torch.ones(600, 600).to("xla")
    x, event = x @ x @ x, torch.Event()
    event.record()
    lazyxla.sync()
    event.synchronize()
    assert event.query() and torch.Stream().query()


def test_other_devices_keep_their_streams_and_events():
    stream, event = torch.Stream("cpu"), torch.Event("cpu")
    assert (type(stream), type(event)) == (torch._C.Stream, torch._C.Event)
    assert isinstance(stream, torch.Stream) and isinstance(torch.xla.Event(), torch.Event)
    assert issubclass(torch._C.Stream, torch.Stream) and not isinstance(stream, torch.xla.Stream)
    with pytest.raises(RuntimeError, match="no device xla:3"):
        torch.Stream("xla:3")


@pytest.mark.parametrize("module", [torch.accelerator, torch.xla])
def test_the_peak_has_what_came_and_went_since_the_reset(module):
    def growth():
        return (module.max_memory_allocated() - module.memory_allocated()) // MIB

    module.reset_peak_memory_stats()
    torch.ones(MIB).to("xla")
    assert growth() == 4
    module.reset_peak_memory_stats()
    assert growth() == 0
    assert torch.rand(2 * MIB, device="xla").sort().values[0].item() >= 0
    assert growth() >= 8
    assert lazyxla.memory_info()["peak_bytes_used"] == module.max_memory_allocated() <= module.max_memory_reserved()


def test_free_memory_shrinks_by_what_a_tensor_takes():
    free, total = torch.accelerator.get_memory_info()
    kept = torch.ones(MIB).to("xla")
    assert torch.xla.mem_get_info("xla") == (free - kept.nbytes, total)


@pytest.mark.parametrize("name", torch.accelerator.__all__)
def test_each_function_of_torch_accelerator_answers(name, recwarn):
    if name == "Graph":
        with pytest.raises(RuntimeError, match="not supported"):
            torch.accelerator.Graph()
    else:
        arguments = [torch.Stream()] if name == "set_stream" else [0] if re.match("set_|device_index", name) else []
        is_query = not re.match("set_|reset_|empty_|synchronize", name)
        assert (getattr(torch.accelerator, name)(*arguments) is not None) == is_query


PINNED = {
    "zeros": lambda **pin: torch.zeros(2, 3, **pin),
    "tensor": lambda **pin: torch.tensor([1, 2], **pin),
    "arange": lambda **pin: torch.arange(4, **pin),
    "strided": lambda **pin: torch.empty_strided((2, 3), (1, 2), **pin).fill_(2),
    "like": lambda **pin: torch.full_like(torch.ones(2), 3, **pin),
    "from_the_device": lambda **pin: torch.ones_like(torch.ones(2, device="xla"), device="cpu", **pin),
    "new": lambda **pin: torch.ones(1).new_ones(2, **pin).resize_(1),
}


@pytest.mark.parametrize("name", PINNED)
def test_a_pinned_factory_gives_an_ordinary_tensor(name):
    torch.testing.assert_close(PINNED[name](pin_memory=True), PINNED[name](), check_stride=True)


def test_a_pinned_copy_is_not_copied_again():
    x = torch.ones(2)
    pinned = x.pin_memory()
    assert pinned[1:].is_pinned() and pinned.pin_memory() is pinned and not x.is_pinned()


def test_hooks_with_other_methods_than_the_expected_are_left_alone(monkeypatch):
    assert pinning.has_known_layout()
    monkeypatch.setattr(pinning, "_METHODS", [*pinning._METHODS, "another"])
    assert not pinning.has_known_layout()


@pytest.mark.parametrize("options", [{}, {"pin_memory": True}, {"pin_memory": True, "device_type": "xla"}])
def test_saved_tensors_can_wait_on_the_cpu(options):
    def run(x, weight):
        with torch.autograd.graph.save_on_cpu(**options):
            loss = torch.nn.functional.linear(x, weight).tanh().square().sum()
        return torch.autograd.grad(loss, (x, weight))

    matches_cpu(run, torch.randn(3, 4, requires_grad=True), torch.randn(2, 4, requires_grad=True))


def test_is_xla_tells_where_a_tensor_lives():
    tensors = [torch.ones(1, device=device) for device in ("xla", "cpu", "meta")]
    assert [x.is_xla for x in tensors] == [torch.nn.Parameter(x).is_xla for x in tensors] == [True, False, False]
    compiled = torch.compile(lambda x: x + x.is_xla, backend="eager", fullgraph=True)
    assert [compiled(x).item() for x in tensors[:2]] == [2, 1]


def test_a_cpu_generator_gives_the_cpus_numbers_and_cuts_no_step():
    def draw(device):
        options = {"generator": torch.Generator().manual_seed(3)}
        x = torch.ones(5, 4, device=device) * 2
        x[1:, ::2].T.uniform_(**options)
        return [
            x + torch.randn(4, device=device, **options),
            torch.randperm(5, device=device, **options),
            torch.randint(9, (3,), device=device, **options),
            torch.bernoulli(x, 0.5, **options),
            torch.nn.init.kaiming_normal_(torch.nn.Parameter(x * 1), **options),
            torch.rand(2, **options).to(device),
        ]

    with counting() as cost:
        matches_cpu(draw)
    assert cost.executions == 1


def test_a_cpu_generator_sends_an_op_that_reads_values_to_the_cpu():
    def draw(weights):
        return torch.multinomial(weights, 3, generator=torch.Generator().manual_seed(3))

    matches_cpu(draw, torch.rand(2, 9), fallbacks=["aten::multinomial"])


def test_a_cpu_generator_fills_a_tensor_of_dynamic_size():
    x = lazyxla.bounded(torch.ones(3), 0, 8).normal_(generator=torch.Generator().manual_seed(3))
    torch.testing.assert_close(x.cpu(), torch.randn(3, generator=torch.Generator().manual_seed(3)))


def test_data_is_shuffled_and_split_under_a_default_device():
    with torch.device("xla"):
        parts = torch.utils.data.random_split(range(6), [4, 2])
        seen = [int(batch) for part in parts for batch in torch.utils.data.DataLoader(part, shuffle=True)]
    assert sorted(seen) == list(range(6))

"""The device loader reads ahead only where the loop cannot tell."""

import threading

import pytest
import torch
from harness import counting
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import lazyxla
from lazyxla.distributed import DeviceLoader
from torch_xla.distributed.parallel_loader import MpDeviceLoader


class Counted:
    """Writes each batch into the same tensor, and says when it has been read to its end."""

    def __init__(self, length):
        self.length, self.count, self.has_ended = length, 0, threading.Event()

    def __iter__(self):
        batch = torch.zeros(2)
        while self.count < self.length:
            self.count += 1
            yield batch.fill_(self.count)
        self.has_ended.set()


def feeders():
    return [thread for thread in threading.enumerate() if thread.name == "lazyxla-feeder"]


@pytest.mark.parametrize("bounds", [None, {0: 4}])
def test_batches_that_are_read_ahead_keep_their_values(bounds):
    source = Counted(5)
    batches = iter(DeviceLoader(source, bounds=bounds))
    first = next(batches)
    assert source.has_ended.wait(60)
    assert [x.tolist() for x in (first, *batches)] == [[n, n] for n in range(1, 6)]


def test_without_prefetch_each_batch_is_read_when_it_is_asked_for():
    source = Counted(3)
    assert [(x[0].item(), source.count, feeders()) for x in DeviceLoader(source, 0)] == [(n, n, []) for n in (1, 2, 3)]
    with pytest.raises(ValueError, match="prefetch must be at least 0"):
        DeviceLoader(source, -1)


def test_a_saved_position_is_that_of_the_loop():
    def build():
        return MpDeviceLoader(StatefulDataLoader(torch.arange(40), 2), "xla")

    loader, resumed = build(), build()
    states = [loader.state_dict() for _ in loader]
    resumed.load_state_dict(states[2])
    assert torch.cat(list(resumed)).tolist() == list(range(6, 40))


def test_a_loop_that_breaks_leaves_the_loader_to_the_next():
    for _ in DeviceLoader(Counted(100)):
        assert len(feeders()) == 1
        break
    assert feeders() == []


def test_an_unfinished_pass_takes_no_batch_from_persistent_workers():
    loader = DeviceLoader(DataLoader(torch.arange(64), 2, num_workers=1, persistent_workers=True), prefetch=24)
    unfinished = iter(loader)
    next(unfinished)
    again = iter(loader)
    assert feeders() == [] and torch.cat(list(again)).tolist() == list(range(64))


@pytest.mark.parametrize("prefetch", [0, 8])
@pytest.mark.parametrize(("length", "steps"), [(0, 1), (4, 3), (5, 4)])
def test_a_step_ends_before_the_first_batch_after_each_group_and_after_the_last(prefetch, length, steps):
    with counting() as cost:
        list(DeviceLoader(Counted(length), prefetch, batches_per_step=2))
    assert cost.counters["MarkStep"] == steps


class WithACorruptRow(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, row):
        if row == 1:
            raise OSError("corrupt")
        return torch.tensor([row, torch.is_grad_enabled()])


@pytest.mark.parametrize("prefetch", [0, 8])
def test_a_pass_goes_on_after_an_error_of_the_data_or_of_a_step(prefetch):
    with torch.no_grad():
        batches = iter(DeviceLoader(DataLoader(WithACorruptRow(), None), prefetch))
        assert next(batches).tolist() == [0, 0]
        with pytest.raises(OSError, match="corrupt"):
            next(batches)
        lazyxla.after_step(lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            next(batches)
        assert [x.tolist() for x in batches] == [[2, 0], [3, 0]]

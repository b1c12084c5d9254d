"""How a pass over a device loader ends."""

import pytest
import torch
from harness import counting

import lazyxla
from torch_xla.distributed.parallel_loader import ParallelLoader


def begin(length, prefetch):
    loader = ParallelLoader(torch.arange(length), ["xla"], batches_per_execution=2, device_prefetch_size=prefetch)
    return loader.per_device_loader("xla")


@pytest.mark.parametrize("prefetch", [0, 8])
@pytest.mark.parametrize("taken", [0, 1, 2])
def test_a_closed_pass_gives_no_batch_and_ends_no_step(prefetch, taken):
    batches = begin(5, prefetch)
    assert [next(batches).item() for _ in range(taken)] == list(range(taken))
    batches.close()
    with counting() as cost:
        assert list(batches) == []
    assert "MarkStep" not in cost.counters


@pytest.mark.parametrize("prefetch", [0, 8])
def test_the_error_of_a_last_short_step_is_raised_once(prefetch):
    batches = begin(1, prefetch)
    next(batches)
    lazyxla.after_step(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == []

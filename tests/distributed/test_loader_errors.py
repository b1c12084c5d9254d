"""A loader's error is the loop's to handle, and nothing of it lingers."""

import gc
import threading

import torch

from lazyxla.distributed import DeviceLoader


class FailsOnce:
    def __init__(self):
        self.count = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.count += 1
        if self.count == 2:
            raise OSError("a bad file")
        return torch.ones(2)


def test_a_pass_that_is_dropped_after_an_error_ends_its_thread_at_once():
    def feeders():
        return {thread for thread in threading.enumerate() if thread.name == "lazyxla-feeder"}

    others, batches, errors = feeders(), iter(DeviceLoader(FailsOnce(), prefetch=2)), 0
    gc.disable()
    try:
        for _ in range(6):
            try:
                next(batches)
            except OSError:
                errors += 1
        assert errors == 1 and feeders() - others
        del batches
        assert not feeders() - others
    finally:
        gc.enable()

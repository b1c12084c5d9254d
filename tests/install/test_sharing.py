"""Device tensors between processes: they arrive as copies, or an error comes out where someone waits."""

import multiprocessing
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from harness import matches_cpu, run_program
from torch.utils.data import DataLoader, TensorDataset

import lazyxla

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def send(value):
    return ForkingPickler.loads(ForkingPickler.dumps(value))


def test_tensors_arrive_on_the_device_and_views_still_share():
    def run(x):
        whole, row, pairs, empty = send((x, x[1], torch.complex(x, x), x[:0].bfloat16()))
        row.zero_()
        return whole, pairs, empty

    matches_cpu(run, torch.randn(2, 3))


def test_flags_dynamic_sizes_and_parameters_arrive():
    x = torch.tensor([1 + 2j, 3j])
    assert send(x.to("xla").conj()).tolist() == x.conj().tolist()
    assert send(lazyxla.bounded(torch.arange(3), 0, 8)).tolist() == [0, 1, 2]
    parameter = send(torch.nn.Parameter(torch.ones(1).to("xla")))
    assert isinstance(parameter, torch.nn.Parameter) and parameter.requires_grad and parameter.item() == 1


def test_a_tensor_that_was_meant_to_be_shared_is_not_sent_as_a_copy():
    with pytest.raises(RuntimeError, match="cannot share the memory"):
        send(torch.ones(1).to("xla").share_memory_())


def test_a_failed_tensor_in_a_queue_raises_in_the_receiver():
    queue = multiprocessing.Queue()
    queue.put(torch.ones(4).to("xla")[torch.tensor([9]).to("xla")])
    with pytest.raises(IndexError):
        queue.get(timeout=60)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_forked_worker_says_that_it_cannot_read_the_device(batch_size):
    data = TensorDataset(torch.arange(4.0).to("xla"))
    batches = iter(DataLoader(data, batch_size, num_workers=1, timeout=60, multiprocessing_context="fork"))
    with pytest.raises(RuntimeError, match="forked after its parent used it"):
        next(batches)
    batches._shutdown_workers()  # Left to the garbage collector, this waits five seconds.


def test_a_forked_pool_says_that_it_cannot_read_the_device():
    x = torch.ones(1).to("xla")
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(RuntimeError, match="forked after"):
        pool.apply_async(torch.neg, (x,)).get(timeout=60).item()


def test_a_worker_with_a_runtime_of_its_own_returns_device_tensors():
    result = run_program("""
        class Data:
            __len__ = lambda self: 4
            __getitem__ = lambda self, i: torch.tensor([i]).to("xla") * 2

        for batch in torch.utils.data.DataLoader(Data(), 2, num_workers=1, timeout=60, multiprocessing_context="fork"):
            print(batch.device.type, *batch.flatten().tolist())
    """)
    assert (result.returncode, result.stdout) == (0, "xla 0 2\nxla 4 6\n"), result.stderr

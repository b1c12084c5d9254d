"""An op that runs on the CPU sees the same sharing of memory as it would among CPU tensors."""

import pytest
import torch
from harness import matches_cpu

from torch_xla.debug import metrics

library = torch.library.Library("cpu_only", "DEF")


def cpu_op(schema):
    def define(kernel):
        name = library.define(kernel.__name__ + schema)
        library.impl(name, kernel, "CPU")
        return getattr(torch.ops.cpu_only, name)

    return define


@cpu_op("(Tensor(a!) a, Tensor(b!) b) -> ()")
def add_then_double(a, b):
    a.add_(1)
    b.mul_(2)


@cpu_op("(Tensor(a!) a, Tensor b) -> Tensor")
def add_then_read(a, b):
    a.add_(1)
    return b.clone()


@cpu_op("(Tensor(a!)[] tensors, Tensor(b!)? extra) -> ()")
def add_to_each(tensors, extra):
    for tensor in tensors:
        tensor.add_(1)


@cpu_op("(Tensor(a) x) -> Tensor(a)")
def tail(x):
    return x[1:]


@cpu_op("(Tensor x) -> (Tensor, Tensor)")
def copy_and_its_row(x):
    copy = x.clone()
    return copy, copy[1]


@cpu_op("(Tensor(a!) x) -> ()")
def fill(x):
    x.fill_(7)


PAIRS = {
    "same": lambda x: (x, x),
    "detached": lambda x: (x, x.detach()),
    "overlapping": lambda x: (x[:3], x[1:]),
    "apart": lambda x: (x[:2], x[2:]),
    "interleaved": lambda x: (x[:, ::2], x[:, 1::2]),
    "transposed": lambda x: (x[1], x.t()),
    "other dtype": lambda x: (x.view(torch.int32)[1], x),
    "complex": lambda x: (torch.view_as_complex(x.view(4, 2, 2)), x[1]),
    "empty": lambda x: (x[4:], x),
}


@pytest.mark.parametrize("op", [add_then_double, add_then_read], ids=lambda op: op.__name__)
@pytest.mark.parametrize("pair", PAIRS)
def test_a_write_through_one_argument_is_seen_through_another(op, pair):
    matches_cpu(lambda x: (op(*PAIRS[pair](x)), x), torch.randn(4, 4), fallbacks=[f"cpu_only::{op.__name__}"])


def test_entries_of_a_list_share_memory():
    def run(x):
        add_to_each([x, x[1:], x], None)
        return x

    matches_cpu(run, torch.randn(3), fallbacks=["cpu_only::add_to_each"])


def test_a_result_that_is_a_view_stays_one():
    def run(x):
        tail(x).zero_()
        copy, row = copy_and_its_row(x)
        row.add_(1)
        return x, copy

    matches_cpu(run, torch.randn(3, 2), fallbacks=["cpu_only::tail", "cpu_only::copy_and_its_row"])


def test_an_expanded_tensor_is_written_as_on_the_cpu():
    matches_cpu(lambda x: (fill(x[1].expand(4, 2)), x), torch.randn(3, 2), fallbacks=["cpu_only::fill"])


def test_an_output_that_overlaps_its_input_gets_the_cpus_error():
    for device in "cpu", "xla":
        x = torch.ones(4).to(device)
        with pytest.raises(RuntimeError, match="single memory location"):
            torch.masked_select(x, x > 0, out=x[1:])


def test_a_small_view_does_not_bring_all_of_a_large_storage():
    x, other = torch.arange(1e6).to("xla"), torch.ones(3).to("xla")
    metrics.clear_all()
    total = torch.ops.aten._add_relu(x[500_000:500_003], other)
    assert metrics.metric_data("InboundData")[1] == 2 * 3 * 4
    assert total.tolist() == [500_001, 500_002, 500_003]

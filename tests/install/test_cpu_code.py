"""Code that runs on the CPU must not notice lazyxla's patches."""

import pytest
import torch
from harness import counting, needs_torchscript, run_program
from torch import nn

import lazyxla


def test_the_first_dynamic_size_replaces_nothing():
    result = run_program("""
        import sys

        def everything():
            modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "torch"]
            classes = [torch.Tensor, torch.SymBool, torch._subclasses.fake_tensor.FakeTensorConverter]
            return {(id(owner), name): value for owner in modules + classes for name, value in vars(owner).items()}

        before = everything()
        lazyxla.bounded(torch.ones(2), 0, 4)
        print([key[1] for key, new in everything().items() if callable(new) and before.get(key, new) is not new])
        print(torch.nn.functional.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention)
    """)
    assert result.stdout.split() == ["[]", "True"], result.stderr


def test_a_comparison_of_dynamic_sizes_is_a_bool_to_attention():
    x = torch.randn(1, 1, 3, 2)
    on_device = lazyxla.bounded(x, 2, 4)
    got = nn.functional.scaled_dot_product_attention(*[on_device] * 3, is_causal=on_device.shape[2] > 1)
    torch.testing.assert_close(got.cpu(), nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True))


def test_a_comparison_of_dynamic_sizes_is_still_a_symbolic_operand():
    x = lazyxla.bounded(torch.ones(3), 0, 4)
    is_long = x.nonzero().shape[0] > 1
    with counting() as cost:
        results = x * is_long, x * torch.sym_not(is_long), x * torch.sym_ite(is_long, 2, 3)
    assert cost.executions == 0
    assert [result.tolist() for result in results] == [[1] * 3, [0] * 3, [2] * 3]
    weight = torch.ones(1, device="xla", requires_grad=True)
    assert torch.autograd.grad(weight * is_long, weight)[0].item() == 1


def mixed(x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return x @ x


def listed(x):
    return (x + 1).tolist()


@needs_torchscript
def test_torchscript_compiles_what_is_patched():
    x = torch.randn(3, 3)
    torch.testing.assert_close(torch.jit.script(nn.BatchNorm1d(3))(x), nn.BatchNorm1d(3)(x))
    torch.testing.assert_close(torch.jit.script(mixed)(x), mixed(x))


def test_dynamo_captures_what_is_patched():
    x = torch.ones(2, 2, dtype=torch.int64)
    assert torch.compile(mixed, backend="eager", fullgraph=True)(x.float()).dtype == torch.bfloat16
    assert torch.compile(listed, backend="eager", fullgraph=True)(x) == [[2, 2], [2, 2]]


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_dynamo_breaks_its_graph_inside_an_autocast_region(device):
    def interrupted(x):
        with torch.autocast(device):
            y = x @ x
            torch._dynamo.graph_break()
            return y @ x

    torch.compiler.reset()
    assert torch.compile(interrupted, backend="eager")(torch.eye(2, device=device)).dtype == torch.bfloat16


def test_dynamo_traces_a_rebound_buffer_and_an_optimizer_in_one_graph():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            self.total = self.total + x
            return self.total * 2

    counter = Counter()
    assert torch.compile(counter, backend="eager", fullgraph=True)(torch.ones(2)).tolist() == [2, 2]
    assert counter.total.tolist() == [1, 1]

    parameter, graphs = nn.Parameter(torch.ones(2)), []
    parameter.grad = torch.ones(2)
    optimizer = torch.optim.SGD([parameter], 0.5, momentum=0.5, nesterov=True)
    torch.compile(lambda: optimizer.step(), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert (parameter.tolist(), len(graphs)) == ([0.25, 0.25], 1)

"""Dynamic tensors with poisoned padding, and their twins on the CPU."""

import torch
from harness import assert_same_strides, counting

import lazyxla


def selected(x, device, extra=3, dims=(0,)):
    """`x`, with sizes along `dims` that only the device knows, and NaN or a wild index in its padding."""
    if torch.device(device).type == "cpu":
        return x.detach().clone()
    with lazyxla.dynamic_shapes():
        x = x.detach().to("xla")
        counts = [torch.arange(x.shape[dim] + extra).lt(x.shape[dim]).to("xla").nonzero().shape[0] for dim in dims]
        for dim in dims:
            poison = list(x.shape)
            poison[dim] = extra
            x = torch.cat([x, x.new_full(poison, torch.nan if x.is_floating_point() else 99)], dim)
        for dim, count in zip(dims, counts):
            x = x.narrow(dim, 0, count)
        return x.clone()


def matches_cpu_lazily(function, x, dims=(0,), extra=3, other_strides=(), **tolerance):
    """Asserts that values, gradients and strides are the CPU's, and that nothing ran before they were read."""

    def run(device):
        torch.manual_seed(0)
        leaf = selected(x, device, extra, dims).requires_grad_(x.is_floating_point())
        results = function(leaf)
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        if losses := [result.sin().sum() for result in results if result.requires_grad]:
            others = [leaf, *getattr(function, "leaves", lambda: [])()]
            results += torch.autograd.grad(sum(losses), others)
        return results

    with counting() as cost, lazyxla.dynamic_shapes():
        got = run("xla")
    assert (cost.executions, cost.fallbacks) == (0, {}), cost.counters
    want = run("cpu")
    torch.testing.assert_close(lazyxla.to_cpu(got), want, equal_nan=True, **{"rtol": 1e-4, "atol": 1e-4} | tolerance)
    assert_same_strides(got, want, other_strides)

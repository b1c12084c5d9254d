"""The ways of giving up on a dynamic size, and the table whose gaps lead to them."""

import pytest
import torch
from harness import counting

import lazyxla
from lazyxla._frontend.sizes import exact, padded, rule_table

VALUES = torch.arange(6.0).view(3, 2)


@pytest.mark.parametrize(
    ("make", "shares_storage", "is_tracked"),
    [
        (exact.alias, True, False),
        (exact.view, True, True),
        (exact.copy, False, True),
        (exact.copy_through_host, False, False),
    ],
)
def test_each_exact_tensor_keeps_what_it_promises(make, shares_storage, is_tracked):
    x = lazyxla.bounded(VALUES, 0, 5).requires_grad_()
    result = make(x)
    assert list(map(type, result.shape)) == [int, int]
    assert padded.is_dynamic(result) == shares_storage
    assert (result.grad_fn is not None) == is_tracked
    with torch.no_grad():
        x.add_(1)
    assert torch.equal(result.detach().cpu(), VALUES + shares_storage)


def test_an_op_without_a_rule_writes_and_returns_the_callers_tensor():
    x = lazyxla.bounded(VALUES, 0, 5)
    out = torch.empty_like(x)
    with counting() as cost:
        assert torch.neg(x, out=out) is out
        assert torch.ops.aten.cumsum.out(x, 0, out=x) is x
    assert (cost.counters["ExactShape::neg"], cost.counters["ExactShape::cumsum"]) == (1, 1)
    assert str(out.shape) == str(x.shape) == "torch.Size([<=5, 2])"
    torch.testing.assert_close([out.cpu(), x.cpu()], [-VALUES, VALUES.cumsum(0)])


@pytest.mark.parametrize(
    ("declare", "name"),
    [
        (rule_table.tensor_rule, "clone"),
        (rule_table.view_rule, "expand"),
        (rule_table.rewrite_rule, "outer"),
    ],
)
def test_a_second_rule_is_refused(declare, name):
    with pytest.raises(ValueError, match=f"{name} already has a rule"):
        declare(name)(print)

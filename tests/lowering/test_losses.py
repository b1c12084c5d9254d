import pytest
import torch
import torch.nn.functional as F
from harness import late_compiles, matches_cpu

REDUCTIONS = ("none", "mean", "sum")


def with_gradients(losses, x):
    return losses, [torch.autograd.grad(loss.sum(), x, retain_graph=True) for loss in losses]


def test_ignored_targets_hide_nan():
    def losses(x, target, weight):
        results = [F.nll_loss(x, target, weight, reduction=reduction) for reduction in REDUCTIONS]
        return with_gradients([*results, F.nll_loss(x, torch.full_like(target, -100)), F.nll_loss(x[0], target[0])], x)

    x = torch.randn(3, 4).index_fill(0, torch.tensor(1), torch.nan).requires_grad_()
    matches_cpu(losses, x, torch.tensor([2, -100, 0]), torch.rand(4))


def test_binary_cross_entropy_at_its_bounds():
    x, target = torch.tensor([0.0, 1, 0, 1], requires_grad=True), torch.tensor([0.0, 0, 1, 1])
    matches_cpu(lambda x, target: with_gradients([F.binary_cross_entropy(x, target, reduction="none")], x), x, target)


@pytest.mark.parametrize(
    ("loss", "target", "error", "message"),
    [
        (F.cross_entropy, [0, 7], IndexError, "Target 7 is out of bounds"),
        (F.multi_margin_loss, [0, -2], RuntimeError, "out of range: -2"),
        (F.multilabel_margin_loss, [[0, 1], [5, 0]], RuntimeError, "target 5 is out of range"),
        (F.binary_cross_entropy, [[0.0, 1], [0, 1]], RuntimeError, "input should be between 0 and 1.* 1.5"),
    ],
)
def test_bad_values_raise(loss, target, error, message):
    with pytest.raises(error, match=message):
        loss(torch.full((2, 2), 1.5, device="xla"), torch.tensor(target, device="xla")).item()


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_with_repeats_and_empty_and_impossible_targets(zero_infinity):
    def losses(x, padded, joined):
        options = {"reduction": "none", "zero_infinity": zero_infinity}
        lengths = ([6, 4, 2, 0, 0], [3, 0, 2, 0, 1])
        return with_gradients([F.ctc_loss(x, targets, *lengths, **options) for targets in (padded, joined)], x)

    padded = torch.tensor([[1, 1, 2], [9, 9, 9], [3, 3, 9], [9, 9, 9], [1, 9, 9]])
    matches_cpu(losses, torch.randn(6, 5, 4).log_softmax(2).requires_grad_(), padded, padded[padded < 9])


def test_ctc_takes_new_lengths_without_compiling():
    x, targets = torch.randn(12, 2, 4).log_softmax(2).to("xla"), torch.ones(2, 3, dtype=torch.int64, device="xla")
    assert late_compiles(lambda step: F.ctc_loss(x, targets, (12, step + 2), (step % 4, 1)).item()) == 0

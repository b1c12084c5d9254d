"""`lazyxla.bounded`: uploads whose size changes from call to call."""

import pytest
import torch
import torch.nn.functional as F
from harness import counting, matches_cpu, needs_torchscript
from torch import nn

import lazyxla


def test_tensors_passed_together_share_sizes_that_the_host_knows():
    with counting() as cost:
        batch = lazyxla.bounded({"words": torch.ones(3, 5), "labels": torch.ones(3), "name": "a"}, (0, 1), (4, 9))
        words, labels = batch["words"], batch["labels"]
        assert (str(words.shape), str(labels.shape), batch["name"]) == (
            "torch.Size([<=4, <=9])",
            "torch.Size([<=4])",
            "a",
        )
        assert (len(words), int(words.numel()), bool(words.shape[1] > 4)) == (3, 15, True)
        total = words.sum(1) + labels + lazyxla.bounded(torch.ones(3), -1, 6)
    assert cost.executions == 0
    assert total.tolist() == [7] * 3


def test_gradients_reach_the_host_tensor():
    x = torch.ones(2, 3, requires_grad=True)
    lazyxla.bounded(x, 1, 8).mean().backward()
    torch.testing.assert_close(x.grad, torch.full((2, 3), 1 / 6))


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((torch.ones(5), 0, 4), ValueError, "size 5 along dimension 0 is longer than its bound, 4"),
        (([torch.ones(2), torch.ones(3)], 0, 4), ValueError, r"must agree along dimension 0, but have \[2, 3\]"),
        ((torch.ones(2), 1, 4), IndexError, "out of range"),
        ((torch.ones(2), 0, 0), ValueError, "at least 1"),
        ((torch.ones(2), 0, 2.5), TypeError, "bound must be an integer"),
        ((torch.ones(2, 2), (0, 1), 4), ValueError, "one bound for each dimension"),
        ((torch.ones(2, 2), (1, -1), (4, 4)), ValueError, "twice"),
        (([1, 2], 0, 4), TypeError, "needs a tensor"),
    ],
)
def test_bad_arguments_are_refused(args, error, message):
    with pytest.raises(error, match=message):
        lazyxla.bounded(*args)


def test_an_encoder_trains_on_50_shapes_with_one_program():
    compiles = []

    def train(device):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        model = nn.Sequential(nn.Embedding(20, 16), layer, nn.Linear(16, 5)).to(device)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
        with counting() as cost:
            for step in range(50):
                shape = (1 + step % 4, 1 + step * 7 % 13)
                batch = torch.randint(20, shape), torch.randint(5, shape)
                words, tags = batch if device.type == "cpu" else lazyxla.bounded(batch, (0, 1), (4, 13))
                optimizer.zero_grad()
                loss = F.cross_entropy(model(words).flatten(0, 1), tags.flatten())
                loss.backward()
                losses = [*losses, loss.detach()]
                optimizer.step()
        compiles.append(cost.compiles)
        return losses

    matches_cpu(train, rtol=1e-4, atol=1e-4)
    assert compiles == [0, 1]


def test_a_loader_bounds_a_short_last_batch():
    loader = torch.utils.data.DataLoader(torch.arange(10.0), batch_size=4)
    with counting() as cost:
        means = [batch.mean().item() for batch in lazyxla.distributed.DeviceLoader(loader, bounds={0: 4})]
    assert (means, cost.compiles) == ([1.5, 5.5, 8.5], 1)


def test_the_patches_for_dynamic_sizes_take_a_symbolic_flag():
    x = lazyxla.bounded(torch.randn(1, 2, 3, 4), 2, 5)
    got = F.scaled_dot_product_attention(x, x, x, is_causal=x.shape[2] > 1)
    torch.testing.assert_close(got.cpu(), F.scaled_dot_product_attention(*[x.cpu()] * 3, is_causal=True))


@needs_torchscript
def test_the_patches_for_dynamic_sizes_leave_torchscript_working():
    x = lazyxla.bounded(torch.randn(1, 2, 3, 4), 2, 5)
    model = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0), nn.BatchNorm1d(3))
    torch.testing.assert_close(torch.jit.script(model)(x.cpu()[0]), model(x.cpu()[0]))

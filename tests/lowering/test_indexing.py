"""Reading and writing at indices: duplicates, masks, bounds, and indices that move."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import late_compiles, matches_cpu

from lazyxla._lowering.algorithms.subscripts import WHOLE, write_at
from lazyxla._lowering.context import Context
from lazyxla._lowering.options import CompileOptions

NAN = float("nan")

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


def numbered(*shape):
    return torch.arange(float(np.prod(shape))).reshape(shape)


def assigned(x, subscript, values):
    x = x.clone()
    x[subscript] = values
    return x


def test_subscripts_with_gaps_and_negative_indices():
    def index(x, i):
        return x[i, :, i], x[:, i[:, None], i], x[..., i.int()], assigned(x, (i, WHOLE, i), x[0, :, 0]), x.take(i)

    matches_cpu(index, numbered(3, 4, 5), torch.tensor([-1, 0, -2]))


def test_the_last_duplicate_wins():
    def overwrite(x, i, v):
        return assigned(x, i, v), x.index_copy(0, i, v), x.scatter(0, i[:, None].expand(-1, 2), v), x.put(i, v[:, 0])

    matches_cpu(overwrite, torch.zeros(3, 2), torch.arange(50) % 2, numbered(50, 2))


def test_accelerators_drop_overwritten_duplicates():
    x, rows, columns, values = np.zeros((3, 2, 3), "f"), np.array([1, 0, 1, 1]), np.array([2, 2, 2, 0]), numbered(4, 2)
    overwrite = jax.jit(lambda x, i, j, v: write_at(Context("test", CompileOptions("cuda"), ()), x, (i, WHOLE, j), v))
    got = overwrite(x, rows, columns, jnp.asarray(values.numpy()))
    x[rows, :, columns] = values.numpy()
    np.testing.assert_array_equal(got, x)


def test_assigning_through_a_mask_stays_on_the_device():
    def assign(x, mask):
        return (
            assigned(x, mask, 2.5),
            assigned(x, mask, x[0, 0]),
            assigned(x, (WHOLE, mask[0]), x[:, :1]),
            x.index_put((mask,), x[0, :1], accumulate=True),
        )

    matches_cpu(assign, numbered(2, 3, 4), torch.tensor([[True, False, True], [False, False, True]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_reductions_over_duplicates(dtype):
    def reduce(x, i, v):
        return [
            (x.scatter_reduce(0, i, v, how, include_self=own), x.index_reduce(0, i, v, how, include_self=own))
            for how in ("prod", "mean", "amax", "amin")
            for own in (False, True)
        ]

    values = torch.tensor([-3, 2, NAN if dtype.is_floating_point else -4, -6]).to(dtype)
    matches_cpu(reduce, torch.tensor([5, -7, 9], dtype=dtype), torch.tensor([0, 2, 2, 0]), values)


def test_booleans_accumulate_as_or():
    def accumulate(x, i, v):
        return x.index_put((i,), v, accumulate=True), x.scatter_add(0, i, v), x.index_add(0, i, v)

    matches_cpu(accumulate, torch.tensor([True, False, False]), torch.tensor([0, 1, 1]), torch.tensor([1, 1, 0]).bool())


OUT_OF_BOUNDS = {
    "index": (-4, lambda x, i: x[i]),
    "index_put": (3, lambda x, i: assigned(x, i, 1.0)),
    "index_select rows": (-1, lambda x, i: x.index_select(0, i)),
    "index_select columns": (3, lambda x, i: x.index_select(1, i)),
    "gather": (-1, lambda x, i: x.gather(1, i[None])),
    "scatter": (2**32, lambda x, i: x.scatter(0, i[None], 1.0)),
    "index_add": (3, lambda x, i: x.index_add(0, i, x[:2])),
    "index_copy": (-1, lambda x, i: x.index_copy(0, i, x[:2])),
    "index_fill": (-4, lambda x, i: x.index_fill(0, i, 1.0)),
    "take": (9, lambda x, i: x.take(i)),
    "embedding": (-1, lambda x, i: F.embedding(i, x)),
    "embedding_bag": (3, lambda x, i: F.embedding_bag(i[None], x)),
    "repeat_interleave": (5, lambda x, i: torch.repeat_interleave(i, output_size=4)),
    "segment_reduce": (5, lambda x, i: torch.segment_reduce(x, "sum", lengths=i)),
}


@pytest.mark.parametrize(("bad", "function"), OUT_OF_BOUNDS.values(), ids=OUT_OF_BOUNDS)
def test_bad_indices_raise_the_cpus_error(bad, function):
    x, index = torch.zeros(3, 3), torch.tensor([0, bad])
    with pytest.raises((IndexError, RuntimeError)) as on_cpu:
        function(x, index)
    with pytest.raises(on_cpu.type, match=f" {bad}[ ,]"):
        function(x.to("xla"), index.to("xla")).cpu()


def test_masked_scatter_needs_enough_source():
    x = torch.zeros(4, device="xla")
    with pytest.raises(RuntimeError, match="selects 4 elements"):
        x.masked_scatter(x == 0, x[:3]).cpu()


def test_assert_async_raises_at_a_later_read():
    x = torch.ones(2).to("xla")
    torch._assert_async(x[0], "holds")
    (x + 1).cpu()
    torch._assert_async(x[0] - 1, "does not hold")
    with pytest.raises(RuntimeError, match="does not hold"):
        (x + 1).cpu()


def test_moving_offsets_stop_recompiling():
    x, results = numbered(2, 16), []

    def move(x, step):
        return [
            x.slice_scatter(x[:, :2], 1, step, step + 2),
            x.slice_scatter(x[:, :2], 1, step - 16, step - 12, 3),
            x.select_scatter(x[:, 0], 1, -step),
            torch.ops.aten.slice_backward(x[:, :2], x.shape, 1, step, step + 2, 1),
            torch.ops.aten.select_backward(x[:, 0], x.shape, 1, step),
            x.tril(step),
        ]

    on_device = x.to("xla")
    assert late_compiles(lambda step: results.append(move(on_device, step))) == 0
    torch.testing.assert_close(results, [move(x, step) for step in range(len(results))], check_device=False)


def test_embedding_gradient_with_padding_and_frequencies():
    def gradient(weight, indices):
        rows = F.embedding(indices, weight, padding_idx=1, scale_grad_by_freq=True)
        return torch.autograd.grad(rows, weight, rows)

    matches_cpu(gradient, numbered(4, 2).requires_grad_(), torch.tensor([[0, 1, 3], [3, 3, 1]]))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_that_are_empty_padded_or_hold_nan(mode):
    def bags(weight, indices, offsets):
        out = F.embedding_bag(indices, weight, offsets, mode=mode, padding_idx=2)
        return out, torch.autograd.grad(out, weight, torch.ones_like(out))

    weight = torch.tensor([[1, NAN], [1, 2], [9, 9], [-1, -2]], requires_grad=True)
    matches_cpu(bags, weight, torch.tensor([0, 1, 2, 2, 1, 0, 3]), torch.tensor([0, 3, 3, 4, 6, 7]))


def test_sizes_given_in_advance_stay_on_the_device():
    def expand(x):
        return (
            torch.repeat_interleave(x, output_size=5),
            x.nonzero_static(size=4, fill_value=-7),
            x.nonzero_static(size=1),
        )

    matches_cpu(expand, torch.tensor([0, 2, 0, 3, 0]))


def test_calls_too_large_to_infer_on_the_cpu(monkeypatch):
    def gather(x, lengths, offsets):
        return (
            torch.repeat_interleave(lengths, output_size=3),
            torch.segment_reduce(x, "max", lengths=lengths),
            F.embedding_bag(offsets % 3, x, offsets, mode="mean", include_last_offset=True),
        )

    monkeypatch.setattr("lazyxla._frontend.inference.MAX_ELEMENTS_TO_RUN", 0)
    matches_cpu(gather, numbered(3, 7), torch.tensor([1, 2]), torch.tensor([0, 1, 3]))


def test_padding_that_also_crops():
    def pad(x):
        padded = [F.pad(x, (-2, 3, 1, -1), mode) for mode in ("constant", "reflect", "replicate")]
        return padded, [torch.autograd.grad(y, x, y) for y in padded]

    matches_cpu(pad, numbered(1, 3, 4).requires_grad_())


def test_fold_and_unfold_with_uneven_windows():
    window = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (3, 1), "stride": (3, 2)}

    def round_trip(x):
        columns = F.unfold(x, **window)
        return columns, F.fold(columns, x.shape[-2:], **window)

    matches_cpu(round_trip, numbered(2, 2, 5, 6))

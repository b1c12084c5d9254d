"""A plan that is derived from a sibling is the one that PyTorch gives. `python -m sweep.new_sizes` checks more ops."""

import contextlib
import os
import random

import pytest
import torch
import torch.nn.functional as F

from lazyxla import _torch_private
from lazyxla._frontend.size_rules import DECLARATIONS
from lazyxla._lowering.registry import LOWERINGS
from sweep import new_sizes

#: `SIZE_ROUNDS=30 pytest tests/frontend/test_size_rules.py` runs a longer sweep.
ROUNDS = int(os.environ.get("SIZE_ROUNDS", "1"))
INDEX = torch.int64
GOOD_SIZES = (29, 49, 7), (37, 51, 17)
ANY_SIZES = (*new_sizes.SIZES, 14, 16, 21, 23, 33, 41)


def lstm_cell(t, a, b, c):
    return torch.lstm_cell(t(a, c), (t(a, b), t(a, b)), t(4 * b, c), t(4 * b, b))


def encoder_layer(t, a, b, c):
    layer = torch.nn.TransformerEncoderLayer(20, 2, 11, batch_first=True, device="xla").eval()
    with torch.no_grad():
        x = t(a, b, 20)
        return layer(x, src_key_padding_mask=t(a, b, dtype=torch.bool)), layer.self_attn(x, x, x)


def attention(t, a, b, c):
    key = t(8, a // 5, c, 10, style=0)
    return F.scaled_dot_product_attention(t(8, 35, b, 10, style=0), key, key, t(b, c), enable_gqa=True)


#: Functions of a maker of tensors and of three sizes. All are valid for the `GOOD_SIZES`, and many not for others.
CASES = {
    "pointwise": lambda t, a, b, c: torch.where(t(a, 1, c, dtype=torch.bool), t(b, c), t(a, b, 1)).exp(),
    "in place": lambda t, a, b, c: t(a, b, dtype=torch.half).detach().add_(t(b).detach()),
    "out": lambda t, a, b, c: torch.cat([t(a, b).detach(), t(c, b).detach()], out=t(a + c, b).detach()),
    "reduction": lambda t, a, b, c: t(a, 1, b, c).max(2, keepdim=True)[0].sum(0),
    "linear": lambda t, a, b, c: F.linear(t(a, 1, b), t(c, b), t(c)),
    "index": lambda t, a, b, c: t(a, b, 4)[:, t(c, dtype=INDEX)],
    "layer norm": lambda t, a, b, c: F.layer_norm(t(a, b, c), (b, c), t(b, c)),
    "group norm": lambda t, a, b, c: F.group_norm(t(a, 3 * b, 2, 11), c, t(3 * b)),
    "batch norm": lambda t, a, b, c: F.batch_norm(t(a, b, c, 2), None, None, t(b), t(b), training=True),
    "zeros": lambda t, a, b, c: torch.zeros(a, b - c, device="xla"),
    "arange": lambda t, a, b, c: (torch.arange(c, b, device="xla"), torch.arange(float(a), -b, -3, device="xla")),
    "randint": lambda t, a, b, c: (torch.randint(c, b, (a,), device="xla"), torch.randperm(a, device="xla")),
    "linspace": lambda t, a, b, c: (torch.linspace(0, 1, a, device="xla"), torch.eye(b, device="xla")),
    "cat": lambda t, a, b, c: torch.cat([t(0), t(2, a, b, 3), t(2, a, c, 3)], -2),
    "stack": lambda t, a, b, c: torch.stack([t(a, b)] * 3, -2),
    "repeat": lambda t, a, b, c: t(a, 1).repeat(2, b - c, c),
    "roll": lambda t, a, b, c: t(2, a, b, 3).roll((c, -a), (1, 2)),
    "tril": lambda t, a, b, c: t(a, b).tril(b - a),
    "diagonal": lambda t, a, b, c: t(a, b).diagonal(1).diag_embed(-1),
    "shuffles": lambda t, a, b, c: F.pixel_shuffle(F.pixel_unshuffle(t(2, a, b + 1, 2 * c), 2), 2),
    "gather": lambda t, a, b, c: t(b, a).gather(1, t(c, b, dtype=INDEX)),
    "scatter": lambda t, a, b, c: t(b, 11).scatter_add(1, t(c, c, dtype=INDEX), t(a, a)),
    "topk": lambda t, a, b, c: (t(a, b).topk(c)[0], t(a, b).kthvalue(c)[0]),
    "multinomial": lambda t, a, b, c: t(a, b).multinomial(c),
    "nonzero_static": lambda t, a, b, c: t(a, b).nonzero_static(size=c),
    "repeat_interleave": lambda t, a, b, c: torch.repeat_interleave(t(a, dtype=INDEX), output_size=b),
    "slice": lambda t, a, b, c: t(a, b)[1:, -c::2][:, 0],
    "slice_scatter": lambda t, a, b, c: t(11, b).slice_scatter(t(11, c), 1, 2, 2 + c),
    "select_scatter": lambda t, a, b, c: t(a, b).select_scatter(t(a), 1, -c),
    "unfold": lambda t, a, b, c: t(a, b).unfold(1, 3, 2),
    "embedding": lambda t, a, b, c: F.embedding(t(a, c, dtype=INDEX), t(b, 4)),
    "embedding_bag": lambda t, a, b, c: F.embedding_bag(t(b, dtype=INDEX), t(a, 11), t(c, dtype=INDEX), mode="max"),
    "glu": lambda t, a, b, c: F.glu(t(a, b + c)),
    "attention": attention,
    "encoder layer": encoder_layer,
    "lstm": lambda t, a, b, c: torch.nn.LSTM(10, c, device="xla")(t(a, b, 10))[0],
    "lstm cell": lstm_cell,
    "gru cell": lambda t, a, b, c: torch.gru_cell(t(a, c), t(a, b), t(3 * b, c), t(3 * b, b)),
    "ctc": lambda t, a, b, c: F.ctc_loss(t(b, a, 11), t(a, c, dtype=INDEX), t(a, dtype=INDEX), t(a, dtype=INDEX)),
    "convolution": lambda t, a, b, c: F.conv2d(
        t(c // 2 + 1, 22, a, b), t(10, 11, 3, 2), t(10), (2, 1), (0, 1), (2, 1), 2
    ),
    "convolution 3d": lambda t, a, b, c: F.conv3d(t(1, 11, 2 * a, b, c), t(10, 11, 1, 3, 3)),
    "transposed": lambda t, a, b, c: F.conv_transpose1d(t(a, 11, b), t(11, 10, 3), None, 2, 4, 1),
    "max pool": lambda t, a, b, c: F.max_pool2d(t(2, 3, a, b), (c, 2), (2, 3), 1, (2, 1), ceil_mode=True),
    "average pool": lambda t, a, b, c: F.avg_pool3d(t(11, a, b, 9), (c, b, 2), padding=(1, 0, 1)),
    "adaptive pool": lambda t, a, b, c: F.adaptive_max_pool2d(t(11, 10, a, b), (c, 2)),
    "pad": lambda t, a, b, c: F.pad(t(11, 10, a, b), (-c, 2, c, 0)),
    "reflection": lambda t, a, b, c: F.pad(t(11, 10, a, b), (c, -2, 0, c), mode="reflect"),
    "replication": lambda t, a, b, c: F.pad(t(11, a, b), (-c, 1), mode="replicate"),
    "nearest": lambda t, a, b, c: F.interpolate(t(11, 10, a, b), scale_factor=(2.3, 1.3)),
    "bilinear": lambda t, a, b, c: F.interpolate(t(11, 10, a, b), (c, 2 * b), mode="bilinear"),
    "unpool": lambda t, a, b, c: torch.ops.aten.max_unpool2d(t(11, a, 2), t(11, a, 2, dtype=INDEX), (b, c)),
    "factors": lambda t, a, b, c: (*torch.linalg.qr(t(c, a, b).detach()), *torch.linalg.lu(t(b, c).detach())),
    "fft": lambda t, a, b, c: torch.fft.irfft(torch.fft.rfft(t(a, b).detach()), c),
    "pdist": lambda t, a, b, c: F.pdist(t(c, b)),
    "patches": lambda t, a, b, c: F.fold(F.unfold(t(11, c, a, b), 3, stride=2), (a, b), 3, stride=2),
}


def run(case, sizes, style):
    styles = random.Random(style)

    def make(*shape, dtype=torch.float32, style=style):
        tensor = new_sizes.strided(list(shape), dtype, style and styles.choice([0, style, style, style + 1]))
        return tensor.requires_grad_(dtype.is_floating_point)

    results = CASES[case](make, *sizes)
    for result in results if isinstance(results, tuple) else [results]:
        if result.requires_grad:
            result.backward(make(*result.shape).detach())


@pytest.mark.parametrize("case", CASES)
def test_derived_plans_are_the_full_ones(case):
    choices = random.Random(case)
    with new_sizes.auditing() as audit:
        for style in [choices.randrange(1 << 30) * (turn != 1) for turn in range(ROUNDS)]:
            for sizes in [*GOOD_SIZES, *(choices.choices(ANY_SIZES, k=3) for _ in range(5))]:
                # In the short form only the first call gives siblings, since most others would have no use for theirs.
                audit.only_derives = ROUNDS == 1 and sizes != GOOD_SIZES[0]
                with contextlib.suppress(Exception):
                    run(case, sizes, style)
    assert not audit.differences, "\n".join(audit.differences)
    assert audit.compared


def test_a_sample_of_the_database():
    from sweep.entries import ENTRIES

    with new_sizes.auditing() as audit:
        for name in random.Random(0).sample(sorted(ENTRIES), 25):
            new_sizes.check_entry(audit, name, seed=0, samples=1, styles=2, tries=2)
    assert not audit.differences, "\n".join(audit.differences)
    assert len(audit.compared) > 10


def test_declarations_name_lowerings_and_their_arguments():
    for name, declaration in DECLARATIONS.items():
        assert name in LOWERINGS
        if _torch_private.is_op(name):
            arguments = {argument.name for argument in _torch_private.schema(_torch_private.find_op(name)).arguments}
            assert not (varying := {*declaration.sizes, *declaration.numbers}) or varying & arguments, name
            assert set(declaration.sizes).isdisjoint(LOWERINGS[name].checked), name

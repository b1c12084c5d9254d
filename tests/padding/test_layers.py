"""Layers and losses at changing sizes, in the forms that PyTorch's database of ops does not reach."""

import math

import torch
import torch.nn.functional as F
from padding.helpers import matches_cpu_at_each_size, table
from torch import nn
from torch.nn.utils import rnn


def packed(new, n):
    lengths = torch.tensor([n - 2, n, 2])
    sequences = rnn.pack_padded_sequence(new(n, 3, 4), lengths, enforce_sorted=False)
    output, state = new.module(nn.GRU, 4, 3, bidirectional=True)(sequences)
    return rnn.pad_packed_sequence(output)[0], state


@table(
    "projected",
    projected=lambda new, n: new.module(nn.LSTM, 4, 6, proj_size=3, bidirectional=True)(new(n, n + 2, 4)),
    stacked=lambda new, n: new.module(nn.GRU, 4, 3, 2, batch_first=True)(new(2, n, 4), new(2, 2, 3)),
    batch=lambda new, n: new.module(nn.RNN, 4, 3, nonlinearity="relu", bidirectional=True)(new(3, n, 4), new(2, n, 3)),
    unbatched=lambda new, n: new.module(nn.LSTM, 4, 3, bias=False)(new(n, 4)),
    packed=packed,
    cells=lambda new, n: (new.module(nn.LSTMCell, 4, 3)(new(n, 4)), new.module(nn.GRUCell, 4, 3)(new(n, 4))),
)
def test_recurrent_layers(case):
    matches_cpu_at_each_size(case)


def ctc(new, steps, targets, input_lengths, target_lengths, classes=4, **options):
    log_probs = new(steps, len(input_lengths), classes).log_softmax(2)
    return F.ctc_loss(log_probs, new.below(classes, *targets, low=1), input_lengths, target_lengths, **options)


@table(
    "rows",
    rows=lambda new, n: ctc(new, 2 * n, (n, n - 1), new.below(2 * n, n, low=n), new.below(n // 2 + 1, n)),
    joined=lambda new, n: ctc(new, 3 * n, [n + 2], [3 * n, n, 4], [n, 0, 2], reduction="none"),
    classes=lambda new, n: ctc(new, 7, (2, 3), (7, 6), (3, 2), classes=n, reduction="sum"),
    too_long=lambda new, n: ctc(new, n, (2, n + 3), [n, n], [n + 3, 2], zero_infinity=True),
    only_steps=lambda new, n: ctc(new, n + 2, (2, 3), torch.tensor([n, n + 2]), torch.tensor([3, 1])),
    unbatched=lambda new, n: F.ctc_loss(
        new(2 * n, 4).log_softmax(1), new.below(4, n, low=1), torch.tensor(2 * n), torch.tensor(n)
    ),
)
def test_ctc(case):
    matches_cpu_at_each_size(case)


def attend(new, queries, keys, mask=None, batch=2, heads=(2, 2), width=4, **options):
    query, key, value = (new(batch, heads[at > 0], keys if at else queries, width) for at in range(3))
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=heads[0] != heads[1], **options)


def with_blind_rows(new, n):
    mask = new.mask(2, 1, n, n + 3)
    mask[:, :, 1] = False
    return attend(new, n, n + 3, mask)


def under_a_large_bias(new, n):
    return attend(new, n, 3, new.of([[[[100.0, 100.0, -math.inf]]]], new.dtype))


@table(
    "fewer_queries blind_rows large_bias",
    causal=lambda new, n: attend(new, n, n, is_causal=True, batch=n + 1),
    fewer_queries=lambda new, n: attend(new, n, 2 * n + 1, is_causal=True, heads=(4, 2)),
    more_queries=lambda new, n: attend(new, n + 4, n, is_causal=True),
    fixed_queries=lambda new, n: attend(new, 10, n, is_causal=True),
    decoding=lambda new, n: attend(new, 1, n, heads=(4, 1)),
    blind_rows=with_blind_rows,
    large_bias=under_a_large_bias,
    matrix_mask=lambda new, n: attend(new, n, n + 1, new.constant(n, n + 1)),
    key_mask=lambda new, n: attend(new, n, n, new.mask(n, 1, 1, n), batch=n),
    learned_mask=lambda new, n: attend(new, n, n + 1, new(n, n + 1)),
    heads=lambda new, n: attend(new, 3, n + 1, heads=(n, n)),
    shared_head=lambda new, n: attend(new, 3, 4, heads=(n, 1)),
    width=lambda new, n: attend(new, 3, 4, width=n),
)
def test_attention(case):
    matches_cpu_at_each_size(case)


@torch.no_grad()
def encode(new, n, **masks):
    def encoder():
        return nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, enable_nested_tensor=False
        )

    return new.module(encoder).eval()(new(n - 2, n, 8), **masks)


def key_padding(new, n):
    return new.of([[column >= n - row for column in range(n)] for row in range(n - 2)])


def future(new, n):
    return new.of([[column > row for column in range(n)] for row in range(n)])


@torch.no_grad()
def self_attention(new, n):
    layer, x = new.module(nn.MultiheadAttention, 8, 2, batch_first=True).eval(), new(n - 2, n, 8)
    return layer(x, x, x, key_padding(new, n), average_attn_weights=False)


@table(
    "key_padding",
    plain=encode,
    key_padding=lambda new, n: encode(new, n, src_key_padding_mask=key_padding(new, n)),
    causal=lambda new, n: encode(new, n, mask=future(new, n), is_causal=True),
    both=lambda new, n: encode(new, n, mask=future(new, n), src_key_padding_mask=key_padding(new, n)),
    weights=self_attention,
)
def test_fused_layers_of_evaluation_mode(case):
    matches_cpu_at_each_size(case)


def normalize(new, x, kind, *args, **options):
    layer = new.module(kind, *args, **options)
    return layer(x), layer.eval()(x), list(layer.buffers())


@table(
    "batch group",
    batch=lambda new, n: normalize(new, new(n, 3, n + 1, 2), nn.BatchNorm2d, 3),
    rows=lambda new, n: normalize(new, new(n, 3), nn.BatchNorm1d, 3, affine=False),
    instance=lambda new, n: normalize(
        new, new(n, 3, n + 2), nn.InstanceNorm1d, 3, affine=True, track_running_stats=True
    ),
    group=lambda new, n: normalize(new, new(n, 4, n + 1, n), nn.GroupNorm, 2, 4),
    layer=lambda new, n: F.layer_norm(new(n + 1, 3, n), (3, n), new(3, n), new(3, n)),
    rms=lambda new, n: F.rms_norm(new(n + 1, n), (n,), new(n)),
)
def test_norms(case):
    matches_cpu_at_each_size(case)


def bags(new, n, mode, closed=False, weighted=False, width=3, **options):
    offsets = new.of([0, 0, *range(2, 2 * n, 2), *[2 * n + 1] * closed])
    weights = new(2 * n + 1) if weighted else None
    indices, rows = new.below(n + 4, 2 * n + 1), new(n + 4, width)
    return F.embedding_bag(
        indices, rows, offsets, mode=mode, per_sample_weights=weights, include_last_offset=closed, **options
    )


@table(
    "weighted closed_max",
    sum=lambda new, n: bags(new, n, "sum"),
    weighted=lambda new, n: bags(new, n, "sum", weighted=True, width=n, padding_idx=1),
    mean=lambda new, n: bags(new, n, "mean", padding_idx=2),
    closed_sum=lambda new, n: bags(new, n, "sum", closed=True),
    closed_mean=lambda new, n: bags(new, n, "mean", closed=True),
    closed_max=lambda new, n: bags(new, n, "max", closed=True, width=n),
    matrix=lambda new, n: F.embedding_bag(new.below(7, n, n + 1), new(7, 3), mode="max"),
    renormalized=lambda new, n: F.embedding(new.below(n, n + 1), new.constant(n, n + 2), max_norm=1.0),
    by_frequency=lambda new, n: F.embedding(new.below(n, 2, n), new(n, 3), 0, scale_grad_by_freq=True),
)
def test_embeddings(case):
    matches_cpu_at_each_size(case)


def experts(new, n, groups=3, is_transposed=False):
    weights = new(groups, 8, 4).mT if is_transposed else new(groups, 4, 8)
    return torch._grouped_mm(new(n, 4), weights, new.of([*[1] * (groups - 2), n - 2, n], torch.int32))


@table(
    "rows transposed",
    rows=lambda new, n: experts(new, 4 * n),
    any_rows=experts,
    transposed=lambda new, n: experts(new, n, is_transposed=True),
    groups=lambda new, n: experts(new, 4 * n, groups=n),
    from_the_end=lambda new, n: torch._grouped_mm(
        new.constant(n, 4), new.constant(2, 4, 4), new.of([-2, 99], torch.int32)
    ),
    depth=lambda new, n: torch._grouped_mm(new(8, 4 * n), new(2, 4 * n, 4), new.of([3, 8], torch.int32)),
    unequal_depths=lambda new, n: torch._grouped_mm(
        new.constant(4, 4 * n), new.constant(4 * n + 1, 4), new.of([3, 4 * n], torch.int32)
    ),
)
def test_grouped_products(case):
    matches_cpu_at_each_size(case)


@table(
    "past_the_end",
    past_the_end=lambda new, n: F.cross_entropy(new(4, n), new.of([0, n, n - 1, 2]), ignore_index=n),
    smoothed=lambda new, n: F.cross_entropy(new(n, n + 1, 3), new.below(n, n, 3), new.constant(n + 1).abs()),
    margin=lambda new, n: F.multi_margin_loss(new(n, n + 1), new.below(n + 1, n), p=2, weight=new.constant(n + 1)),
    labels=lambda new, n: F.multilabel_margin_loss(new(n + 1, n), new.below(n, n + 1, n, low=-1)),
)
def test_losses(case):
    matches_cpu_at_each_size(case)

"""`flex_attention`, beside dense attention on the CPU, where it has no backward pass of its own."""

import math

import pytest
import torch
from harness import counting, late_compiles, matches_cpu, recorded_ops, slow
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, create_mask, flex_attention

import lazyxla
from lazyxla._staging import flex_attention as ours

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

LENGTH, KEYS = 50, 40


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def in_groups(monkeypatch):
    """Three groups of 17 queries, the last of which is filled up."""
    monkeypatch.setattr(ours, "MOST_SCORES", 1)


def operands(key_heads=2, key_batch=2):
    shapes = (2, LENGTH, 4, 8), (key_batch, KEYS, key_heads, 8), (key_batch, KEYS, key_heads, 6)
    return [torch.randn(shape).transpose(1, 2) for shape in shapes]


def dense(q, k, v, score_of, mask):
    """`score_of` takes tensors of all positions."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    positions = torch.meshgrid(*map(torch.arange, (*q.shape[:3], k.shape[2])), indexing="ij")
    scores = score_of(q @ k.mT / math.sqrt(q.shape[-1]), *positions).masked_fill(~mask, -math.inf)
    has_keys = mask.any(-1, keepdim=True)
    scores = scores.masked_fill(~has_keys, 0)
    return scores.softmax(-1) @ v * has_keys, scores.logsumexp(-1).masked_fill(~has_keys[..., 0], -math.inf)


def both_passes(attend, tensors, device):
    tensors = [x.to(device, copy=True).requires_grad_() for x in tensors]
    output, logsumexp = attend(*tensors)
    loss = output.square().sum() + logsumexp.clamp(min=-1e3).sin().sum()
    return lazyxla.to_cpu([output, logsumexp, torch.autograd.grad(loss, tensors)])


def with_table(table):
    """A learned bias for each head and distance, behind a soft cap."""
    return lambda score, b, h, i, j: (score / 2).tanh() * 2 + table[h, (i - j).abs()] * (b + 1)


def within_documents(documents):
    """Causal in each document. The last document has no keys, so its queries are masked throughout."""
    return lambda b, h, i, j: (documents[b, i] == documents[b, j]) & (j <= i)


@pytest.mark.parametrize(
    ("is_compiled", "is_looped"), [(False, False), (True, True), slow(False, True), slow(True, False)]
)
def test_score_functions_and_masks_match_dense_attention(is_compiled, is_looped, request):
    if is_looped:
        request.getfixturevalue("in_groups")
    documents = torch.stack([torch.arange(LENGTH) // 22, torch.arange(LENGTH) // 14])
    tensors = [x.double() for x in (*operands(), torch.randn(4, LENGTH))]
    mask = create_mask(within_documents(documents), 2, 4, LENGTH, KEYS, "cpu")
    want = both_passes(lambda q, k, v, table: dense(q, k, v, with_table(table * 2), mask), tensors, "cpu")

    def attend(q, k, v, table):
        options = {"block_mask": blocks, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        output, extras = flex_attention(q, k, v, with_table(table * 2), **options)
        return output, extras.lse

    with counting() as cost:
        blocks = create_block_mask(within_documents(documents.to("xla")), 2, None, LENGTH, KEYS, "xla", BLOCK_SIZE=4)
        got = both_passes(torch.compile(attend, fullgraph=True) if is_compiled else attend, tensors, "xla")
    torch.testing.assert_close(got, want)
    assert (cost.executions, cost.fallbacks) == (1, {}) and "ControlFlowOpByOp" not in cost.counters


def test_a_score_function_may_be_infinite_where_it_is_masked():
    def decay(score, b, h, i, j):
        return score / (i - j + 1)

    def attend(q, k, v):
        blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, LENGTH, KEYS, "xla")
        output, extras = flex_attention(q, k, v, decay, blocks, return_aux=AuxRequest(lse=True))
        return output, extras.lse

    def safely(q, k, v):
        mask = torch.ones(LENGTH, KEYS, dtype=torch.bool).tril()
        return dense(q, k, v, lambda score, b, h, i, j: decay(score, b, h, i.maximum(j), j), mask)

    tensors = [x.double() for x in operands(key_heads=4)]
    torch.testing.assert_close(both_passes(attend, tensors, "xla"), both_passes(safely, tensors, "cpu"))


def test_values_and_strides_are_the_cpus():
    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score - (i - j).abs(), scale=0.3, enable_gqa=True)

    matches_cpu(attend, *operands())


def test_one_batch_of_keys_serves_all_and_the_largest_scores_come_back():
    q, k, v = operands(key_heads=4, key_batch=1)
    blocks = create_block_mask(lambda b, h, i, j: j >= 0, 2, None, LENGTH, KEYS, "xla")
    request = AuxRequest(max_scores=True)
    output, extras = flex_attention(*lazyxla.to_device([q, k, v]), block_mask=blocks, scale=1.0, return_aux=request)
    torch.testing.assert_close(output.cpu(), (q @ k.mT).softmax(-1) @ v)
    torch.testing.assert_close(extras.max_scores.cpu(), (q @ k.mT).amax(-1))


def test_blocks_that_are_not_listed_are_masked():
    """As in PyTorch's compiled kernels. Its unfused form looks only at `mask_mod`."""
    counts, columns = torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[1, 0], [0, 1]]]]).int()
    blocks = BlockMask.from_kv_blocks(counts.to("xla"), columns.to("xla"), BLOCK_SIZE=25, seq_lengths=(LENGTH, KEYS))
    q, k, v = operands(key_heads=4)
    mask = (torch.arange(LENGTH)[:, None] >= 25) | (torch.arange(KEYS) >= 25)
    got = flex_attention(*lazyxla.to_device([q, k, v]), block_mask=blocks)
    torch.testing.assert_close(got.cpu(), dense(q, k, v, lambda score, *_: score, mask)[0])


def test_many_queries_are_a_loop_that_stops_compiling(in_groups):
    q, k, v = (x.to("xla").requires_grad_() for x in operands(key_heads=4))
    slope = torch.zeros((), device="xla")

    def step(_):
        output = flex_attention(q, k, v, lambda score, b, h, i, j: score + slope.add(1) * (j - i))
        assert "xla::scan" in recorded_ops(output)
        slope.add_(torch.autograd.grad(output.square().sum(), q)[0].mean())

    assert late_compiles(step, steps=4, warm_up=2) == 0


def test_autocast_narrows_the_operands():
    q, k, v = operands(key_heads=4)
    with torch.autocast("xla"):
        got = flex_attention(*lazyxla.to_device([q, k, v]))
    torch.testing.assert_close(got.cpu(), flex_attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))

"""`flex_attention` as a loop over groups of queries, so that neither pass holds the scores of all of them.

The user's functions of one position are mapped over a group with `vmap`, and autograd differentiates the whole.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._staging import control_flow
from lazyxla._staging.recording import is_inexact
from lazyxla._torch_private import flex

#: How many scores are held at once, unless the fewest queries have more.
MOST_SCORES, FEWEST_QUERIES = 1 << 25, 16

#: What the user's functions take from outside, which Dynamo has made their last arguments.
Captured = Sequence[Tensor | int]


class _Rules(NamedTuple):
    """What becomes of the product of a query and a key."""

    scale: float
    score_mod: Callable[..., Tensor]
    of_score_mod: Captured
    mask: flex.BlockMask
    of_mask_mod: Captured


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: object,
    of_score_mod: Captured = (),
    of_mask_mod: Captured = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's logsumexp and largest score in base 2. `kernel_options` tune Triton's kernels."""
    if key.shape[0] not in (1, query.shape[0]):
        raise RuntimeError(f"Bq and Bkv must broadcast. Got Bq={query.shape[0]} and Bkv={key.shape[0]}")
    rules = _Rules(scale, score_mod, of_score_mod, flex.block_mask_from(block_mask), of_mask_mod)
    batch, heads, length, _ = query.shape
    group_count = min(-(-batch * heads * length * key.shape[2] // MOST_SCORES), length // FEWEST_QUERIES)
    if group_count > 1:
        output, logsumexp, largest = _in_groups(query, key, value, rules, group_count)
    else:
        output, logsumexp, largest = _attend_rows(query, _positions(length), key, value, rules)
    return _ordered_like(query, output), logsumexp / math.log(2), largest / math.log(2)


def _positions(count: int) -> Tensor:
    return torch.arange(count, device="xla")


def _in_groups(query: Tensor, key: Tensor, value: Tensor, rules: _Rules, count: int) -> Sequence[Tensor]:
    length = query.shape[2]
    size = -(-length // count)
    # The last group is filled up with the last query, whose position the user's functions can look up.
    rows = _positions(count * size).clamp(max=length - 1)
    filled = query if count * size == length else query[:, :, rows]
    groups = filled.unflatten(2, (count, size)).movedim(2, 0), rows.view(count, size)

    def step(carry: None, group: tuple[Tensor, Tensor]) -> tuple[None, Sequence[Tensor]]:
        return carry, _attend_rows(*group, key, value, rules)

    _, results = control_flow.scan(step, None, groups)
    return [each.movedim(0, 2).flatten(2, 3)[:, :, :length].contiguous() for each in results]


def _attend_rows(query: Tensor, rows: Tensor, key: Tensor, value: Tensor, rules: _Rules) -> Sequence[Tensor]:
    batch, heads = query.shape[:2]
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = _multiplied(query.to(wide), key.to(wide).mT) * rules.scale
    positions = _positions(batch), _positions(heads), rows, _positions(key.shape[2])
    attended = _attended(rules, positions)
    # The first `where` keeps NaN out of the gradients, if the function has no finite derivative at a masked position.
    modified = _at_each(rules.score_mod, [scores.where(attended, 0)], positions, rules.of_score_mod)
    scores = modified.to(wide).where(attended, -math.inf)

    is_masked = (scores == -math.inf).all(-1)
    # The gradient of `logsumexp` is NaN in a row that is masked throughout.
    logsumexp = scores.masked_fill(is_masked[..., None], 0).logsumexp(-1).masked_fill(is_masked, -math.inf)
    output = _multiplied(flex.safe_softmax(scores).to(query.dtype), value.to(query.dtype))
    return output, logsumexp, scores.detach().amax(-1)


def _multiplied(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    """The product for each head. Heads of the queries that share a head of the keys are rows of one matrix."""
    batch, heads, rows, width = of_queries.shape
    shared = of_keys.shape[1]
    product = of_queries.reshape(batch, shared, heads // shared * rows, width) @ of_keys
    return product.view(batch, heads, rows, of_keys.shape[-1])


def _at_each(
    function: Callable[..., Tensor], scores: Sequence[Tensor], positions: Sequence[Tensor], captured: Captured
) -> Tensor:
    """`function(*scores, batch, head, row, column, *captured)` of single elements, as a tensor of all of them."""
    # A loop's trace must see the captured tensors before `vmap` and PyTorch's own indexing function hide them.
    seen = [_torch_private.through_function_modes([x])[0] if isinstance(x, Tensor) else x for x in captured]
    for axis in reversed(range(len(positions))):
        along = [0 if other == axis else None for other in range(len(positions))]
        function = torch.vmap(function, (*[0] * len(scores), *along, *[None] * len(seen)))
    with flex.indexing_under_vmap():
        return function(*scores, *positions, *seen)


def _attended(rules: _Rules, positions: Sequence[Tensor]) -> Tensor:
    """As in PyTorch's compiled kernels: no block that is not listed, and `mask_mod` in those that are not full."""
    mask, (rows, columns) = rules.mask, positions[2:]

    def is_in(blocks: flex.Blocks) -> Tensor:
        listed = _listed(blocks, -(-len(columns) // mask.width))
        return listed[..., rows // mask.height, :][..., columns // mask.width]

    attended = is_in(mask.partial) & _at_each(mask.mask_mod, [], positions, rules.of_mask_mod)
    return attended if mask.full is None else attended | is_in(mask.full)


def _listed(blocks: flex.Blocks, width: int) -> Tensor:
    """Whether each block is listed, in rows of this width. The entries past a row's count go to a spare column."""
    is_entry = _positions(blocks.columns.shape[-1]) < blocks.counts[..., None]
    columns = torch.where(is_entry, blocks.columns, width).clamp(max=width).long()
    return columns.new_zeros((*columns.shape[:-1], width + 1), dtype=torch.bool).scatter(-1, columns, True)[..., :width]


def _ordered_like(model: Tensor, x: Tensor) -> Tensor:
    """`x` with its leading dimensions in the model's order in memory, as PyTorch gives the output and the gradients."""
    order = [*sorted(range(3), key=lambda dim: (model.stride()[dim], dim), reverse=True), 3]
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])


def attend_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    grad_output: Tensor | None,
    grad_logsumexp: Tensor | None,
    score_mod: Callable[..., Tensor],
    joint_graph: object,
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: object,
    of_score_mod: Captured = (),
    of_mask_mod: Captured = (),
) -> tuple[object, ...]:
    """The op that a compiled backward pass calls. It needs no results of the forward pass, which it runs again."""
    inputs = [x.detach() if isinstance(x, Tensor) else x for x in (query, key, value, *of_score_mod)]
    leaves = [x.requires_grad_() for x in inputs if isinstance(x, Tensor) and is_inexact(x.dtype)]
    with torch.enable_grad(), torch.autocast("xla", enabled=False):
        query, key, value = leaves[:3]
        results = attend(query, key, value, score_mod, block_mask, scale, kernel_options, inputs[3:], of_mask_mod)[:2]
        incoming = [torch.zeros_like(y) if g is None else g for y, g in zip(results, (grad_output, grad_logsumexp))]
        grads = dict(zip(map(id, leaves), torch.autograd.grad(results, leaves, incoming, materialize_grads=True)))
    of_captured = tuple(grads[id(x)].contiguous() if id(x) in grads else None for x in inputs[3:])
    return *(_ordered_like(x, grads[id(x)]) for x in leaves[:3]), of_captured


def attend_under_autocast(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> object:
    dtype = torch.get_autocast_dtype("xla")
    query, key, value = (x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value))
    with torch.autocast("xla", enabled=False):
        return flex.FORWARD(query, key, value, *others)


def take_over() -> None:
    for op, ours in (flex.FORWARD, attend), (flex.BACKWARD, attend_backward):
        _torch_private.implement_higher_order(op, _torch_private.hide_from_dynamo(ours), control_flow.is_plain)
    flex.implement_autocast(_torch_private.hide_from_dynamo(attend_under_autocast))

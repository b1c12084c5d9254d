"""Collectives inside the graph.

XLA reorders, merges and drops independent collectives, and differently on each rank. So a token chains them: it counts
the collectives so far. A collective's input depends on the token, and the next token depends on its result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lazyxla._lowering import handshake, messages
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, is_complex, widen
from lazyxla._lowering.handshake import AXIS
from lazyxla._lowering.rank_groups import REDUCTIONS, Group
from lazyxla._lowering.registry import lowering


def _move_as_bits(move: Callable[[Array], Array], x: Array) -> Array:
    """Moves `x` as unsigned integers, which keeps every bit and suits every dtype. `move` keeps the last axis."""
    if is_complex(x.dtype):
        parts = _move_as_bits(move, jnp.stack([x.real, x.imag], -1).reshape(*x.shape[:-1], -1))
        return lax.complex(parts[..., 0::2], parts[..., 1::2])
    if x.dtype == jnp.bool_:
        return move(x.astype(jnp.uint8)) != 0
    return lax.bitcast_convert_type(move(lax.bitcast_convert_type(x, np.dtype(f"u{x.dtype.itemsize}"))), x.dtype)


def _has_plain_dtype(x: Array) -> bool:
    return x.dtype in (jnp.float32, jnp.float64, jnp.int32, jnp.int64)


def _can_be_summed(x: Array) -> bool:
    return _has_plain_dtype(x) or x.dtype in (jnp.bfloat16, jnp.float16)


def _move_exactly(move: Callable[[Array], Array], x: Array) -> Array:
    return move(x) if _has_plain_dtype(x) else _move_as_bits(move, x)


# Each kind of collective takes a row, or a row for each member, and gives a row, or a row from each member.


def _all_gather(group: Group, row: Array) -> Array:
    if group.is_even:
        return _move_exactly(lambda x: lax.all_gather(x, AXIS, axis_index_groups=group.partition), row)
    return _move_as_bits(lambda x: handshake.gather_by_sum(x, group.rank, group.members, group.world_size), row)


def _all_reduce(group: Group, row: Array, kind: str) -> Array:
    if kind == "sum" and _can_be_summed(row):
        return lax.psum(row, AXIS, axis_index_groups=group.partition)
    # XLA's other reductions drop NaN, lack products, or change the dtype.
    return cast(functools.reduce(REDUCTIONS[kind], widen(_all_gather(group, row))), row.dtype)


def _reduce_scatter(group: Group, rows: Array, kind: str) -> Array:
    if kind == "sum" and group.is_even and _can_be_summed(rows):
        return lax.psum_scatter(rows, AXIS, axis_index_groups=group.partition)
    return _all_reduce(group, rows.reshape(-1), kind).reshape(rows.shape)[group.position]


def _all_to_all(group: Group, rows: Array) -> Array:
    if group.is_even:
        return _move_exactly(lambda x: lax.all_to_all(x, AXIS, 0, 0, axis_index_groups=group.partition), rows)
    return _all_gather(group, rows.reshape(-1)).reshape(group.size, *rows.shape)[:, group.position]


def _broadcast(group: Group, row: Array, root: int) -> Array:
    def move(bits: Array) -> Array:
        # The rank is read at run time. XLA would fold the sum of a constant zero without the other ranks.
        own = jnp.where(lax.axis_index(AXIS) == group.members[root], bits, 0)
        return lax.psum(own, AXIS, axis_index_groups=group.partition)

    return _move_as_bits(move, row)


def _permute(group: Group, row: Array, pairs: Sequence[Sequence[int]]) -> Array:
    return _move_exactly(lambda x: lax.ppermute(x, AXIS, [(source, target) for source, target in pairs]), row)


_KINDS: dict[str, Callable[..., Array]] = {
    "all_gather": _all_gather,
    "all_reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
    "broadcast": _broadcast,
    "permute": _permute,
}


def _token_after(token: Array, x: Array) -> Array:
    """The token, in a form that cannot be computed before `x`. XLA does not know that its top bits are zero."""
    return token + jnp.where(x[(0,) * x.ndim] == 0, token >> 62, 0) if x.size else token


@lowering("xla::collective", stoppable=True)
def collective(
    ctx: Context,
    token: Array,
    x: Array,
    after: Sequence[Array],
    tag: Array | None,
    kind: str,
    options: Sequence[Any],
    group: Group,
    description: str,
) -> tuple[Array, Array, Array]:
    """Gives the result, the next token, and the lowest rank that a failed check has left with junk to send, or -1."""
    has_junk = ctx.has_failed()
    if isinstance(x, jax.ShapeDtypeStruct):  # The host knew of the failure, and gave no data.
        x, after, has_junk = jnp.zeros_like(x), [], jnp.asarray(True)
    if tag is not None:
        return messages.pass_message(ctx, token, x, has_junk, tag, kind, *options)
    token = functools.reduce(_token_after, after, _token_after(token, x))
    ours = jnp.asarray(handshake.encode(description))
    told = jnp.where(token >= 0, handshake.with_junk_flag(ours, has_junk), 0)
    said, have_junk = handshake.without_junk_flags(
        handshake.gather_by_sum(told, group.rank, group.callers, group.world_size)
    )
    differs = (said != ours).any(1)
    other = differs.argmax()

    def describe(values: Sequence[float]) -> str:
        number, position, *words = values
        theirs = handshake.decode(words)
        return handshake.disagreement(int(number) + 1, group.rank, description, group.callers[int(position)], theirs)

    ctx.fail_if(differs.any(), [token, other, said[other]], RuntimeError, describe)

    def run(x: Array) -> Array:
        is_sum = kind in ("all_reduce", "reduce_scatter") and options[0] == "sum"
        # An accelerator sums narrow floats as they are, as NCCL does for PyTorch, which halves the traffic.
        operand = widen(x) if is_sum and (ctx.platform == "cpu" or not _can_be_summed(x)) else x
        return cast(_KINDS[kind](group, operand, *options), x.dtype)

    def skip(x: Array) -> Array:
        return jnp.zeros_like(ctx.out)

    # The select keeps XLA from folding a collective of constants. Inside a branch, its buffer would never be reused.
    token = _token_after(token, said)
    x = jnp.where(token >= 0, x, ~x if x.dtype == jnp.bool_ else -x - 1)
    if not x.size:
        result = skip(x)
    elif ctx.platform == "cuda":
        # A GPU asks the host which branch to take, so `_engine/deadlocks.py` stands in for the branch.
        result = run(x)
    else:
        result = lax.cond(differs.any(), skip, run, x)
    sources = have_junk & np.isin(group.callers, _sources(group, kind, options))
    culprit = jnp.where(sources.any(), jnp.asarray(group.callers)[sources.argmax()], -1)
    token = _token_after(token, result) + 1
    # An accelerator's compiler would compute the whole chain again for each token, and so keep every earlier result.
    return result, token if ctx.platform == "cpu" else lax.optimization_barrier(token), culprit


def _sources(group: Group, kind: str, options: Sequence[Any]) -> list[int]:
    """The ranks whose data reaches this one."""
    if kind == "broadcast":
        return [group.members[options[0]]]
    if kind == "permute":
        return [source for source, target in options[0] if target == group.rank]
    return list(group.members)


@lowering("xla::received")
def received(ctx: Context, result: Array, culprit: Array, sent: Array) -> Array:
    """A collective's result, with a check that fails if any rank sent junk.

    The check is not the collective's own, because the token must survive a failure. `sent` is this rank's input, and
    is an argument only so that the result fails along with it.
    """

    def describe(values: Sequence[float]) -> str:
        return f"Rank {int(values[0])} sent a value that depends on a failed check. That rank's error names it."

    ctx.fail_if(culprit >= 0, [culprit], RuntimeError, describe)
    return result

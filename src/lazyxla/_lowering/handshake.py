"""The exchange that comes before every collective, in which each rank says what it is about to do.

Ranks cut and cache their graphs differently, so the host cannot compare them before a launch without risking a
deadlock. The exchange has one shape whatever follows it, so it always completes, and all ranks reach one verdict.
"""

import hashlib
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

#: The axis of the mesh that has one device for each rank.
AXIS = "ranks"

#: The length of a message, in words of 4 bytes, which every platform sums exactly and a float64 holds.
WORDS = 64
_DIGEST_BYTES = 8
_TEXT_BYTES = 4 * WORDS - _DIGEST_BYTES
#: One bit of the digest says instead that a failed check has left the rank with junk to send.
_JUNK_FLAG = (np.arange(WORDS) == 0).astype("<u4")
#: What a rank says in place of a collective when it exits.
END = "the end of its program"


def encode(description: str) -> NDArray[np.uint32]:
    """A rank's message: a digest of `description` to compare, and as much of the text as fits, to show in an error."""
    text = description.encode()
    digest = hashlib.blake2b(text, digest_size=_DIGEST_BYTES).digest()
    shown = text if len(text) <= _TEXT_BYTES else text[: _TEXT_BYTES - 3] + b"..."
    words = np.frombuffer(digest + shown.ljust(_TEXT_BYTES, b"\0"), "<u4")
    return words & ~_JUNK_FLAG


def with_junk_flag(words: Array, has_junk: Array) -> Array:
    """The message, flagged if `has_junk` holds."""
    return jnp.where(has_junk, words | _JUNK_FLAG, words)


def without_junk_flags(rows: Array) -> tuple[Array, Array]:
    """Each rank's message, and whether that message was flagged."""
    return rows & ~_JUNK_FLAG, (rows & _JUNK_FLAG).any(1)


def decode(words: Sequence[float] | NDArray[np.uint32]) -> str:
    """The text of a message."""
    return np.asarray(words).astype("<u4").tobytes()[_DIGEST_BYTES:].rstrip(b"\0").decode(errors="replace")


def groups_with(members: Sequence[int], world_size: int) -> list[list[int]] | None:
    """A partition of all ranks, as XLA wants one. Only the group of `members` takes part on this rank."""
    if list(members) == list(range(world_size)):
        return None
    others, size = [rank for rank in range(world_size) if rank not in members], len(members)
    return [list(members), *(others[start : start + size] for start in range(0, len(others), size))]


def gather_by_sum(x: Array, rank: int, members: Sequence[int], world_size: int) -> Array:
    """An all-gather of integers that, unlike XLA's, takes a group of any size."""
    rows = jnp.zeros((len(members), *x.shape), x.dtype).at[members.index(rank)].set(x)
    return lax.psum(rows, AXIS, axis_index_groups=groups_with(members, world_size))


def disagreement(number: int, rank: int, ours: str, other: int, theirs: str) -> str:
    """The error for two ranks that are at different collectives, worded the same on both."""
    sides = sorted([(rank, ours), (other, theirs)])
    return f"Ranks disagree on collective number {number}: " + ", but ".join(
        f"rank {who} is at {what}" for who, what in sides
    )

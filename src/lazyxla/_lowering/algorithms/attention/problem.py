"""The operands and the options of one call of attention."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from lazyxla._lowering.algorithms.bitstream import Seed
from lazyxla._lowering.axes import is_symbolic
from lazyxla._lowering.dtypes import cast, opmath

BATCH, HEADS, ROWS, FEATURES = range(4)
#: The segment of a key that no query sees.
HIDDEN = np.iinfo(np.int32).min


class Operands(NamedTuple):
    """Each array has four axes, of which the first two are the batch and the heads, or have size 1.

    Several query heads may share a head of the keys and values.
    """

    query: Array
    key: Array
    value: Array
    #: Broadcasts against the scores. It is added to them, or is False where a key is hidden.
    mask: Array | None = None
    #: int32, a column and a row of the scores. A query sees only the keys of its own segment.
    query_segments: Array | None = None
    key_segments: Array | None = None
    #: For dropout, a column with the number of each row of the scores among the real rows.
    row_numbers: Array | None = None

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return *self.query.shape[:FEATURES], self.key.shape[ROWS]

    @property
    def score_count(self) -> int:
        """0 for the symbolic sizes of an export, which cannot be cut into blocks."""
        return 0 if is_symbolic(*self.scores_shape) else math.prod(self.scores_shape)

    def hiding_keys(self, is_visible: Array) -> "Operands":
        """With the keys hidden where a row of the scores is False."""
        zero = jnp.zeros((1, 1, 1, 1), jnp.int32)
        of_queries, of_keys = (zero if x is None else x for x in (self.query_segments, self.key_segments))
        return self._replace(query_segments=of_queries, key_segments=jnp.where(is_visible, of_keys, HIDDEN))

    def in_one_segment(self) -> Array | None:
        """Broadcasts against the scores."""
        return (
            None
            if self.query_segments is None or self.key_segments is None
            else jnp.equal(self.query_segments, self.key_segments)
        )


class Dropout(NamedTuple):
    """The weights to drop are those that `dropout` would drop from all the weights, given the same seed."""

    probability: Array
    seed: Seed
    #: How many keys are real.
    row_length: int | Array


class Options(NamedTuple):
    is_causal: bool = False
    #: None for the reciprocal root of the number of features.
    scale: Array | None = None
    dropout: Dropout | None = None
    #: The tensors lie in memory as `[batch, rows, heads, features]`, as they come from a projection.
    has_rows_first: bool = True

    def factor(self, query: Array) -> Array:
        """What the scores are multiplied by."""
        if self.scale is not None:
            return cast(self.scale, opmath(query.dtype))
        size = query.shape[FEATURES]
        return cast((cast(size, jnp.float64) if is_symbolic(size) else size) ** -0.5, opmath(query.dtype))


class Outcome(NamedTuple):
    """The results of the forward pass."""

    output: Array
    #: A column, with that of each query's scores. It is 0 for a query that sees no key.
    logsumexp: Array


class Afterwards(NamedTuple):
    """What the backward pass takes beside the operands. Each array has a row for each query."""

    grad: Array
    output: Array
    #: With None the weights are normalized anew, which is right even if a huge mask has absorbed the sum.
    logsumexp: Array | None


class Gradients(NamedTuple):
    query: Array
    key: Array
    value: Array
    mask: Array | None = None

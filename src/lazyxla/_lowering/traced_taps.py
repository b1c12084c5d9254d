"""Taps along an axis whose size is symbolic, so that the program works out their positions and weights itself."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.taps import Taps, along


@dataclass(frozen=True)
class TracedTaps(Taps):
    index: Any
    weight: Any
    used: Any
    is_transposed: bool = False

    @classmethod
    def bounded_spans(cls, inputs: int, start: Array, stop: Array, width: int) -> "TracedTaps":
        """As `Taps.spans`, where no span is longer than `width`."""
        index = start[:, None] + jnp.arange(width)
        return cls(inputs, jnp.minimum(index, stop[:, None] - 1), jnp.ones(index.shape), index < stop[:, None])

    def identity_if(self, condition: Array) -> "TracedTaps":
        own, first = jnp.arange(self.index.shape[0])[:, None], jnp.arange(self.index.shape[1]) == 0
        pairs = (own, self.index), (1, self.weight), (first, self.used)
        return TracedTaps(self.inputs, *(jnp.where(condition, *pair) for pair in pairs))  # type: ignore[arg-type]

    def transposed(self) -> "TracedTaps":
        return replace(self, is_transposed=not self.is_transposed)

    def apply(self, x: Array, axis: int) -> Array:
        if self.is_transposed:
            zeros = jnp.zeros((*x.shape[:axis], self.inputs, *x.shape[axis:][1:]), x.dtype)
            return jax.vjp(lambda x: self.transposed().apply(x, axis), zeros)[1](x)[0]
        terms = jnp.take(x, self.index, axis, mode="clip") * along(self.weight.astype(x.dtype), axis)
        return jnp.where(along(self.used, axis), terms, 0).sum(axis, x.dtype)

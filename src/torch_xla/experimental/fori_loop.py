"""Loops that stay in the program."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import lazyxla


def while_loop(
    cond_fn: Callable[..., Any],
    body_fn: Callable[..., Any],
    carried_inputs: Sequence[Any],
    additional_inputs: Sequence[Any] | None = None,
) -> Any:
    """Repeats `body_fn` on the carried inputs while `cond_fn` holds. See `lazyxla.while_loop`."""
    return lazyxla.while_loop(cond_fn, body_fn, carried_inputs, additional_inputs or ())


def fori_loop(
    lower: torch.Tensor | int, upper: torch.Tensor | int, body_fun: Callable[..., Any], *input_value: Any
) -> Any:
    """Applies `body_fun` `upper - lower` times. Returns the passes that are left, and then the values."""

    def body(left: torch.Tensor, *values: Any) -> tuple[Any, ...]:
        result = body_fun(*values)
        return left - 1, *(result if isinstance(result, tuple | list) else [result])

    return lazyxla.while_loop(lambda left, *_: left > 0, body, (torch.as_tensor(upper - lower).to("xla"), *input_value))

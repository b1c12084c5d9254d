"""Gradient accumulation as one loop in the program."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

import lazyxla


def gradient_accumulation(
    train_step: Callable[..., Any], iterable_tensors: Sequence[Tensor], model: nn.Module, *carried_tensors: Any
) -> Any:
    """Calls `train_step(*rows, *carried)` on each row of the tensors, and adds the mean loss's gradient to the model's.

    `train_step` returns its loss, followed by the new values of any carried tensors. So does this function, with the
    mean loss. No gradient flows through the carried tensors. As in `lazyxla.scan`, each step is computed twice.
    """
    if len(carried_tensors) == 1 and not isinstance(carried_tensors[0], Tensor):
        carried_tensors = tuple(carried_tensors[0] or ())  # Earlier releases of PyTorch/XLA took a tuple, or None.

    def step(carried: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        result = train_step(*rows, *(x.clone() for x in carried))  # It may write to them.
        loss, *new = [result] if isinstance(result, Tensor) else result
        if len(new) != len(carried):
            raise ValueError(f"train_step was given {len(carried)} carried tensors, but returned {len(new)}")
        return [x.detach() for x in new], loss

    last, losses = lazyxla.scan(step, [*carried_tensors], [*iterable_tensors])
    mean = losses.mean(0)
    mean.backward(inputs=[parameter for parameter in model.parameters() if parameter.requires_grad])
    return (mean.detach(), *(x.detach() for x in last)) if last else mean.detach()

"""Sends the parameters that have sparse gradients to the device's forms of SGD, Adagrad and SparseAdam."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazyxla._frontend.sparse import optimizers


def _split(step: Callable[..., None], original: Callable[..., None], lists: Sequence[Any], **options: Any) -> None:
    """Calls `step` for each parameter with a gradient by rows, and `original` for all the others."""
    is_ours = [] if torch.compiler.is_compiling() else list(map(optimizers.is_by_rows, *lists[:2]))
    if not any(is_ours):
        original(*lists, **options)
        return
    others = [[x for x, is_taken in zip(each, is_ours) if not is_taken] for each in lists]
    if others[0]:
        flag = {"has_sparse_grad": any(x.is_sparse for x in others[1])} if "has_sparse_grad" in options else {}
        original(*others, **options | flag)
    for is_taken, *tensors in zip(is_ours, *lists):
        if is_taken:
            step(*tensors, options)


def adagrad(original: Callable[..., None], *args: Any, **options: Any) -> None:
    # PyTorch refuses the first two for a sparse gradient.
    if len(args) == 4 and options.get("has_sparse_grad") and not (options.get("weight_decay") or options.get("fused")):
        _split(optimizers.adagrad, original, args, **options)
    else:
        original(*args, **options)


def sparse_adam(original: Callable[..., None], *args: Any, **options: Any) -> None:
    if len(args) == 5:
        _split(optimizers.adam, original, args, **options)
    else:
        original(*args, **options)


def sgd(original: Callable[..., None], *args: Any, **options: Any) -> None:
    """Momentum moves every row that has ever had a gradient, so with momentum the step is the dense one."""
    has_momentum = len(args) == 3 and options.get("has_sparse_grad") and options.get("momentum")
    if not has_momentum or options.get("weight_decay") or options.get("fused") or torch.compiler.is_compiling():
        original(*args, **options)
        return
    params, grads, buffers = args[0], list(args[1]), list(args[2])
    ours = [index for index, grad in enumerate(grads) if optimizers.is_by_rows(params[index], grad)]
    for index in ours:
        grads[index], buffers[index] = grads[index].to_dense(), optimizers.as_dense(buffers[index])
    original(params, grads, buffers, **options | {"has_sparse_grad": any(grad.is_sparse for grad in grads)})
    for index in ours:
        buffers[index] = optimizers.as_kept(buffers[index], args[2][index])
    args[2][:] = buffers

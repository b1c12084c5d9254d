"""Adam, AdamW and SGD as one fused op for each group of parameters, when the user chose no form.

The host's part in such a step is small: it passes the hyperparameters as they are, and counts the step. `predict` gives
that part without running the optimizer, for a captured step.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from lazyxla import _torch_private

Options = Mapping[str, Any]
#: For each group of an optimizer, the indices of the parameters that have a gradient.
Members = tuple[tuple[int, ...], ...]

KINDS = (Adam, AdamW, SGD)

_OTHER_FORMS = ("foreach", "fused", "grad_scale", "found_inf")
_OTHER_FEATURES = ("capturable", "differentiable", "has_complex")
_FLAGS = ("amsgrad", "maximize", "nesterov", "decoupled_weight_decay")
#: In the order of the ops' schemas, and so of the numbers in the graph.
_ADAM_NUMBERS = ("lr", "beta1", "beta2", "weight_decay", "eps")
_SGD_NUMBERS = ("weight_decay", "momentum", "lr", "dampening")
#: With a Python number, the CPU would make a tensor of it for each count.
_ONE = torch.ones((), device="cpu")
_MOST_SHARED_COUNTS = 2
_PLAIN_TYPES = {torch.nn.Parameter, Tensor}


def _is_default_form(options: Options, numbers: Sequence[str]) -> bool:
    return (
        all(options.get(name) is None for name in _OTHER_FORMS)
        and not any(map(options.get, _OTHER_FEATURES))
        and not any(isinstance(options[name], Tensor) for name in numbers)
    )


def _can_fuse(params: Sequence[Tensor], *operands: Iterable[Tensor | None]) -> bool:
    """The fused op rounds narrow floats less often than the CPU's default does, so those keep the foreach form.

    Its other operands, such as the gradients, must be dense and have the parameters' dtype. The CPU's default promotes.
    """
    return (
        bool(params)
        and params[0].device.type == "xla"
        and not torch.compiler.is_compiling()
        and len(set(map(id, params))) == len(params)  # A parameter listed twice takes two steps, with two counts.
        and _PLAIN_TYPES.issuperset(map(type, params))
        and {(p.dtype, p.is_cpu) for p in params} in ({(torch.float32, False)}, {(torch.float64, False)})
        and {(x.dtype, x.layout) for each in operands for x in each if x is not None}
        <= {(params[0].dtype, torch.strided)}
    )


def _share_counts(taken: list[float]) -> tuple[list[float], list[int]]:
    """The counts that enter the graph, and for each parameter the index of its own among them.

    Equal counts share one input, which is quicker to record. But the graph then shows which counts are equal, and that
    keeps changing if parameters miss steps at random, as a mixture's experts do. So counts of many values share none.
    """
    order = {n: index for index, n in enumerate(dict.fromkeys(taken))}
    if len(order) > _MOST_SHARED_COUNTS:
        return taken, list(range(len(taken)))
    return list(order), list(map(order.__getitem__, taken))


def advance(counts: Sequence[Tensor]) -> None:
    if counts:
        torch._foreach_add_(list(counts), _ONE, alpha=1)


def adam(args: Sequence[Any], options: Options) -> bool:
    """Takes the step of `torch.optim.adam.adam` if it can, and says whether it did. The counts stay on the CPU."""
    if len(args) != 6 or not (_can_fuse(args[0], args[1]) and _is_default_form(options, _ADAM_NUMBERS)):
        return False
    *tensors, counts = args
    shared, places = _share_counts(list(map(Tensor.item, counts)))
    next_steps = [torch.full((), n + 1.0, dtype=torch.float64, device="xla") for n in shared]
    op = torch.ops.aten._fused_adamw_ if options.get("decoupled_weight_decay") else torch.ops.aten._fused_adam_
    numbers = {name: float(options[name]) for name in _ADAM_NUMBERS}
    flags = {name: options[name] for name in ("amsgrad", "maximize")}
    op.default(*tensors, [next_steps[place] for place in places], **numbers, **flags)
    advance(counts)
    torch.autograd.graph.increment_version(tensors[0])
    return True


def sgd(args: Sequence[Any], options: Options) -> bool:
    """Takes the step of `torch.optim.sgd.sgd` if it can, and says whether it did."""
    if len(args) != 3 or not (_can_fuse(*args) and _is_default_form(options, _SGD_NUMBERS)):
        return False
    if torch.is_grad_enabled():  # The only sign here of `differentiable=True`. The fused op has no gradient.
        return False
    params, grads, buffers = args
    numbers = {name: float(options[name]) for name in _SGD_NUMBERS}
    velocities = buffers if numbers["momentum"] else []
    if missing := sum(velocity is None for velocity in velocities):
        if missing < len(params):
            return False
        # A first step copies the gradient. Adding it in full to zeros gives the graph of the later steps.
        velocities[:], numbers["dampening"] = map(torch.zeros_like, grads), 0.0
    flags = {name: options[name] for name in ("nesterov", "maximize")}
    torch.ops.aten._fused_sgd_.default(params, grads, velocities, **numbers, **flags, is_first_step=False)
    torch.autograd.graph.increment_version([*params, *velocities])
    return True


class Prediction(NamedTuple):
    """What the host will do in an optimizer's next step."""

    #: Steps with equal forms, on the same tensors, record the same graph.
    form: Hashable
    #: The Python numbers of that graph, in the order of their recording.
    numbers: list[float]
    #: What the step must `advance`, and their values before it.
    counts: list[Tensor]
    steps_taken: list[float]


def members_of(optimizer: Optimizer) -> Members | None:
    """The parameters that a step would now update, or None if they do not suit the fused form."""
    members = []
    for group in optimizer.param_groups:
        chosen = {index: p for index, p in enumerate(group["params"]) if p.grad is not None}
        params = list(chosen.values())
        velocities = [optimizer.state.get(p, {}).get("momentum_buffer") for p in params if type(optimizer) is SGD]
        if params and not _can_fuse(params, [p.grad for p in params], velocities):
            return None
        members.append(tuple(chosen))
    return tuple(members)


def predict(optimizer: Optimizer, members: Members) -> Prediction | None:
    """None if the step would do anything beside its fused ops, such as making its state or calling a hook."""
    if type(optimizer) not in KINDS or _torch_private.has_step_hooks(optimizer) or "found_inf" in vars(optimizer):
        return None
    forms, numbers, all_counts, all_taken = [], [], [], []
    for group, indices in zip(optimizer.param_groups, members):
        if not indices:
            continue
        is_sgd = type(optimizer) is SGD
        options = group if is_sgd else group | dict(zip(("beta1", "beta2"), group["betas"]))
        names = _SGD_NUMBERS if is_sgd else _ADAM_NUMBERS
        if not _is_default_form(options, names):
            return None
        needed = "step" if not is_sgd else "momentum_buffer" if group["momentum"] else None
        params = map(group["params"].__getitem__, indices if needed else ())
        kept: list[Any] = [state and state.get(needed) for state in map(optimizer.state.get, params)]
        if not all(type(each) is Tensor and (is_sgd or each.is_cpu) for each in kept):
            return None
        counts = [] if is_sgd else kept
        taken = list(map(Tensor.item, counts))
        shared, places = _share_counts(taken)
        forms.append((needed, *map(group.get, _FLAGS), tuple(places)))
        numbers += [*(n + 1.0 for n in shared), *(float(options[name]) for name in names)]
        all_counts += counts
        all_taken += taken
    return Prediction(tuple(forms), numbers, all_counts, all_taken)

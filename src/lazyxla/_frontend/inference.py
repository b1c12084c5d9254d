"""Asks PyTorch what a call returns or raises, on tensors that only stand in for the real ones.

The CPU's kernel is the specification, so it is the one asked: the meta kernels accept dtypes that it
refuses, and give other strides. Only calls too large to run go to the meta kernels instead.
"""

import math
import re
from collections.abc import Callable

import torch

from lazyxla import _torch_private
from lazyxla._frontend import aliasing, host
from lazyxla._frontend.layout import Layout, Layouts, contiguous, layout_of
from lazyxla._ir.nested import flatten
from lazyxla._lowering import schemas
from lazyxla._lowering.registry import LOWERINGS
from lazyxla._torch_private import OpOverload, tree_leaves, tree_map_only

#: A call whose inputs, and whose results, have at most this many elements is run on the CPU.
MAX_ELEMENTS_TO_RUN = 1 << 23

_FUSED_OPTIMIZERS = ("aten::_fused_adam", "aten::_fused_sgd", "aten::_fused_adagrad")

_ABOUT_DTYPES = re.compile(
    r"dtype|scalar type|not implemented for|type \(|can't be cast|tensors? of type|without overflow", re.I
)


def infer(op: OpOverload, bound: dict[str, object], may_run: bool = True) -> tuple[Layouts, ...]:
    """The layouts of what the op returns, an entry for each return. `bound` has a layout for each tensor.

    Unless the op `may_run`, only its meta kernel is asked.
    """
    if op.name().startswith(_FUSED_OPTIMIZERS):
        bound = _for_fused_optimizer(op, bound)
    with _torch_private.plain_dispatch():
        results = _results(op, bound) if may_run else _call(op, bound, "meta", Layout.on_meta)
    for tensor in tree_leaves(results):
        if isinstance(tensor, torch.Tensor):
            host.refuse_unless_strided(tensor)
    count = len(_torch_private.schema(op).returns)
    entries = (results,) if count == 1 else results or ()
    return tuple(tree_map_only(torch.Tensor, layout_of, entries))


def _for_fused_optimizer(op: OpOverload, bound: dict[str, object]) -> dict[str, object]:
    """The CPU's kernels take every tensor to be as long as its parameter, and would write past the end of another."""
    lists = {name: value for name, value in bound.items() if type(value) is list and name != "state_steps"}
    for name, layouts in lists.items():
        for index, (layout, parameter) in enumerate(zip(layouts, lists["self"])):
            if layout.shape != parameter.shape:
                raise RuntimeError(
                    f"{op.name()}: {name}[{index}] has shape {list(layout.shape)}, but its parameter has shape "
                    f"{list(parameter.shape)}. Was the optimizer's state loaded from another model?"
                )
            if layout.overlaps_itself and name != "grads":
                raise aliasing.overlap_error()
    return {**bound, **tree_map_only(Layout, lambda layout: contiguous(layout.shape, layout.dtype), lists)}


def _results(op: OpOverload, bound: dict[str, object]) -> object:
    on_cpu = schemas.with_generator(op) if torch.Tag.nondeterministic_seeded in op.tags else op
    layouts = [value for value in flatten(list(bound.values())) if isinstance(value, Layout)]
    if on_cpu and sum(max(layout.numel, layout.extent) for layout in layouts) <= MAX_ELEMENTS_TO_RUN:
        try:
            estimate = tree_leaves(_call(op, bound, "meta", Layout.on_meta))
        except Exception:
            estimate = []  # The CPU will raise its own error, or has a kernel where meta has none.
        if sum(tensor.numel() for tensor in estimate if isinstance(tensor, torch.Tensor)) <= MAX_ELEMENTS_TO_RUN:
            return _run_on_cpu(on_cpu, bound)
    in_small = _check_in_small(on_cpu, bound) if on_cpu else None
    try:
        return _with_dtypes_of(in_small, _without_running(op, bound))
    except Exception:
        if on_cpu is None:
            raise
    # The op has no meta kernel, or one that refuses the call. The CPU has the last word, and words the error.
    return _run_on_cpu(on_cpu, bound)


def _without_running(op: OpOverload, bound: dict[str, object]) -> object:
    _call(op, bound, "meta", Layout.on_meta)  # For its error, which the fake mode would also log.
    # Meta kernels follow the CPU's conventions only if the tensors claim to be on the CPU.
    with _torch_private.fake_mode():
        return _call(op, bound, "cpu", host.empty_on_cpu)


def _with_dtypes_of(in_small: object, results: object) -> object:
    """A meta kernel can give other dtypes than the CPU's, as batch norm's does for bfloat16 with float32 weights."""
    if len(models := tree_leaves(in_small)) != len(tree_leaves(results)):
        return results
    remaining = iter(models)

    def retyped(x: object) -> object:
        model = next(remaining)
        if not (isinstance(x, torch.Tensor) and isinstance(model, torch.Tensor)) or x.dtype == model.dtype:
            return x
        return torch.empty_strided(x.shape, x.stride(), dtype=model.dtype, device="meta")

    return tree_map_only(object, retyped, results)


def _run_on_cpu(op: OpOverload, bound: dict[str, object]) -> object:
    if "check_errors" in bound:
        bound = bound | {"check_errors": False}  # The stand-ins are singular matrices.
    if any(argument.name == "generator" for argument in _torch_private.schema(op).arguments):
        bound = bound | {"generator": torch.default_generator.clone_state()}
    try:
        return _call(op, bound, "cpu", lambda layout: _filled(layout, 0))
    except Exception as error:
        # Zeros are valid indices, but not valid divisors or weights.
        try:
            return _call(op, bound, "cpu", lambda layout: _filled(layout, 1))
        except Exception:
            raise error from None


def _check_in_small(op: OpOverload, bound: dict[str, object]) -> object:
    """The results of a small version of a large call, or None. Raises the errors that its size cannot have caused."""
    layouts = [value for value in flatten(list(bound.values())) if isinstance(value, Layout)]
    if any(layout.overlaps_itself for layout in _written(op, bound)):
        raise aliasing.overlap_error()
    sizes = {size for layout in layouts for size in layout.shape}

    def shrink(size: int) -> int:
        return min(size, 8) if size in sizes else size

    small = tree_map_only(Layout, lambda layout: contiguous(list(map(shrink, layout.shape)), layout.dtype), bound)
    for argument in _torch_private.schema(op).arguments:
        if "int" in str(argument.type) and argument.name in small:
            small[argument.name] = tree_map_only(int, shrink, small[argument.name])
    operands = _numbers_that_are_no_sizes(op, bound)
    others = [value for name, value in small.items() if name not in operands]
    numbers = [abs(value) for value in tree_leaves(others) if type(value) in (int, float) and abs(value) > 8]
    if math.prod(numbers) > 1 << 16:
        return None  # They may be sizes.
    try:
        return _run_on_cpu(op, small)
    except Exception as error:
        with_ones = small | {name: _as_ones(small[name]) for name in operands}
        if _ABOUT_DTYPES.search(str(error)) or (operands and _is_accepted(op, with_ones)):
            raise
    return None


def _numbers_that_are_no_sizes(op: OpOverload, bound: dict[str, object]) -> list[str]:
    """The arguments that hold Python numbers to compute with, unlike the end of `arange` or the scale of an image."""
    lowering = LOWERINGS.get(op.name())
    if op.overloadpacket in (torch.ops.aten.arange, torch.ops.aten.range):
        return []
    return [
        argument.name
        for argument in _torch_private.schema(op).arguments
        if (schemas.holds_numbers(argument) or schemas.holds_tensors(argument))
        and not (lowering and argument.name in lowering.static)
        and any(isinstance(value, int | float | complex) for value in flatten([bound[argument.name]]))
    ]


def _as_ones(numbers: object) -> object:
    return tree_map_only((int, float, complex), lambda number: type(number)(1), numbers)


def _is_accepted(op: OpOverload, bound: dict[str, object]) -> bool:
    try:
        _run_on_cpu(op, bound)
    except Exception:
        return False
    return True


def _written(op: OpOverload, bound: dict[str, object]) -> list[Layout]:
    if torch.Tag.pointwise not in op.tags:
        return []
    return flatten([bound[item.name] for item in _torch_private.schema(op).arguments if schemas.is_written(item)])


def _call(op: OpOverload, bound: dict[str, object], device: str, make: Callable[[Layout], torch.Tensor]) -> object:
    unpinned = {**bound, "pin_memory": None} if "device" in bound else bound
    return schemas.call_on(device, op, tree_map_only(Layout, make, unpinned))


def _filled(layout: Layout, value: int) -> torch.Tensor:
    memory = torch.full((layout.extent,), value, dtype=layout.dtype, device="cpu")
    return memory.as_strided(layout.shape, layout.stride)

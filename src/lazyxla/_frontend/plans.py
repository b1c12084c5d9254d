"""What is worked out once for each signature of an op: its node's op, and where the results go."""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from lazyxla import _torch_private
from lazyxla._engine.engine import engine
from lazyxla._errors import LoweringWarning
from lazyxla._frontend import device_index, inference, scalars
from lazyxla._frontend.layout import Layout, Layouts, contiguous, layout_of, like
from lazyxla._ir.nested import flatten, map_to_lists, map_to_tuples
from lazyxla._ir.op import Constant, DefaultFloat, Like, Number, Op, Result, Spec
from lazyxla._lowering import schemas
from lazyxla._lowering.registry import LOWERINGS, Unsupported
from lazyxla._lowering.trace import traced_op
from lazyxla._torch_private import Argument, OpOverload, Schema

#: They say where a result lives and how it is laid out, which the lowering need not know.
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "generator")

#: Stand in for dynamic sizes, whose values a plan must not depend on.
_SYMBOLIC: dict[type, Number] = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}


@dataclass(slots=True)  # Never changed, but a frozen class is measurably slower to make.
class Plan:
    """All that recording a call needs, for every call of one op with the same layouts and constants."""

    #: None if every result is empty.
    op: Op | None
    #: The layouts of the new tensors, an entry for each, nested as the op returns them.
    new: tuple[Layouts, ...]
    #: For each argument that is written, its name and the layouts that it must have.
    writes: tuple[tuple[str, Layouts], ...]
    #: The layout of the result, if that is one new tensor with elements and nothing is written.
    single: Layout | None
    #: The results are several new tensors or Nones, and nothing is written.
    is_flat: bool = False


def make_plan(
    op: OpOverload, lowered_op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object], is_guess: bool = False
) -> Plan | None:
    """The plan for calls like this one to `op`, a form of `lowered_op`, or None if they must run on the CPU.

    `is_guess` says that the sizes are made up, and may not fit together. A lowering that fails then raises its error.
    """
    schema, lowered_schema = _torch_private.schema(op), _torch_private.schema(lowered_op)
    name = _torch_private.full_name(lowered_schema)
    lowering = LOWERINGS[name]
    actual = schemas.bind(op, args, kwargs)
    device_index.check(actual.get("device"))
    bound = dict(zip(actual, map_to_lists(_describe, actual.values())))
    # The forms of an op may name their arguments differently.
    own_names = [argument.name for argument in schema.arguments if op is lowered_op or not argument.is_out]
    own_name = dict(zip((argument.name for argument in lowered_schema.arguments), own_names, strict=True))
    lowered_bound = {key: bound[own] for key, own in own_name.items()}
    given = {*list(bound)[: len(args)], *kwargs}

    def as_input(argument: Argument, value: Layout | Number) -> Spec | Constant:
        if isinstance(value, Layout):
            return value.spec
        # The dispatcher leaves out a default, which is therefore no input.
        return scalars.number(value).op.spec if own_name[argument.name] in given else Constant(value)

    template = argument_template(name, lowered_schema, lowered_bound, as_input=as_input, as_constant=_as_constant)

    written = schemas.written_by(op)
    # The CPU's kernels for gradients trust autograd with their sizes, and would read past the end of a wrong one.
    may_run = not (is_guess and "_backward" in name)
    results = () if lowering.traced_shapes and op is lowered_op else inference.infer(op, bound, may_run)
    if op is lowered_op:
        new = tuple(result for result, returned in zip(results, schema.returns) if returned.alias_info is None)
        targets = computed = tuple(bound[key] for key in written)
    else:
        new = ()
        targets = results if len(results) == len(written) else tuple(bound[key] for key in written)
        computed = inference.infer(lowered_op, lowered_bound)
        if lowering.mutates or not _can_stand_in(computed, targets, lowered_op):
            return None

    new = map_to_tuples(lambda layout: layout if layout.is_dense else like(layout, layout.dtype), new)
    outs = map_to_tuples(lambda layout: layout.spec, (*new, *computed))
    if (specs := flatten(outs)) and not any(spec.nbytes for spec in specs) and not lowering.traced_shapes:
        return Plan(None, new, tuple(zip(written, targets)), None)

    if (node_op := _traced(name, template, outs, is_guess)) is None:
        return None
    if lowering.traced_shapes and op is lowered_op:
        count = sum(returned.alias_info is None for returned in schema.returns)
        new = map_to_tuples(lambda spec: contiguous(spec.shape, spec.dtype), node_op.outs[:count])
    kept = _where_given((*new, *targets), node_op.outs)
    new, targets = kept[: len(new)], kept[len(new) :]
    is_single = not written and len(new) == 1 and isinstance(new[0], Layout)
    is_flat = not written and len(new) == len(schema.returns) > 1 and tuple not in map(type, new)
    return Plan(node_op, new, tuple(zip(written, targets)), new[0] if is_single else None, is_flat)


def _traced(name: str, template: tuple[object, ...], outs: tuple[Result, ...], is_guess: bool) -> Op | None:
    """The node's op, or None if the lowering declines or fails."""
    options = engine.options()
    try:
        return traced_op(name, template, outs, options)
    except Unsupported:
        return None
    except Exception as error:
        if is_guess:
            raise
        message = f"{name} runs on the CPU because its lowering failed: {type(error).__name__}: {error}"
        warning = LoweringWarning(message)
        warning.__cause__ = error
        warnings.warn(warning, stacklevel=2)
        return None


def _can_stand_in(computed: tuple[Layouts, ...], targets: tuple[Layouts, ...], functional: OpOverload) -> bool:
    """Whether the functional op's results, cast, are what the in-place or `out=` form writes."""
    casts_last = torch.Tag.pointwise in functional.tags or "_foreach_" in functional.name()
    ours, theirs = flatten(computed), flatten(targets)
    return len(ours) == len(theirs) and all(
        a.shape == b.shape and (casts_last or a.dtype == b.dtype) for a, b in zip(ours, theirs)
    )


def _where_given(layouts: Any, outs: Any) -> Any:
    """`layouts`, with None wherever the lowering gave no result."""
    if outs is None or layouts is None:
        return None
    return layouts if isinstance(outs, Spec) else tuple(map(_where_given, layouts, outs))


def _describe(value: object) -> object:
    return layout_of(value) if isinstance(value, torch.Tensor) else _SYMBOLIC.get(type(value), value)


def is_input(argument: Argument, name: str) -> bool:
    """Whether the values of this argument are inputs of the node, rather than part of its op."""
    lowering = LOWERINGS[name]
    if argument.name in (*lowering.static, *lowering.like):
        return False
    return schemas.holds_tensors(argument) or schemas.holds_numbers(argument) or argument.name in lowering.checked


def _as_constant(argument: Argument, value: object) -> object:
    return Like(value.spec) if isinstance(value, Layout) else value


def argument_template(
    name: str,
    schema: Schema,
    bound: Mapping[str, object],
    *,
    as_input: Callable[[Argument, Any], Spec | Constant],
    as_constant: Callable[[Argument, object], object],
) -> tuple[object, ...]:
    """The `Op.args` of a call to the lowering `name`, for the device and for an export alike.

    Each tensor or number in `bound` is described by `as_input` if it is an input of the op, and else by `as_constant`.
    """
    template: tuple[object, ...] = ()
    for argument in schema.arguments:
        describe = as_input if is_input(argument, name) else as_constant
        value = None if argument.name in _PLACEMENT else bound[argument.name]
        template += map_to_tuples(functools.partial(describe, argument), [value])
    if LOWERINGS[name].random:
        template += (scalars.SEED.spec,)
    # The default dtype matters since an integer tensor is compared with a Python float in it.
    dtype = torch.get_default_dtype()
    return template if dtype == torch.float32 else (*template, DefaultFloat(dtype))

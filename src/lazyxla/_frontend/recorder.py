"""The kernel of every op that has a lowering. This is the hot path: a table lookup and a node for each call."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, get_default_dtype

from lazyxla import _torch_private
from lazyxla._diagnostics.registry import counters
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._frontend import aliasing, callers, fallback, kernel_table, lists, long_lists, rng, scalars, storage
from lazyxla._frontend.layout import Layout, Layouts, Symbolic, layout_of
from lazyxla._frontend.op_modes import under_modes
from lazyxla._frontend.op_rules import DEVICE_KEY, rule_of
from lazyxla._frontend.planner import Planner
from lazyxla._frontend.plans import Plan, is_input
from lazyxla._frontend.siblings import Numbers, Sizes
from lazyxla._frontend.size_rules import declaration_of
from lazyxla._frontend.sizes import dispatch
from lazyxla._frontend.storage import PLAIN_TYPES, new_tensor, read
from lazyxla._lowering import schemas
from lazyxla._lowering.registry import LOWERINGS
from lazyxla._torch_private import Argument, OpOverload

#: Adds one argument to the signature of a call, and to the inputs of its node.
Scanner = Callable[[Any, list[object], list[Node]], None]


def _input_scanner(numbers: scalars.Table, by_value: bool) -> Scanner:
    def scan(value: Any, key: list[object], inputs: list[Node]) -> None:
        if type(value) in numbers:
            node = scalars.number(value, numbers)
            key += node.op, value if by_value else scalars.range_of(value)
            inputs.append(node)
        elif value is None:
            key.append(None)
        elif isinstance(value, Tensor):
            layout, node = read(value)
            key.append(layout)
            inputs.append(node)
        elif type(value) is list:
            key.append(len(value))
            if len(value) >= long_lists.SHORTEST and (whole := long_lists.read(value)):
                key += whole.layouts
                inputs += whole.nodes
                return
            last = None
            for item in value:
                if type(item) in PLAIN_TYPES:
                    if item is not last:  # An optimizer gives one step count for all its parameters.
                        last, (layout, node) = item, read(item)
                    key.append(layout)
                    inputs.append(node)
                else:
                    scan(item, key, inputs)
        else:  # A dynamic size, which is a value in the graph.
            key.append(type(value))
            inputs.append(value.node.graph_value())
            if by_value:
                raise Symbolic

    return scan


_scan_input = _input_scanner(scalars.ARGUMENT, by_value=False)
_scan_checked = _input_scanner(scalars.INDEX, by_value=True)
_scan_specialized = _input_scanner(scalars.EXPONENT, by_value=False)
_scan_checked_and_specialized = _input_scanner(scalars.EXPONENT, by_value=True)


def _scan_layout(value: object, key: list[object], inputs: list[Node]) -> None:
    if type(value) is list:
        key.append(len(value))
        for item in value:
            _scan_layout(item, key, inputs)
    elif isinstance(value, Tensor):
        key.append(layout_of(value) if value.is_cpu and value.dim() == 0 else storage.locate(value)[2])
    else:
        key.append(value)


def _scan_constant(value: object, key: list[object], inputs: list[Node]) -> None:
    key.append(tuple(value) if type(value) is list else value)


def _scan_static_number(value: object, key: list[object], inputs: list[Node]) -> None:
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        raise Symbolic
    key.append(repr(value))


def _scan_nothing(value: object, key: list[object], inputs: list[Node]) -> None:
    pass


def _scan_sizes(value: Any, key: list[object], inputs: list[Node]) -> None:
    key.append(None if value is None else Sizes(value if type(value) is list else (value,)))


def _scan_numbers(value: Any, key: list[object], inputs: list[Node]) -> None:
    key.append(None if value is None else Numbers(value if type(value) is list else (value,)))


def _scan_checked_number(value: Any, key: list[object], inputs: list[Node]) -> None:
    _scan_checked(value, key, inputs)
    if type(value) is int or type(value) is float:
        key[-1:] = scalars.range_of(value), Numbers((value,))


def _scanner(argument: Argument, name: str) -> Scanner:
    lowering, declaration = LOWERINGS[name], declaration_of(name)
    if argument.name == "generator":
        return _scan_nothing
    if declaration and argument.name in declaration.sizes:
        return _scan_sizes
    if declaration and argument.name in declaration.numbers:
        return _scan_checked_number if argument.name in lowering.checked else _scan_numbers
    if not is_input(argument, name):
        if argument.name in lowering.like:
            return _scan_layout
        return _scan_static_number if argument.name in lowering.static else _scan_constant
    if argument.name in lowering.specialized:
        return _scan_checked_and_specialized if argument.name in lowering.checked else _scan_specialized
    return _scan_checked if argument.name in lowering.checked else _scan_input


class Recorder:
    """Records calls to `op`, which is the op that has the lowering `name` or an in-place or `out=` form of it."""

    def __init__(self, op: OpOverload, name: str) -> None:
        self.op, self.lowered_op = op, _torch_private.find_op(name)
        schema = _torch_private.schema(op)
        lowered_arguments = _torch_private.schema(self.lowered_op).arguments
        self.names = [argument.name for argument in schema.arguments]
        self.scanners = [_scanner(argument, name) for argument in lowered_arguments]
        self.scanners += [_scan_layout] * (len(self.names) - len(lowered_arguments))
        self.scanners_by_name = dict(zip(self.names, self.scanners))
        # The dispatcher leaves out an argument that equals its default, and a float that passes through its
        # default must not change the graph.
        self.float_defaults = {
            own.name: own.default_value
            for own, argument in zip(schema.arguments, lowered_arguments)
            if type(own.default_value) is float and is_input(argument, name)
        }
        self.is_random = LOWERINGS[name].random
        #: The arguments of which only the layout matters.
        self.unread = LOWERINGS[name].like
        self.is_pointwise = torch.Tag.pointwise in self.lowered_op.tags
        #: For each return, the name of the argument that it is, or None for a new tensor.
        aliases = {
            min(item.alias_info.before_set, default=""): item.name for item in schema.arguments if item.alias_info
        }
        self.returns = [item.alias_info and aliases[min(item.alias_info.before_set)] for item in schema.returns]
        self.counter = f"xla::{schema.name.removeprefix('aten::')}"
        self.planner = Planner(op, self.lowered_op)
        self.plans = self.planner.plans
        #: What a kernel calls.
        self.call = self.record
        if lists.is_written_in_place(op):
            self.call = functools.partial(lists.write_in_order, op, self._record_under_lock)
        elif schemas.written_by(op):
            self.call = self._record_under_lock
        if schema.name.startswith("aten::_foreach_"):
            self.call = functools.partial(lists.on_any_device, op, self.call)

    def _record_under_lock(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """No other thread, and no signal handler, may come between a write and its read of the earlier value."""
        with engine.lock:
            return self.record(args, kwargs)

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Finds the plan for the call's signature, records its node, and returns the tensors that the op returns."""
        if self.float_defaults:
            args, kwargs = self._with_float_defaults(args, kwargs)
        key: list[object] = [get_default_dtype()]
        inputs: list[Node] = []
        for position, value in enumerate(args):  # Measurably quicker than a `zip` with the scanners.
            scan = self.scanners[position]
            if scan is _scan_input and type(value) in PLAIN_TYPES:  # The usual case, inlined.
                layout, node = read(value)
                key.append(layout)
                inputs.append(node)
            else:
                scan(value, key, inputs)
        if kwargs:
            device = kwargs.get("device")
            if device is not None and device.type != "xla":
                return _torch_private.kernel_at(self.op, "CPU")(*args, **kwargs)
            for name, value in kwargs.items():
                key.append(name)
                self.scanners_by_name[name](value, key, inputs)
        signature = tuple(key)
        try:
            plan = self.plans.get(signature)
        except TypeError:  # A SymInt has no hash.
            raise Symbolic from None
        if plan is None and (plan := self.planner.find(signature, args, kwargs)) is None:
            inputs.clear()
            return fallback.run_on_cpu(self.op, *args, **kwargs)

        counters[self.counter] += 1
        if self.is_random:
            named: dict[str, Any] = dict(zip(self.names, args), **kwargs)
            if rng.is_on_host(generator := named.get("generator")):
                inputs.clear()
                return fallback.draw_on_cpu(self.op, self.unread, args, kwargs)
            inputs.append(Node(scalars.SEED, (), rng.draw(generator)))
        op = plan.op
        if op is not None and plan.single is not None:
            return new_tensor(plan.single, engine.record(op, inputs))
        if op is not None and plan.is_flat:
            nodes = iter(engine.record_all(op, inputs))
            return tuple([new_tensor(entry, next(nodes)) if type(entry) is Layout else None for entry in plan.new])
        return self._record_general(plan, inputs, args, kwargs)

    def _record_general(
        self, plan: Plan, inputs: list[Node], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        named: dict[str, Any] = dict(zip(self.names, args), **kwargs) if plan.writes else {}
        if self.is_pointwise:
            for name, _ in plan.writes:
                aliasing.check_overlap(named[name], args)
        nodes = iter(engine.record_all(plan.op, inputs) if plan.op else ())
        new = iter([_wrap(entry, nodes) for entry in plan.new])
        writes_state = bool(plan.writes) and callers.is_in_module_or_optimizer()
        for name, entry in plan.writes:
            _store(named.get(name), entry, nodes, writes_state)
        results = [named[name] if name else next(new) for name in self.returns]
        return results[0] if len(results) == 1 else tuple(results) or None

    def _with_float_defaults(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        named = self.float_defaults | kwargs
        return args, {name: named[name] for name in self.names[len(args) :] if name in named}


def recording_kernel(name: str, lowered_name: str) -> Callable[..., Any]:
    """The kernel for the op `name`, a form of the op that has the lowering."""
    recorder: Recorder | None = None  # Made at the first call, since most ops are never called.
    active_modes = engine.modes.active
    rule_of(name).recorded_as = lowered_name

    def kernel(*args: Any, **kwargs: Any) -> Any:
        nonlocal recorder
        if recorder is None:
            recorder = Recorder(_torch_private.find_op(name), lowered_name)
        try:
            if active_modes:
                return under_modes(recorder.op, args, kwargs, functools.partial(recorder.call, args, kwargs))
            return recorder.call(args, kwargs)
        except Symbolic:
            pass
        return dispatch.run(recorder.op, args, kwargs)

    return kernel


def declare_recording_kernels(name: str) -> list[str]:
    """Makes the device record the op of this lowering, and its in-place and `out=` forms. Returns their names."""
    if not _torch_private.is_op(name):
        return []  # One of the engine's own, or an op that this version of PyTorch lacks.
    if DEVICE_KEY not in rule_of(name).kernels and schemas.decomposes_above_autograd(name):
        raise ValueError(f"{name} is CompositeImplicit, and a lowering would cost it its gradient")
    derived = schemas.other_forms(_torch_private.schema(_torch_private.find_op(name)))
    forms = [name, *(form for form in derived if form not in LOWERINGS)]
    forms = [x for x in forms if DEVICE_KEY not in rule_of(x).kernels and not schemas.decomposes_above_autograd(x)]
    for form in forms:
        kernel_table.declare(form, recording_kernel(form, name))
    return forms


def _wrap(entry: Layouts, nodes: Iterator[Node]) -> object:
    if isinstance(entry, Layout):
        return new_tensor(entry, next(nodes, None))
    return None if entry is None else [_wrap(item, nodes) for item in entry]


def _store(target: Any, entry: Layouts, nodes: Iterator[Node], writes_state: bool) -> None:
    if isinstance(entry, Layout):
        if target.shape != entry.shape:
            aliasing.restride(target, entry)
        if (node := next(nodes, None)) is not None:
            storage.write_result(target, node, entry, writes_state)
    elif entry is not None:
        # The tensors of a list are never resized.
        for item, layout in zip(target, entry):
            if isinstance(layout, Layout) and (node := next(nodes, None)) is not None:
                storage.write_result(item, node, layout, writes_state)

"""Turns an `ExportedProgram` into a function that `jax.export` has lowered."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument

from lazyxla import _torch_private
from lazyxla._backend import platform
from lazyxla._errors import ExportError
from lazyxla._export import view_copies
from lazyxla._export.dims import Dims, symbolic_sizes, unproven_bound
from lazyxla._export.interpreter import Interpreter, Refused, lowering_name, options_for
from lazyxla._export.lowerings import EXPORT_LOWERINGS, Rows
from lazyxla._export.module import Input, Interface, Output, StableHLOModule, outline_of
from lazyxla._frontend.kernels import linalg
from lazyxla._lowering.registry import LOWERINGS, Unsupported
from lazyxla._lowering.trace import abstract, jax_scope
from lazyxla._torch_private import OpOverload

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
#: The device's own decompositions, of ops that PyTorch has none for.
_REWRITES: dict[str, Callable[..., object]] = {
    "aten::_linalg_det": linalg.det,
    "aten::_linalg_slogdet": linalg.slogdet,
    "aten::cholesky": linalg.cholesky,
}


def to_stablehlo(program: ExportedProgram, platforms: Sequence[str] | None = None) -> StableHLOModule:
    """The program as StableHLO, with its dynamic dimensions. Raises `ExportError` for an op that has no lowering.

    Args:
        platforms: some of "cpu", "cuda" and "tpu", which need not be present. By default, this process's.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"Expected the result of torch.export.export, but got {type(program).__name__}")
    names = [name.lower() for name in platforms or [platform.name()]]
    if not set(names) <= {"cpu", "cuda", "tpu"}:
        raise ValueError(f"The platforms are cpu, cuda and tpu, but got {platforms}")
    available: dict[Any, Callable[..., object]] = torch.export.default_decompositions().materialize()
    available |= {_torch_private.find_op(name): rule for name, rule in _REWRITES.items() if _torch_private.is_op(name)}
    available |= view_copies.decompositions()
    table = {op: rule for op, rule in available.items() if not _is_lowered(op)}
    decomposed, bounds, earlier = _decomposed(program, table, ""), list[str](), ""
    while True:  # Each refusal adds a bound on the sizes or a decomposition, or is final.
        try:
            return _convert(decomposed, names, bounds)
        except Refused as refusal:
            bound, cause = unproven_bound(str(refusal)), refusal.__cause__
            # A lowering may need fixed sizes, where the ops that PyTorch would write it in do not.
            rule = available.get(refusal.op) or _torch_private.decomposition_of(refusal.op)
            if bound and bound not in bounds:
                bounds.append(bound)
            elif rule and refusal.op not in table and not isinstance(cause, Unsupported):
                table[refusal.op] = rule
                earlier += f"\nAn op was decomposed because {refusal}"
                decomposed = _decomposed(program, table, earlier)
            else:
                raise ExportError(f"{refusal}{earlier}") from cause


def _decomposed(program: ExportedProgram, table: dict[Any, Callable[..., object]], why: str) -> ExportedProgram:
    dynamic = len(symbolic_sizes(_fake_inputs(program)))
    try:
        decomposed: ExportedProgram = program.run_decompositions(table)
    except Exception as error:
        raise ExportError(f"PyTorch could not decompose the program: {error}{why}") from error
    if len(symbolic_sizes(_fake_inputs(decomposed))) < dynamic:
        raise ExportError(f"PyTorch fixed a dynamic dimension when it decomposed the program{why}")
    return decomposed


def _fake_inputs(program: ExportedProgram) -> list[object]:
    return [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]


def _is_lowered(op: OpOverload) -> bool:
    """Whether the op is better kept whole than decomposed."""
    name = lowering_name(op)
    if name is None or LOWERINGS[name].mutates or _torch_private.has_kernel(op.name(), "CompositeImplicitAutograd"):
        return op.name() in EXPORT_LOWERINGS
    return True


def _is_random(module: torch.nn.Module) -> bool:
    graphs = [part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    ops = {node.target for graph in graphs for node in graph.nodes if isinstance(node.target, OpOverload)}
    return any(LOWERINGS[name].random for name in map(lowering_name, ops) if name)


def _describe_input(spec: InputSpec, fake: object) -> Input:
    if spec.kind in _WEIGHTS:
        return Input(weight=str(spec.target))
    if spec.kind is not InputKind.USER_INPUT or isinstance(fake, torch.SymInt):
        raise ExportError(f"The input {spec.arg.name} cannot be exported: pass it as a tensor or in a tensor's shape")
    return Input(name=spec.arg.name) if isinstance(fake, torch.Tensor) else Input(name=spec.arg.name, fixed=fake)


def _describe_output(spec: OutputSpec, value: Any) -> tuple[Output, Iterable[jax.Array]]:
    """The output's entry in the interface, and the arrays that the function gives for it."""
    entry = Output() if spec.kind is OutputKind.USER_OUTPUT else Output(writes=str(spec.target))
    if value is None or type(value) in (bool, int, float, str):
        return entry | Output(fixed=value), []
    if isinstance(value, Rows):
        return entry | Output(rows=True), value
    return entry | Output(number=not isinstance(spec.arg, TensorArgument)), [jnp.asarray(value)]


def _convert(program: ExportedProgram, platforms: list[str], bounds: list[str]) -> StableHLOModule:
    """One attempt at the export. Raises `Refused`."""
    signature, fakes = program.graph_signature, _fake_inputs(program)
    dims = Dims(program.range_constraints, fakes, bounds)
    # A token only orders effects, and needs no value.
    inputs = {at: spec for at, spec in enumerate(signature.input_specs) if spec.kind is not InputKind.TOKEN}
    interface = Interface(_is_random(program.graph_module), [_describe_input(inputs[at], fakes[at]) for at in inputs])
    shapes = {at: abstract(dims.spec(fake)) for at in inputs if isinstance(fake := fakes[at], torch.Tensor)}
    seed = [jax.ShapeDtypeStruct((), jnp.int64)] if interface.is_random else []

    def forward(*arrays: jax.Array) -> list[jax.Array]:
        array_at = dict(zip(shapes, arrays))
        # The forms that suit only XLA:CPU are left out of a program that others may compile.
        interpreter = Interpreter(dims, "tpu" if "tpu" in platforms else "cuda", arrays[-1] if seed else None)
        values = interpreter.run(program.graph_module, [array_at.get(at, fake) for at, fake in enumerate(fakes)])
        results: list[jax.Array] = []
        for spec, value in zip(signature.output_specs, values):
            if spec.kind is not OutputKind.TOKEN:
                entry, own_arrays = _describe_output(spec, value)
                interface.outputs.append(entry)
                results += own_arrays
        for assumed, holds in dims.assumptions():
            interpreter.check(jnp.logical_not(holds), ValueError, f"The program was exported for sizes with {assumed}")
        interface.checks = interpreter.checks
        return [*results, interpreter.status] if interpreter.checks else results

    with jax_scope(options_for("any")):
        try:
            exported = jax.export.export(jax.jit(forward, keep_unused=True), platforms=platforms)(
                *shapes.values(), *seed
            )
        except (ValueError, NotImplementedError, TypeError, jax.errors.InconclusiveDimensionOperation) as error:
            raise Refused("The program", f"JAX could not lower it for {', '.join(platforms)}: {error}") from error
    interface.arguments, interface.results = map(outline_of, (program.call_spec.in_spec, program.call_spec.out_spec))
    stored = {**program.state_dict, **program.constants}
    names = [entry["weight"] for entry in interface.inputs if "weight" in entry]
    weights = {name: stored[name].detach().to("cpu", copy=True) for name in names}
    return StableHLOModule(exported, interface, weights, program.call_spec.out_spec)

"""Turns an `ExportedProgram` into a function that `jax.export` has lowered."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from lazyxla import _torch_private
from lazyxla._backend import platform
from lazyxla._errors import ExportError
from lazyxla._export.dims import Dims, symbolic_sizes, unproven_bound
from lazyxla._export.forms import FORMS
from lazyxla._export.interpreter import Interpreter, Refused, lowering_name, options_for
from lazyxla._export.masks import Rows
from lazyxla._export.module import Interface, StableHLOModule, outline
from lazyxla._frontend.kernels import linalg
from lazyxla._lowering.registry import LOWERINGS, Unsupported
from lazyxla._lowering.trace import abstract, jax_scope

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
#: The device's own decompositions, of ops that PyTorch has none for.
_REWRITES = {
    _torch_private.find_op(f"aten::{name}"): rule
    for name, rule in [("_linalg_det", linalg.det), ("_linalg_slogdet", linalg.slogdet), ("cholesky", linalg.cholesky)]
    if _torch_private.is_op(f"aten::{name}")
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
    available = torch.export.default_decompositions().materialize() | _REWRITES
    table = {op: rule for op, rule in available.items() if not _is_lowered(op)}
    decomposed, needs, earlier = _decomposed(program, table, ""), list[str](), ""
    while True:
        try:
            return _convert(decomposed, names, needs)
        except Refused as refusal:
            bound, cause = unproven_bound(str(refusal)), refusal.__cause__
            # A lowering may need fixed sizes, where the ops that PyTorch would write it in do not.
            rule = available.get(refusal.op) or _torch_private.decomposition_of(refusal.op)
            if bound and bound not in needs:
                needs.append(bound)
            elif rule and refusal.op not in table and not isinstance(cause, Unsupported):
                table[refusal.op] = rule
                earlier += f"\nAn op was decomposed because {refusal}"
                decomposed = _decomposed(program, table, earlier)
            else:
                raise ExportError(f"{refusal}{earlier}") from cause


def _decomposed(program: ExportedProgram, table: dict[Any, Any], why: str) -> ExportedProgram:
    dynamic = len(symbolic_sizes(_fakes(program)))
    try:
        decomposed = program.run_decompositions(table)
    except Exception as error:
        raise ExportError(f"PyTorch could not decompose the program: {error}{why}") from error
    if len(symbolic_sizes(_fakes(decomposed))) < dynamic:
        raise ExportError(f"PyTorch fixed a dynamic dimension when it decomposed the program{why}")
    return decomposed


def _fakes(program: ExportedProgram) -> list[Any]:
    return [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]


def _is_lowered(op: Any) -> bool:
    name = lowering_name(op)
    is_pure = name is not None and not LOWERINGS[name].mutates
    return op.name() in FORMS or (is_pure and not _torch_private.has_kernel(op.name(), "CompositeImplicitAutograd"))


def _is_random(module: torch.nn.Module) -> bool:
    graphs = [part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    ops = {
        node.target for graph in graphs for node in graph.nodes if isinstance(node.target, _torch_private.OpOverload)
    }
    return any(LOWERINGS[name].random for name in map(lowering_name, ops) if name)


def _convert(program: ExportedProgram, platforms: list[str], needs: list[str]) -> StableHLOModule:
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    fakes, interface = _fakes(program), Interface(is_random=_is_random(program.graph_module))
    dims = Dims(program.range_constraints, fakes, needs)
    are_arrays = [
        isinstance(fake, torch.Tensor) and spec.kind is not InputKind.TOKEN
        for spec, fake in zip(signature.input_specs, fakes)
    ]
    weights, shapes = {}, []
    for spec, fake in zip(signature.input_specs, fakes):
        if spec.kind is InputKind.TOKEN:
            continue
        if spec.kind in _WEIGHTS:
            weights[spec.target] = stored[spec.target].detach().to("cpu", copy=True)
            interface.inputs.append({"weight": spec.target})
        elif spec.kind is not InputKind.USER_INPUT or isinstance(fake, torch.SymInt):
            raise ExportError(
                f"The input {spec.arg.name} cannot be exported: pass it as a tensor or in a tensor's shape"
            )
        else:
            interface.inputs.append(
                {"name": spec.arg.name} | ({} if isinstance(fake, torch.Tensor) else {"fixed": fake})
            )
        shapes += [abstract(dims.spec(fake))] if isinstance(fake, torch.Tensor) else []

    def forward(*arrays: jax.Array) -> list[jax.Array]:
        remaining = iter(arrays)
        inputs = [next(remaining) if is_array else fake for fake, is_array in zip(fakes, are_arrays)]
        # The forms that suit only XLA:CPU are left out of a program that others may compile.
        interpreter = Interpreter(dims, "tpu" if "tpu" in platforms else "cuda", next(remaining, None))
        results: list[jax.Array] = []
        for spec, value in zip(signature.output_specs, interpreter.run(program.graph_module, inputs)):
            if spec.kind is OutputKind.TOKEN:
                continue
            entry: dict[str, Any] = {} if spec.kind is OutputKind.USER_OUTPUT else {"writes": spec.target}
            if value is None or type(value) in (bool, int, float, str):
                entry["fixed"] = value
            elif isinstance(value, Rows):
                entry["rows"] = True
                results += value
            else:
                entry["number"] = type(spec.arg).__name__ != "TensorArgument"
                results.append(jnp.asarray(value))
            interface.outputs.append(entry)
        for assumption, holds in dims.assumptions():
            interpreter.check(
                jnp.logical_not(holds), ValueError, f"The program was exported for sizes with {assumption}"
            )
        interface.checks = interpreter.checks
        return results + [interpreter.status] * bool(interpreter.checks)

    shapes += [jax.ShapeDtypeStruct((), jnp.int64)] * interface.is_random
    with jax_scope(options_for("any")):
        try:
            exported = jax.export.export(jax.jit(forward, keep_unused=True), platforms=platforms)(*shapes)
        except (ValueError, NotImplementedError, TypeError, jax.errors.InconclusiveDimensionOperation) as error:
            raise Refused("The program", f"JAX could not lower it for {', '.join(platforms)}: {error}") from error
    interface.arguments, interface.results = outline(program.call_spec.in_spec), outline(program.call_spec.out_spec)
    return StableHLOModule(exported, interface, weights, program.call_spec.out_spec)

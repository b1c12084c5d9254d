"""Every lowering is lowered for CUDA and for TPUs, which takes no hardware. Nothing here is compiled for them."""

import functools

import jax
import numpy as np
import pytest
import torch
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from lowering import signatures

from lazyxla import _torch_private
from lazyxla._backend import xla_flags
from lazyxla._ir.op import Spec
from lazyxla._lowering import trace
from lazyxla._lowering.handshake import AXIS
from lazyxla._lowering.options import CompileOptions
from lazyxla._lowering.registry import LOWERINGS, Unsupported
from lazyxla._lowering.trace import LoweredOp, jax_scope

#: It stands for the input of a traced function, and is replaced before that is lowered.
NEVER_LOWERED = {"xla::parameter"}
#: With the signatures here, these run on the CPU instead.
DECLINED = {
    "cuda": "",
    # XLA has no `eig` there. The rest read the bits of a float64.
    "tpu": """_dirichlet_grad _linalg_eigvals _standard_gamma_grad digamma hash_tensor linalg_eig special_airy_ai
    special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1""",
}
#: JAX calls these solvers of its CUDA plugin, but promises no other release the same, so an export refuses them.
UNSTABLE = [jax.export.DisabledSafetyCheck.custom_call(name) for name in ("cusolver_ormqr_ffi", "cuhybrid_eig_real")]
ON_A_MESH = {"xla::collective": AXIS, "xla::shard": "0"}


@pytest.fixture(scope="module")
def recorded():
    ops, errors = signatures.record()
    return [op for op in ops if op.name not in NEVER_LOWERED], errors


def lowered_for(op, platform):
    if platform != "cpu":
        return LoweredOp(op.name, op.args, op.outs, CompileOptions(platform))
    with jax_scope(CompileOptions(platform)):
        return trace.lowered(op, CompileOptions(platform))  # Recording has traced it already.


@functools.cache
def traced(op, platform):
    """The lowering with its program, or None if it declines."""
    function = lowered_for(op, platform)
    try:
        return function, function.trace()
    except Unsupported:
        return None


def export(function, inputs, platform):
    with jax_scope(CompileOptions(platform)):
        jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=UNSTABLE)(*inputs)


def test_every_lowering_has_a_signature(recorded):
    ops, errors = recorded
    ours = {name for name in LOWERINGS if name.startswith(("aten::", "xla::", "lazyxla::"))}
    ours = {name for name in ours if name.startswith("xla::") or _torch_private.is_op(name)}
    missing = ours - {op.name for op in ops} - NEVER_LOWERED
    assert not missing, "\n".join(f"{name}: {errors.get(name)!s:.150}" for name in sorted(missing))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_lowering_lowers(recorded, platform):
    ops = [op for op in recorded[0] if op.name not in ON_A_MESH]
    declined = {op.name.removeprefix("aten::") for op in ops if not traced(op, platform)}
    accepted = [traced(op, platform)[0] for op in ops if traced(op, platform)]
    # As one program, which takes far less time than one for each. It returns every result, so none is dropped.
    inputs = [lowered.inputs() for lowered in accepted]
    export(lambda *inputs: [lowered.call(*own) for lowered, own in zip(accepted, inputs)], inputs, platform)
    assert " ".join(sorted(declined)) == " ".join(DECLINED[platform].split())


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_lowerings_for_several_devices_lower(recorded, platform):
    for op in recorded[0]:
        if op.name in ON_A_MESH:
            lowered, whole = lowered_for(op, platform), PartitionSpec()
            # `call` needs an earlier trace, which these ops cannot have outside their mesh.
            function = functools.partial(lambda lowered, *inputs: lowered.call_unsettled(list(inputs), None), lowered)
            mesh = AbstractMesh((2,), (ON_A_MESH[op.name],), (AxisType.Auto,))
            if op.name == "xla::collective":
                function = jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
            export(function, [x.update(sharding=NamedSharding(mesh, whole)) for x in lowered.inputs()], platform)


@pytest.mark.parametrize(
    ("name", "dtype", "arity"),
    [("aten::mul.Tensor", torch.complex128, 2), ("aten::mm", torch.int64, 2), ("xla::convert", torch.complex128, 1)],
)
def test_a_tpu_declines_what_it_lacks(name, dtype, arity):
    spec = Spec((2, 2), dtype)
    LoweredOp(name, (spec,) * arity, (spec,), CompileOptions("cuda")).trace()
    with pytest.raises(Unsupported, match="a TPU has no"):
        LoweredOp(name, (spec,) * arity, (spec,), CompileOptions("tpu")).trace()


def test_the_forms_for_accelerators_give_the_same_values(recorded):
    generator = np.random.default_rng(0)

    def flattened(program):
        """Newer releases of JAX keep a convolution in a call of its own."""
        for step in program.eqns:
            yield from flattened(step.params["jaxpr"]) if step.primitive.name == "jit" else [step]

    def steps(op, platform):
        program = traced(op, platform)[1]
        return [(step.primitive, [value.aval for value in step.outvars]) for step in flattened(program)]

    def draw(x, with_nan):
        """Few distinct values, so that there are ties and repeated indices, and sums are exact in any order."""
        values = generator.integers(0, 2 if x.dtype.kind in "iub" else 4, x.shape) if x.shape else 1
        holes = with_nan and x.dtype.kind == "f" and generator.random(x.shape) < 0.05
        return np.where(holes, np.nan, values).astype(x.dtype)

    def program(platform):
        return jax.jit(
            lambda inputs: [traced(op, platform)[0].call(*own)[0] for op, own in zip(ops, inputs)],
            compiler_options=xla_flags.for_platform("cpu"),
        )

    ops = [op for op in recorded[0] if op.name not in ON_A_MESH and steps(op, "cpu") != steps(op, "cuda")]
    names = {op.name.removeprefix("aten::") for op in ops}
    assert names >= {"convolution", "max_pool2d_with_indices", "max.dim", "sort", "index_put", "_cdist_forward"}
    programs = program("cpu"), program("cuda")
    for with_nan in False, True:
        # Whether a NaN meets the zeros between a stride's steps is up to the kernel.
        inputs = [[draw(x, with_nan and "conv" not in op.name) for x in traced(op, "cpu")[0].inputs()] for op in ops]
        with jax_scope(CompileOptions("cpu")):
            results = [jax.tree.map(lambda x: torch.from_numpy(np.array(x)), run(inputs)) for run in programs]
        for op, ours, theirs in zip(ops, *results):
            torch.testing.assert_close(ours, theirs, equal_nan=True, msg=lambda text, op=op: f"{op.name}: {text}")

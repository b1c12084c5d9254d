"""XLA compiles for an H100, with no GPU. `make h100` installs JAX's CUDA plugin and runs these."""

import json
import re
from pathlib import Path

import jax
import pytest
import torch
from h100.cases import LIMITS
from harness import run_python
from jax.sharding import make_single_device_sharding
from lowering import signatures

from lazyxla._backend import xla_flags
from lazyxla._ir.nested import map_to_tuples
from lazyxla._ir.op import Spec
from lazyxla._lowering.options import CompileOptions
from lazyxla._lowering.trace import LoweredOp, jax_scope
from lazyxla._preview import targets

pytestmark = pytest.mark.h100

H100 = targets.TARGETS["h100"]
MIB = 1 << 20


def preview(folder, *names, options=(), **variables):
    report, script = folder / "report.json", Path(__file__).with_name("cases.py")
    done = run_python(
        "-m", "lazyxla", "preview", "--target", "h100", "--json", report, *options, script, *names, **variables
    )
    assert done.returncode == 0, done.stderr
    return json.loads(report.read_text())


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    names = [*LIMITS, "convolution"]
    # Cases that differ only in length would share a padded program.
    return dict(zip(names, preview(tmp_path_factory.mktemp("h100"), *names, LAZYXLA_AUTO_PADDING=0), strict=True))


@pytest.mark.parametrize("name", LIMITS)
def test_temporary_memory(programs, name, capsys):
    program = programs[name]
    with capsys.disabled():
        print(f"\n| {name} | {program['temp_bytes'] / MIB:,.0f} MiB | {', '.join(program['custom_calls'])} |", end=" ")
    assert program["temp_bytes"] < LIMITS[name] * MIB and not program["fallbacks"]


def test_attention_gets_cudnn(programs):
    for name in "attention", "attention, 4 key heads", "attention, length 8,192":
        assert programs[name]["custom_calls"] == {"__cudnn$fmhaSoftmax": 1, "__cudnn$fmhaSoftmaxBackward": 1}


def test_a_convolution_stays_in_bfloat16(programs):
    dtypes = re.findall(r'= \((\w+)\[.*custom_call_target="__cudnn\$conv', programs["convolution"]["hlo"])
    assert dtypes == ["bf16"] * 3 and "highest" not in programs["convolution"]["hlo"].lower()


def test_all_reduces_stay_in_bfloat16_and_never_ask_the_host(tmp_path):
    (program,) = preview(tmp_path, "all-reduces", options=["--ranks", 2])
    assert re.findall(r"(\w+)\[\d{7}\]\S* all-reduce(?:-start)?\(", program["hlo"]) == ["bf16"] * 4
    assert " conditional(" not in program["hlo"]


def test_padded_attention_keeps_its_kernel(tmp_path):
    _, padded = preview(tmp_path, "attention", "attention, length 8,192")
    assert "__cudnn$fmhaSoftmax" in padded["custom_calls"] and padded["temp_bytes"] < 1024 * MIB


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_lowering_compiles(dtype):
    def retyped(arg):
        return Spec(arg.shape, dtype) if isinstance(arg, Spec) and arg.dtype == torch.float32 else arg

    options, accepted = CompileOptions("cuda", chip=H100.chip), []
    ops = [op for op in signatures.record()[0] if op.name not in ("xla::parameter", "xla::collective", "xla::shard")]
    for op in ops:
        lowered = LoweredOp(op.name, *(map_to_tuples(retyped, part) for part in (op.args, op.outs)), options)
        try:
            lowered.trace()
        except Exception:
            if dtype == torch.float32:
                raise
            continue  # The signature is made up, and PyTorch need not have the op in this dtype.
        # PyTorch has no `eig` in bfloat16 either, but that shows only when the op is lowered.
        if dtype == torch.float32 or (lowered.args != op.args and "linalg_eig" not in op.name):
            accepted.append(lowered)
    assert len(accepted) > len(ops) // 2
    on_the_card = make_single_device_sharding(targets.devices_of(H100, 1)[0])
    flags, failures = xla_flags.for_platform("cuda") | targets.flags_without_a_card(), []

    def compile_together(group):
        """One program takes far less time than one for each op. If it fails, its halves say which op is at fault."""
        inputs = [[x.update(sharding=on_the_card) for x in lowered.inputs()] for lowered in group]
        program = jax.jit(lambda inputs: [op.call(*own) for op, own in zip(group, inputs)], out_shardings=on_the_card)
        try:
            with jax_scope(options):
                program.lower(inputs).compile(flags)
        except Exception as error:
            if len(group) == 1:
                failures.append(f"{group[0].name}: {error!s:.200}")
            else:
                compile_together(group[: len(group) // 2]), compile_together(group[len(group) // 2 :])

    for start in range(0, len(accepted), 64):
        compile_together(accepted[start : start + 64])
    assert not failures, "\n".join(failures)

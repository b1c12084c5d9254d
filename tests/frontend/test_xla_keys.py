"""Kernels that were written for PyTorch/XLA's dispatch keys."""

import itertools

import pytest
import torch
from harness import counting, run_program

_numbers = itertools.count()


@pytest.fixture
def library():
    """A namespace with `op`, whose kernel for the CPU adds 1."""
    with torch.library._scoped_library(f"keys_{next(_numbers)}", "FRAGMENT") as library:
        library.define("op(Tensor x) -> Tensor")
        library.impl("op", lambda x: x + 1, "CPU")
        yield library


def op_of(library, name="op"):
    return getattr(getattr(torch.ops, library.ns), name).default


def triple(x):
    assert x.device.type == "xla"
    return x * 3


FORMS = {
    "method": lambda library: library.impl("op", triple, "XLA"),
    "method with an overload": lambda library: library.impl(op_of(library), triple, dispatch_key="XLA"),
    "legacy decorator": lambda library: torch.library.impl(library, "op", "XLA")(triple),
    "by key": lambda library: torch.library.impl(f"{library.ns}::op", "XLA", triple, lib=library),
    "by device": lambda library: torch.library.impl(f"{library.ns}::op", "xla", triple, lib=library),
    "register_kernel": lambda library: torch.library.register_kernel(op_of(library), "xla", triple, lib=library),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_kernel_serves_device_tensors_in_the_graph(library, form):
    assert op_of(library)(torch.ones(1).to("xla")).item() == 2
    FORMS[form](library)
    with counting() as cost:
        result = op_of(library)(torch.ones(1).to("xla"))
    assert (cost.executions, cost.fallbacks) == (0, {})
    assert (result.item(), op_of(library)(torch.ones(1)).item()) == (3, 2)


def test_a_custom_op_for_the_device():
    @torch.library.custom_op("keys::custom", mutates_args=(), device_types="xla")
    def custom(x: torch.Tensor) -> torch.Tensor:
        return triple(x)

    assert custom(torch.ones(1).to("xla")).item() == 3


@pytest.mark.parametrize("general", ["CompositeExplicitAutograd", "CompositeImplicitAutograd"])
def test_a_kernel_wins_over_a_general_one_until_its_library_ends(library, general):
    library.define("general(Tensor x) -> Tensor")
    library.impl("general", lambda x: x + 1, general)
    x = torch.ones(1).to("xla")
    with torch.library._scoped_library(library.ns, "IMPL", "XLA") as extension:
        extension.impl("general", triple)
        assert op_of(library, "general")(x).item() == 3
    assert op_of(library, "general")(x).item() == 2


def test_a_kernel_may_come_before_its_ops_definition(library):
    library.impl("later", triple, "XLA")
    library.define("later(Tensor x) -> Tensor")
    assert op_of(library, "later")(torch.ones(1).to("xla")).item() == 3


@pytest.mark.parametrize("with_keyset", [False, True])
def test_an_autograd_kernel_gives_the_gradient(library, with_keyset):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, keys=None):
            with torch._C._AutoDispatchBelowAutograd():
                if keys is None:
                    return op_of(library)(x)
                return op_of(library).redispatch(keys & torch._C._after_autograd_keyset, x)

        @staticmethod
        def backward(ctx, grad):
            return grad * 5, None

    library.impl("op", triple, "XLA")
    library.impl("op", lambda *args: Function.apply(*reversed(args)), "AutogradXLA", with_keyset=with_keyset)
    x = torch.ones(1, device="xla", requires_grad=True)
    result = op_of(library)(x)
    result.backward()
    assert (result.item(), x.grad.item()) == (3, 5)


def test_an_autocast_kernel_runs_only_under_autocast(library):
    library.impl("op", lambda x: op_of(library)(x.bfloat16()), "AutocastXLA")
    x = torch.ones(1).to("xla")
    with torch.autocast("xla"):
        assert op_of(library)(x).dtype == torch.bfloat16
    assert op_of(library)(x).dtype == torch.float32


@pytest.mark.parametrize("name", ["sin", "square", "linear"])
def test_a_kernel_replaces_pytorchs_own_op_until_its_library_ends(name):
    x = torch.ones(1, 1)
    op, count = getattr(torch.ops.aten, name), 2 if name == "linear" else 1
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, lambda x, *rest: triple(x), "XLA")
        assert op(*[x.to("xla")] * count).item() == 3
    torch.testing.assert_close(op(*[x.to("xla")] * count).cpu(), op(*[x] * count))


def test_a_fallback_for_the_key_comes_before_the_cpu(library):
    with torch.library._scoped_library("_", "IMPL") as everything:
        everything.fallback(lambda op, x: triple(x), "XLA")
        assert op_of(library)(torch.ones(1).to("xla")).item() == 3
    assert op_of(library)(torch.ones(1).to("xla")).item() == 2


def test_kernels_from_before_the_import_and_the_first_dynamic_size():
    result = run_program(
        """
        ours, aten = torch.library.Library("early", "DEF"), torch.library.Library("aten", "IMPL")
        ours.define("op(Tensor x) -> Tensor")
        ours.impl("op", lambda x: x + 1, "CompositeExplicitAutograd")
        ours.impl("op", lambda x: x * 3, "XLA")
        aten.impl("square", lambda x: x * 5, "XLA")
        ours.define("lowered(Tensor x) -> Tensor")
        ours.impl("lowered", lambda x: x * 3, "XLA")
        import lazyxla
        lazyxla.register_lowering("early::lowered")(lambda x: x * 7)
        x = torch.ones(1).to("xla")
        print(torch.ops.early.op(x).item(), x.square().item(), torch.ops.early.lowered(x).item())
        lazyxla.bounded(torch.ones(2), 0, 4)
        print(torch.ops.early.op(x).item(), x.square().item(), torch.ops.early.lowered(x).item())
        """,
        imports="torch",
    )
    assert result.stdout.split() == ["3.0", "5.0", "7.0"] * 2, result.stderr

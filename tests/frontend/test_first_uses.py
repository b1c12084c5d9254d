"""What happens at the first use of the device, or of a dynamic size, respects what the user set up before."""

import torch
from harness import run_program


def test_debug_settings_are_read_however_the_runtime_starts():
    result = run_program("""
        import os
        os.environ["XLA_USE_EAGER_DEBUG_MODE"] = "1"
        lazyxla.memory_info()
        assert lazyxla.is_eager_mode()
    """)
    assert result.returncode == 0, result.stderr


def test_the_first_dynamic_size_leaves_a_users_kernel_in_front():
    """In its own process, because fake tensors keep getting the last Python kernel, even once its library has ended."""
    result = run_program("""
        x, linear = torch.ones(2, 2, device="xla"), torch.nn.functional.linear
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("linear", lambda x, weight, bias=None: x + 40, "AutogradPrivateUse1", allow_override=True)
            rows = lazyxla.bounded(torch.ones(1, 2), 0, 4)
            assert linear(x, x).tolist() == [[41, 41]] * 2
        assert linear(rows, x).tolist() == [[2, 2]]
    """)
    assert result.returncode == 0, result.stderr


def test_a_fallback_passes_on_an_argument_named_pin_memory():
    with torch.library._scoped_library("first_uses", "FRAGMENT") as library:
        library.define("op(Tensor x, Device device, bool pin_memory) -> Tensor")
        library.impl("op", lambda x, device, pin_memory: x + pin_memory, "CPU")
        assert torch.ops.first_uses.op(torch.zeros(1, device="xla"), "xla", True).item() == 1

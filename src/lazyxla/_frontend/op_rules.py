"""One table of what the device does with each op. Importing the modules that fill it changes nothing in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.library import Library

from lazyxla._lowering.registry import LOWERINGS, Lowering, qualify

#: The dispatch keys that the device's tensors carry.
DEVICE_KEY, AUTOGRAD_KEY, AUTOCAST_KEY = "PrivateUse1", "AutogradPrivateUse1", "AutocastPrivateUse1"


@dataclass(slots=True)
class Kernel:
    """A function for PyTorch's dispatcher to call."""

    function: Callable[..., Any]
    #: The function would not notice a dynamic size, so `sizes.interception` must step in front of it.
    needs_fixed_sizes: bool = False
    #: What has stepped in front of it. Registering that with the dispatcher would displace a user's own override.
    guard: Callable[..., Any] | None = None


@dataclass
class OpRule:
    """All the forms that one overload, such as "aten::sum.dim_IntList", has on the device.

    An op with no kernel runs PyTorch's decomposition if it has one, and otherwise runs on the CPU. An op with no form
    for dynamic sizes has its sizes read back.
    """

    name: str
    #: By dispatch key. A lowering gives its op a kernel that records it.
    kernels: dict[str, Kernel] = field(default_factory=dict)
    #: For another library's op whose kernels give way to a user's lowering, what they are registered in.
    owner_of_defaults: Library | None = None
    #: The lowering that its calls are recorded with: its own, or that of the op which it is a form of.
    recorded_as: str | None = None
    #: For dynamic sizes, below autograd, the kernel of an op that is not recorded, such as "aten::clone". It serves all
    #: the op's overloads and its in-place form.
    dynamic_kernel: Callable[..., Any] | None = None
    #: For dynamic sizes, a view op's sizes and strides.
    dynamic_view: Callable[..., Any] | None = None
    #: For dynamic sizes, above autograd: the op in terms of others, where PyTorch's own form would read a size.
    dynamic_rewrite: Callable[..., Any] | None = None

    @property
    def lowering(self) -> Lowering | None:
        return LOWERINGS.get(self.name)

    def needs_fixed_sizes(self, key: str) -> bool:
        return key in self.kernels and self.kernels[key].needs_fixed_sizes


OP_RULES: dict[str, OpRule] = {}


def rule_of(name: str) -> OpRule:
    """The op's entry, which starts empty. "aten::" may be left out."""
    name = qualify(name)
    return OP_RULES.get(name) or OP_RULES.setdefault(name, OpRule(name))

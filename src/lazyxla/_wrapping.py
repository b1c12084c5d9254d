"""Applies an `auto_wrap_policy`, for both forms of fully sharded training."""

from collections import Counter
from collections.abc import Callable, Iterator

from torch import Tensor, nn


def unwrapped(module: nn.Module, wrapper: type[nn.Module]) -> Iterator[nn.Module]:
    """The module and its descendants, short of those inside a wrapper."""
    if not isinstance(module, wrapper):
        yield module
        for child in module.children():
            yield from unwrapped(child, wrapper)


def wrap_children(
    root: nn.Module, policy: Callable[..., bool], wrap: Callable[[nn.Module], nn.Module], wrapper: type[nn.Module]
) -> None:
    everywhere = _uses(root)

    def size(child: nn.Module) -> int:
        owners = unwrapped(child, wrapper)
        return sum(p.numel() for p in {p for owner in owners for p in owner.parameters(recurse=False)})

    def visit(module: nn.Module) -> None:
        for name, child in list(module.named_children()):
            if isinstance(child, wrapper):
                continue
            # A module with a parameter that is tied to one outside it stays with the wrapper around both.
            is_self_contained = all(everywhere[parameter] == count for parameter, count in _uses(child).items())
            if policy(child, True, size(child)):
                visit(child)
            if is_self_contained and policy(child, False, size(child)):
                module.add_module(name, wrap(child))

    visit(root)


def _uses(module: nn.Module) -> Counter[Tensor]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))

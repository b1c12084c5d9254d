"""What both forms of fully sharded training share: the wrapper, and the choice of inner modules to wrap as well."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar

from torch import Tensor, nn

#: `policy(module, recurse, unwrapped_params)`. With `recurse` it says whether to look inside the module, and without,
#: whether to wrap the module.
WrapPolicy = Callable[[nn.Module, bool, int], bool]


class Wrapper(nn.Module):
    """A module that stands in for the module inside it, whose attributes and items it passes on."""

    #: The name of the inner module, which is a part of each key of the state dict.
    _inner_name: ClassVar[str]

    @property
    def module(self) -> nn.Module:
        """The module that was wrapped."""
        inner: nn.Module = getattr(self, self._inner_name)
        return inner

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__(self._inner_name), name)

    def __getitem__(self, key: object) -> Any:
        return self.module[key]  # type: ignore[index]


def unwrapped(module: nn.Module, wrapper: type[Wrapper]) -> Iterator[nn.Module]:
    """The module and its descendants, short of those inside a wrapper."""
    if not isinstance(module, wrapper):
        yield module
        for child in module.children():
            yield from unwrapped(child, wrapper)


def wrap_children(
    root: nn.Module, policy: WrapPolicy, wrap: Callable[[nn.Module], nn.Module], wrapper: type[Wrapper]
) -> None:
    """Replaces each descendant of `root` that the policy picks by `wrap` of it, innermost first."""
    everywhere = _uses(root)

    def size(child: nn.Module) -> int:
        owners = unwrapped(child, wrapper)
        return sum(p.numel() for p in {p for owner in owners for p in owner.parameters(recurse=False)})

    def visit(module: nn.Module) -> None:
        for name, child in list(module.named_children()):
            if isinstance(child, wrapper):
                continue
            # A module with a parameter that is tied to an outside parameter stays with the wrapper around both.
            is_self_contained = all(everywhere[parameter] == count for parameter, count in _uses(child).items())
            if policy(child, True, size(child)):
                visit(child)
            if is_self_contained and policy(child, False, size(child)):
                module.add_module(name, wrap(child))

    visit(root)


def _uses(module: nn.Module) -> Counter[Tensor]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def always_wrap_policy(module: nn.Module, recurse: bool, unwrapped_params: int) -> bool:
    """Wraps every module that can be called."""
    return recurse or not isinstance(module, nn.ModuleList | nn.ModuleDict)


def transformer_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, transformer_layer_cls: Collection[type[nn.Module]]
) -> bool:
    """Wraps the modules of these classes."""
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def size_based_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    min_num_params: int = 100_000_000,
    force_leaf_modules: Collection[type[nn.Module]] = (nn.MultiheadAttention,),
    exclude_wrap_modules: Collection[type[nn.Module]] = (nn.ModuleList, nn.ModuleDict),
) -> bool:
    """Wraps the modules that have at least `min_num_params` parameters outside inner wrappers.

    Nothing inside one of `force_leaf_modules` is wrapped, since those use their children's parameters directly.
    """
    barred = force_leaf_modules if recurse else exclude_wrap_modules
    return unwrapped_params >= min_num_params and not isinstance(module, tuple(barred))

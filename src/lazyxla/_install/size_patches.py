"""Patches for the parts of PyTorch's Python that cannot take a dynamic size.

They are in place from the import on, and look only at the device's own sizes. So the first `bounded` call replaces
nothing, and every public function stays the object that modes, Dynamo, fx and TorchScript know.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence

from torch import SymBool, Tensor

from lazyxla import _torch_private
from lazyxla._distributed.manual_sharding import LocalTensor
from lazyxla._frontend import storage
from lazyxla._frontend.sizes import composites
from lazyxla._frontend.sizes.interception import interception
from lazyxla._frontend.sizes.sym_node import is_ours
from lazyxla._torch_private import tree_map_only


def _has_dynamic_size(tensor: Tensor) -> bool:
    if not interception.is_on:
        return False
    with _torch_private.without_function_modes():  # They would see these attributes being read.
        return (
            storage.is_xla(tensor)
            and _torch_private.is_symbolic(tensor)
            and not _torch_private.has_python_dispatch(tensor)
        )


def verify_batch_size(original: Callable[..., None], size: Sequence[int]) -> None:
    return composites.verify_batch_size(original, size) if interception.is_on else original(size)


def make_fake(
    original: Callable[..., object], converter: object, mode: object, t: Tensor, *args: object, **kwargs: object
) -> object:
    """Given this error, Dynamo leaves the code to run op by op."""
    if _has_dynamic_size(t):
        raise _torch_private.CannotFake("an xla tensor with a bounded dynamic size")
    if isinstance(t, LocalTensor):
        raise _torch_private.CannotFake("a manually sharded tensor")
    return original(converter, mode, t, *args, **kwargs)


class ToList:
    """`Tensor.tolist`. For a tensor with a dynamic size, it gives the method of the tensor's copy on the CPU."""

    def __init__(self) -> None:
        self._original = Tensor.tolist

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> object:
        if tensor is not None and _has_dynamic_size(tensor):
            return lambda: tensor.detach().cpu().tolist()
        return self._original.__get__(tensor, owner)


def _is_our_condition(value: object) -> bool:
    return isinstance(value, SymBool) and is_ours(value)


class _Condition(SymBool):
    """A comparison of our own sizes. Where PyTorch's bindings take only a bool, they hand the call to this class."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if tuple(types) == (cls,):
            # Where the function takes a number, as in `x * (n > 1)`, the condition need not be read.
            plain_args, plain_kwargs = tree_map_only(cls, lambda each: SymBool(each.node), (args, kwargs))
            with contextlib.suppress(TypeError), _torch_private.without_subclass_overrides():
                return function(*plain_args, **plain_kwargs)
        args, kwargs = tree_map_only(_is_our_condition, bool, (args, kwargs))
        return function(*args, **kwargs)


def attribute_of_condition(condition: SymBool, name: str) -> Callable[..., object]:
    """PyTorch makes every SymBool itself, and looks for the hook first on the object and then on its class."""
    if name == "__torch_function__" and _is_our_condition(condition) and _torch_private.overrides_are_enabled():
        condition.__class__ = _Condition
        return _Condition.__torch_function__
    raise AttributeError(f"{type(condition).__name__!r} object has no attribute {name!r}", name=name, obj=condition)

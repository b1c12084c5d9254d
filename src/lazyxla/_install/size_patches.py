"""Patches for the parts of PyTorch's Python that cannot take a dynamic size.

They are in place from the import on, and look only at the device's own sizes. So the first `bounded` call replaces
nothing, and every public function stays the object that modes, Dynamo, fx and TorchScript know.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import SymBool, Tensor

from lazyxla import _torch_private
from lazyxla._frontend import storage
from lazyxla._frontend.sizes import composites
from lazyxla._frontend.sizes.interception import interception
from lazyxla._frontend.sizes.sym_node import is_ours
from lazyxla._install.patching import patch
from lazyxla._torch_private import tree_map_only


def apply() -> None:
    Tensor.tolist = _ToList(Tensor.tolist)  # type: ignore[method-assign, assignment]
    SymBool.__getattr__ = _attribute_of_condition  # type: ignore[attr-defined]


def _has_dynamic_size(tensor: Tensor) -> bool:
    if not interception.is_on:
        return False
    with _torch_private.without_function_modes():  # They would see these attributes being read.
        return (
            storage.is_xla(tensor)
            and _torch_private.is_symbolic(tensor)
            and not _torch_private.has_python_dispatch(tensor)
        )


@patch(_torch_private.VERIFY_BATCH_SIZE)
def _verify_batch_size(original: Callable[..., None], size: Sequence[int]) -> None:
    return composites.verify_batch_size(original, size) if interception.is_on else original(size)


@patch(_torch_private.MAKE_FAKE)
def _make_fake(original: Callable[..., Any], converter: Any, mode: Any, t: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Dynamo would take our sizes for its own. Told this, it leaves the code to run op by op."""
    if _has_dynamic_size(t):
        raise _torch_private.CannotFake("an xla tensor with a bounded dynamic size")
    return original(converter, mode, t, *args, **kwargs)


class _ToList:
    """`Tensor.tolist` asks for a fixed `numel`, so a tensor without one gives the method of its copy on the CPU."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is not None and _has_dynamic_size(tensor):
            return lambda: tensor.detach().cpu().tolist()
        return self._original.__get__(tensor, owner)


def _is_our_condition(value: object) -> bool:
    return isinstance(value, SymBool) and is_ours(value)


class _Condition(SymBool):
    """Transformers passes a comparison of sizes as `is_causal`, where PyTorch's bindings take only a bool.

    They hand such a call to the argument's `__torch_function__`, so comparisons of our own sizes have one.
    """

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if tuple(types) == (cls,):
            # Where the function takes a number, as in `x * (n > 1)`, the condition need not be read.
            plain_args, plain_kwargs = tree_map_only(cls, lambda each: SymBool(each.node), (args, kwargs))
            with contextlib.suppress(TypeError), _torch_private.without_subclass_overrides():
                return function(*plain_args, **plain_kwargs)
        args, kwargs = tree_map_only(_is_our_condition, bool, (args, kwargs))
        return function(*args, **kwargs)


def _attribute_of_condition(condition: SymBool, name: str) -> Callable[..., Any]:
    """PyTorch makes every SymBool itself, and looks for the hook first on the object and then on its class."""
    if name == "__torch_function__" and _is_our_condition(condition) and _torch_private.overrides_are_enabled():
        condition.__class__ = _Condition
        return _Condition.__torch_function__
    raise AttributeError(f"{type(condition).__name__!r} object has no attribute {name!r}", name=name, obj=condition)

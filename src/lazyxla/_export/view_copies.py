"""The `*_copy` form of each view op, such as `select_copy`, as that view and a copy of it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._torch_private import OpOverload

#: `view_copy` takes any strides, and these others have no view op of their own name that can be exported.
_VIEWS: dict[str, Callable[..., Tensor]] = {
    "aten::view_copy": torch.reshape,
    "aten::_reshape_copy": torch.reshape,
    "aten::_reshape_alias_copy": lambda x, shape, strides: x.as_strided(shape, strides),
    "aten::narrow_copy": torch.narrow,
}


def decompositions() -> dict[OpOverload, Callable[..., object]]:
    views = {name: _view_of(name) for name in _torch_private.all_op_names() if name.startswith("aten::")}
    return {_torch_private.find_op(name): functools.partial(_copied, view) for name, view in views.items() if view}


def _view_of(name: str) -> Callable[..., object] | None:
    plain = name.replace("_copy", "")
    if name in _VIEWS or plain == name or name == "aten::lift_fresh_copy" or not _torch_private.is_op(plain):
        return _VIEWS.get(name)
    return _torch_private.find_op(plain) if torch.Tag.view_copy in _torch_private.find_op(name).tags else None


def _copied(view: Callable[..., object], *args: object, **kwargs: object) -> object:
    def copy(x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    return _torch_private.tree_map_only(Tensor, copy, view(*args, **kwargs))

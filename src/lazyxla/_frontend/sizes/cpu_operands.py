"""A dynamic size as an operand of a CPU tensor, as in `loss.cpu() * n`.

PyTorch's bindings pass such an operand as a placeholder tensor that holds 7777777 or NaN, with the size as an
attribute. Kernels written in Python get the size, but the CPU's compute with the placeholder. So setting that attribute
turns on a dispatch key for one op, whose kernel reads the size if the op is the CPU's.
"""

import functools

from torch import Tensor

from lazyxla import _torch_private
from lazyxla._frontend import kernel_table
from lazyxla._frontend.sizes import exact
from lazyxla._frontend.sizes.sym_node import is_ours
from lazyxla._torch_private import PLACEHOLDERS_NUMBER, SPARE_KEY, OpOverload


class _NumberOfPlaceholder:
    def __get__(self, placeholder: Tensor | None, owner: type) -> object:
        if placeholder is None:
            return self
        if PLACEHOLDERS_NUMBER not in vars(placeholder):
            raise AttributeError(PLACEHOLDERS_NUMBER)
        return vars(placeholder)[PLACEHOLDERS_NUMBER]

    def __set__(self, placeholder: Tensor, number: object) -> None:
        vars(placeholder)[PLACEHOLDERS_NUMBER] = number
        if is_ours(number):
            _torch_private.set_key_included(SPARE_KEY, True)


def _kernel(op: OpOverload, *args: object, **kwargs: object) -> object:
    try:
        with _torch_private.excluding_key(SPARE_KEY), _torch_private.without_function_modes():
            if all(arg.is_cpu for arg in args if isinstance(arg, Tensor)):
                args = tuple(exact.number(arg) if is_ours(arg) else arg for arg in args)
            return op(*args, **kwargs)
    finally:
        _torch_private.set_key_included(SPARE_KEY, False)


@functools.cache
def _register_kernel() -> None:
    kernel_table.library("_").fallback(_torch_private.hide_from_dynamo(_kernel), SPARE_KEY)


def start() -> None:
    """Watches placeholders. That slows every op with a Python number, so it waits for the first dynamic size."""
    _register_kernel()
    setattr(Tensor, PLACEHOLDERS_NUMBER, _NumberOfPlaceholder())


def stop() -> None:
    delattr(Tensor, PLACEHOLDERS_NUMBER)

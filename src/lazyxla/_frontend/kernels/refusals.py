"""Nested and quantized tensors, for which the dispatcher would only say that some inner op has no kernel."""

from functools import partial
from typing import NoReturn

from lazyxla._frontend import host, kernel_table
from lazyxla._frontend.op_rules import DEVICE_KEY

KINDS = {"NestedTensor": "nested", "Quantized": "quantized"}


def refuse(kind: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise host.unsupported_kind(kind)


def register_fallbacks() -> None:
    for prefix, kind in KINDS.items():
        kernel_table.library("_").fallback(partial(refuse, kind), prefix + DEVICE_KEY)


kernel_table.declare("_nested_tensor_from_tensor_list", partial(refuse, "nested"))

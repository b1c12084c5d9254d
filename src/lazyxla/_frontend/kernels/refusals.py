"""Sparse, nested and quantized tensors, for which the dispatcher would only say that some inner op has no kernel."""

from functools import partial
from typing import Any, NoReturn

from lazyxla._frontend import host, kernel_table

KINDS = {"Sparse": "sparse", "SparseCsr": "sparse", "NestedTensor": "nested", "Quantized": "quantized"}


def refuse(kind: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise host.unsupported_kind(kind)


for prefix, kind in KINDS.items():
    kernel_table.library("_").fallback(partial(refuse, kind), prefix + kernel_table.DEVICE_KEY)
kernel_table.register("_nested_tensor_from_tensor_list", partial(refuse, "nested"))

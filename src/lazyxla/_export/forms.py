"""The table of lowerings that only an export uses, for ops that the device handles before it records them.

Each gets a `Context` and then the schema's arguments. Its result is then broadcast and cast, as a lowering's is.
"""

from collections.abc import Callable
from typing import Any

from lazyxla._lowering.registry import Function, qualify

FORMS: dict[str, Callable[..., Any]] = {}


def form(*names: str) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        FORMS.update(dict.fromkeys(map(qualify, names), function))
        return function

    return add

"""How a step reports its parts. One that fails does not stop the next."""

import json
import traceback
from collections.abc import Callable


def report(name: str, part: Callable[[], dict[str, float] | None]) -> None:
    try:
        record = part() or {}
    except Exception:
        record = {"error": traceback.format_exc()}
    print(f"\n{json.dumps({'name': name, **record})}", flush=True)

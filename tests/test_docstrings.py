"""Every public function, class and method says what it does."""

import inspect
import re

from released import api


def is_undocumented(name):
    value = api.look_up(name)
    value = value.fget if isinstance(value, property) else value
    if not (inspect.isroutine(value) or inspect.isclass(value)) or not api.is_ours(value):
        return False
    # A class explains its own constructor and protocols, and a private name is not for users.
    if re.search(r"[.:]_\w*$", name):
        return False
    # A dataclass with no docstring is given its signature as one.
    return not value.__doc__ or value.__doc__.startswith(f"{value.__name__}(")


def test_every_public_function_class_and_method_has_a_docstring():
    assert [name for name in api.python_names() if ":" in name and is_undocumented(name)] == []

"""Finds out what importing lazyxla changes. It runs in a fresh process, and prints the dotted names as JSON.

Its arguments are the modules that `import lazyxla` loads. Those of other packages are imported first, since they change
things of their own.
"""

import atexit
import fnmatch
import importlib
import importlib.util
import json
import os
import pkgutil
import sys

import torch

WATCHED = ("torch", "jax", "numpy", "signal", "_signal", "threading", "multiprocessing", "copy", "copyreg", "builtins")
WATCHED += ("sys", "os", "gc", "warnings", "atexit")
#: These change whenever a module is imported, an op is looked up, or an object gets a finalizer.
CACHES = ("sys.modules", "sys.path_importer_cache", "torch.jit._builtins._builtin_table", "weakref.finalize._registry")


def contents(value):
    """The value, and for a container its entries too, so that a new hook in a list is seen."""
    if issubclass(type(value), dict):
        return [value, *dict.keys(value), *dict.values(value)]
    return [value, *value] if type(value) in (list, set) else [value]


def snapshot():
    """What each watched module and each of its classes holds, by the owner's identity and the attribute's name."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in WATCHED and name != "torch.xla" and hasattr(module, "__dict__"):
            classes = [x for x in vars(module).values() if issubclass(type(x), type)]
            owners = [(name, module), *((f"{x.__module__}.{x.__qualname__}", x) for x in classes)]
            for label, owner in owners:
                # The class that replaces `torch.Generator` passes for PyTorch's, and only its metaclass tells.
                if not label.startswith("lazyxla") and not type(owner).__module__.startswith("lazyxla"):
                    found |= {(id(owner), key): (f"{label}.{key}", contents(x)) for key, x in vars(owner).items()}
    return found


def outside_python():
    """What no attribute shows."""
    kernels = torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1")
    return {"exit handlers": atexit._ncallbacks(), "kernels": len(kernels), "environment": dict(os.environ)}


def differences(before, after):
    def identities(entries, place):
        return place in entries and list(map(id, entries[place][1]))

    changed = (place for place in before | after if identities(before, place) != identities(after, place))
    return {place: name for place in changed if (name := (after.get(place) or before[place])[0]) not in CACHES}


def places_of(pattern, entries):
    """The attributes that a row's name or pattern stands for."""
    owner, _, attribute = pattern.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    return {place for place in entries if place[0] == id(owner) and fnmatch.fnmatchcase(place[1], attribute)}


def named_by_rows():
    from lazyxla._install.change import MadeBy, Set, Wrap
    from lazyxla._install.table import CHANGES

    for row in CHANGES:
        if row.is_needed and not isinstance(row.how, MadeBy):
            yield from row.touches
            yield from (step.name for step in row.how if isinstance(step, Set))
            yield from (name for step in row.how if isinstance(step, Wrap) for name in step.names)


def main(modules):
    ours = [name for name in modules if name.startswith("lazyxla.")]
    for name in modules:
        if name not in sys.modules and name.partition(".")[0] != "lazyxla":
            importlib.import_module(name)
    before, hidden = snapshot(), outside_python()

    # Every module of the package, without the package's own `__init__`, which calls `install()`.
    spec = importlib.util.find_spec("lazyxla")
    package = sys.modules["lazyxla"] = importlib.util.module_from_spec(spec)
    for name in ours:
        importlib.import_module(name)
    without_install = [*differences(before, snapshot()).values()]
    without_install += [name for name, value in outside_python().items() if value != hidden[name]]

    spec.loader.exec_module(package)
    changed = differences(before, snapshot())
    named = {place for pattern in named_by_rows() for place in places_of(pattern, changed)}
    report = {
        "without install": without_install,
        "changed": sorted(changed.values()),
        "in no row": sorted(changed[place] for place in changed.keys() - named),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1:])

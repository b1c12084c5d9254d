"""Counts things in a program's HLO."""

import collections
import functools
import math
import re
from collections.abc import Callable, Iterable

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_CALLEES = re.compile(r"(?:to_apply|calls|body|condition|\w+_computations?)=(\{[^}]*\}|[%\w.-]+)")
#: The kinds are those of the fusions that a library or Triton implements.
_KERNEL = re.compile(r'custom_call_target="([^"]+)"|"kind":"(__[\w$]+)"')
#: These only annotate a value for the compiler.
_ANNOTATIONS = ("xla.sdy.", "Sharding", "SPMD", "LayoutConstraint", "annotate_device_placement")
_WIDE_RESULT = re.compile(r" = ([suf]64|c128)\[([\d,]*)\]\S* ([\w-]+)\(")
#: These do no work of their own.
_NO_WORK = ("parameter", "constant", "get-tuple-element", "call", "custom-call", "reshape", "bitcast", "broadcast")
#: Fewer elements fit one of a TPU's vector registers. Python's numbers, such as a learning rate, are of this kind.
_FEWEST_ELEMENTS = 1024


def kernels(hlo: str) -> dict[str, int]:
    """How often the program calls each kernel that XLA does not generate as a plain loop."""

    def names(line: str) -> Iterable[str]:
        return (name for found in _KERNEL.findall(line) if not (name := "".join(found)).startswith(_ANNOTATIONS))

    return _count(hlo, names)


def wide_ops(hlo: str) -> dict[str, int]:
    """How many ops of each kind, such as "add f64", give a large 64-bit array. A TPU emulates them."""

    def names(line: str) -> Iterable[str]:
        for dtype, shape, op in _WIDE_RESULT.findall(line):
            if op not in _NO_WORK and math.prod(map(int, re.findall(r"\d+", shape))) >= _FEWEST_ELEMENTS:
                yield f"{op} {dtype}"

    return _count(hlo, names)


def _count(hlo: str, names: Callable[[str], Iterable[str]]) -> dict[str, int]:
    """A function counts once for each call of it, and the body of a loop once."""
    found = _COMPUTATION.findall(hlo)
    bodies = {name: body for _, name, body in found}

    @functools.cache
    def within(computation: str) -> collections.Counter[str]:
        lines = bodies[computation].splitlines()
        counts = collections.Counter(name for line in lines for name in names(line))
        for callee in re.findall(r"[\w.-]+", " ".join(_CALLEES.findall(bodies[computation]))):
            counts.update(within(callee) if callee in bodies else ())
        return counts

    return dict(within(next(name for entry, name, _ in found if entry)).most_common())

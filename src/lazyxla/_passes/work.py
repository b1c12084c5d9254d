"""What a graph costs at given sizes, roughly. The unit is the time of one element in a pass over memory.

Decisions go by these counts and never by the clock, so that a run repeats.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from lazyxla._ir.nested import flatten
from lazyxla._ir.op import DATA
from lazyxla._ir.padding import Extent, PaddedSpec, Padding, Variable

#: What Python spends on recording an op, and what XLA spends on compiling one, on the CPU platform.
_TO_RECORD, _TO_COMPILE = 15_000, 12_000_000
#: A compile costs as much as this many ops more than it has.
_COMPILE_OVERHEAD = 20
#: An accelerator gets through about this many more elements while the host does the same.
_ACCELERATION = 100
_PRODUCTS_AN_ELEMENT = 24
#: These mostly become part of the kernel that reads them.
_FREE = ("xla::view", "xla::pick", "xla::convert", "xla::zeros")
#: What an element costs on top when it is read or written at an index.
_TO_INDEX = 2
_GATHERS = ("aten::index.", "aten::index_select", "aten::gather")
_SCATTERS = ("aten::index_add", "aten::index_put", "aten::_index_put", "aten::scatter", "aten::embedding_dense")

Term = tuple[float, Sequence[Extent]]


class Work:
    """A polynomial in a skeleton's variables."""

    def __init__(self, ops: Iterable[tuple[str, Padding, int]], platform: str) -> None:
        """`ops` has the name and the types of each distinct op, and how often it occurs."""
        terms: Counter[tuple[int, ...]] = Counter()
        calls = 0
        for name, padding, times in ops:
            calls += times * bool(padding.args and name != DATA)
            for factor, sizes in _terms(name, padding):
                variables = tuple(sorted(size.index for size in sizes if isinstance(size, Variable)))
                terms[variables] += round(times * factor * math.prod(x for x in sizes if isinstance(x, int)))
        scale = 1 if platform == "cpu" else _ACCELERATION
        self._terms = list(terms.items())
        self.to_record = scale * _TO_RECORD * calls
        self.to_compile = scale * _TO_COMPILE * (calls + _COMPILE_OVERHEAD)
        #: Too little to notice, even in the smallest program.
        self.negligible = scale * _TO_RECORD * _COMPILE_OVERHEAD

    def __call__(self, values: Sequence[int | None]) -> int:
        """The work on the device, at these sizes or bounds."""
        return sum(factor * math.prod([values[index] or 0 for index in indices]) for indices, factor in self._terms)


def _terms(name: str, padding: Padding) -> Iterator[Term]:
    results: list[PaddedSpec] = flatten(padding.outs)
    if name not in _FREE:
        yield from ((1, result.shape) for result in results)
    operands = [arg for arg in flatten(padding.args) if isinstance(arg, PaddedSpec) and arg.shape]
    if name.startswith(_GATHERS):
        yield _TO_INDEX, results[0].shape
    elif name.startswith(_SCATTERS) and operands:
        yield _TO_INDEX, operands[0 if name.endswith("_backward") else -1].shape
    if results and (products := _products(name.partition("::")[2], operands, results[0].shape)):
        yield (2 if name.endswith("_backward") else 1) / _PRODUCTS_AN_ELEMENT, products


def _products(name: str, operands: Sequence[PaddedSpec], result: Sequence[Extent]) -> Sequence[Extent]:
    """Sizes whose product is the number of the op's multiplications, if it is a product of matrices."""
    shapes = [operand.shape for operand in operands]
    match name:
        case "mm" | "bmm" | "addmm" | "baddbmm":
            return *result, shapes[-2][-1]
        case "linear" | "_grouped_mm":
            return *result, shapes[0][-1]
        case "linear_backward":
            return *shapes[0], shapes[1][-1]
        case "convolution" | "_convolution":
            return *result, *shapes[1][1:]
        case "convolution_backward":
            return *shapes[0], *shapes[2][1:]
        case "recurrence" | "recurrence_backward":
            return *result, shapes[0][-1]
        case "_scaled_dot_product_flash_attention_for_cpu" | "_scaled_dot_product_flash_attention_for_cpu_backward":
            return 4, *shapes[0], shapes[2][2]
        case "attention":
            return 4, *shapes[0], shapes[1][2]
        case "attention_backward":
            return 4, *shapes[0], shapes[4][2]
    return ()

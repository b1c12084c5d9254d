"""A cut of the graph, compiled."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lazyxla._diagnostics.registry import counters, metrics
from lazyxla._graph.cut import Cut, Step, is_leaf
from lazyxla._graph.node import PICK, Spec
from lazyxla._lowering.context import Check
from lazyxla._lowering.dtypes import TO_NUMPY, cast
from lazyxla._lowering.trace import abstract, jax_scope, lowered
from lazyxla._runtime import disk_cache, platform


class Program:
    """Takes the packed floats, the packed integers and the arrays; gives the outputs and then the checks' values."""

    def __init__(self, cut: Cut, constants: dict[int, Any]) -> None:
        self.steps: list[Step] = cut.steps()
        #: The numbers that are compiled in, by slot.
        self.constants = constants
        arguments = [slot for slot in cut.numbers if slot not in constants]
        self._integers = [slot for slot in arguments if self._dtype(slot).kind in "biu"]
        self._floats = [slot for slot in arguments if self._dtype(slot).kind == "f"]
        self._complexes = [slot for slot in arguments if self._dtype(slot).kind == "c"]

        # JAX gives each output the first free donor of its type, so both lists begin with the pairs.
        pairs = _donations(cut)
        self.donated = len(pairs)
        self.arrays = _starting_with(pairs.values(), cut.arrays)
        self.outputs = _starting_with(pairs.keys(), cut.outputs)
        self.checks: list[Check] = []
        #: The memory that a run allocates.
        self.new_bytes = 0
        self._executable: Any = None

    def lower(self) -> jax.stages.Lowered:
        target = platform.current()
        packed = [
            jax.ShapeDtypeStruct((len(self._floats) + 2 * len(self._complexes),), jnp.float64),
            jax.ShapeDtypeStruct((len(self._integers),), jnp.int64),
        ]
        arrays = [abstract(self.steps[slot].op.spec) for slot in self.arrays]

        def step(*args: Array) -> list[Array]:
            return self._evaluate(*args)

        jitted = jax.jit(
            target.on_each_rank(step),
            donate_argnums=range(2, 2 + self.donated),
            in_shardings=target.sharding,
            out_shardings=target.sharding,
        )
        with jax_scope(platform.name()):
            return jitted.lower(*packed, *arrays)

    def compile(self) -> None:
        start = time.perf_counter_ns()
        lowered, disk = self.lower(), disk_cache.current()
        path: Any = disk and disk.path_for(lowered)
        self._executable = disk and disk.load(path, lowered)
        if self._executable is None:
            self._executable = lowered.compile(platform.current().compiler_options)
            metrics["CompileTime"].add(time.perf_counter_ns() - start)
            counters["UncachedCompile"] += 1
            if disk:
                disk.store(path, self._executable)
        if usage := self._executable.memory_analysis():
            self.new_bytes = usage.temp_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes

    def arguments(self, cut: Cut) -> list[Any]:
        nodes = cut.nodes
        floats = [nodes[slot].value for slot in self._floats]
        for slot in self._complexes:
            floats += (nodes[slot].value.real, nodes[slot].value.imag)
        integers = [nodes[slot].value for slot in self._integers]
        arrays = [nodes[slot].value for slot in self.arrays]
        for position in range(self.donated):
            if cut.held[self.arrays[position]]:
                # It was dead when this program was compiled. A copy costs less than another compile.
                arrays[position] = platform.current().copy(arrays[position])
        put = platform.current().put
        return [put(np.array(floats, np.float64)), put(np.array(integers, np.int64)), *arrays]

    def __call__(self, arguments: Sequence[Any]) -> list[Array]:
        with jax.enable_x64(True):
            return self._executable(*arguments)

    def _dtype(self, slot: int) -> np.dtype[Any]:
        return TO_NUMPY[self.steps[slot].op.spec.dtype]

    def _evaluate(self, floats: Array, integers: Array, *arrays: Array) -> list[Array]:
        values: dict[int, Any] = dict(zip(self.arrays, arrays))
        values |= {slot: cast(number, self._dtype(slot)) for slot, number in self.constants.items()}
        values |= {slot: cast(_element(integers, at), self._dtype(slot)) for at, slot in enumerate(self._integers)}
        values |= {slot: _element(floats, at) for at, slot in enumerate(self._floats)}
        for index, slot in enumerate(self._complexes):
            at = len(self._floats) + 2 * index
            values[slot] = jax.lax.complex(_element(floats, at), _element(floats, at + 1))

        self.checks, findings = [], []
        for slot, (op, inputs) in enumerate(self.steps):
            if op.name == PICK:
                values[slot] = values[inputs[0]][op.args[0]]
            elif not is_leaf(op):
                function = lowered(op, platform.name())
                results, found = function.call(*(values[source] for source in inputs))
                values[slot] = results if op.spec is None else results[0]
                self.checks += function.checks
                findings += found
        return [*(values[slot] for slot in self.outputs), jnp.concatenate(findings or [jnp.zeros(1)])]


def _element(packed: Array, index: int) -> Array:
    return jax.lax.index_in_dim(packed, index, keepdims=False)


def _starting_with(first: Collection[int], slots: Sequence[int]) -> list[int]:
    return list(dict.fromkeys([*first, *slots]))


def _donations(cut: Cut) -> dict[int, int]:
    """Pairs outputs with dead inputs of their type: the value that each overwrote, or else any."""
    dead = {id(cut.nodes[slot]): slot for slot in cut.arrays if not cut.held[slot]}
    pairs = {}
    for output in cut.outputs:
        node = cut.nodes[output]
        if node.replaces in dead and cut.nodes[dead[node.replaces]].op.spec == node.op.spec:
            pairs[output] = dead.pop(node.replaces)
    spare: defaultdict[Spec, list[int]] = defaultdict(list)
    for slot in reversed(dead.values()):
        spare[cut.nodes[slot].op.spec].append(slot)
    for output in cut.outputs:
        if output not in pairs and (donors := spare[cut.nodes[output].op.spec]):
            pairs[output] = donors.pop()
    return pairs

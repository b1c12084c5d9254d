"""A graph, compiled."""

import functools
import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lazyxla._backend import disk_cache, platform, sharded, xla_flags
from lazyxla._backend.devices import HostArray
from lazyxla._backend.sharded import Partitioning
from lazyxla._diagnostics.registry import counters, metrics
from lazyxla._ir.fallout import Fallout
from lazyxla._ir.graph import Graph
from lazyxla._ir.op import COLLECTIVE, NUMBER, PICK, Number
from lazyxla._lowering import fusion
from lazyxla._lowering.context import Check
from lazyxla._lowering.dtypes import TO_NUMPY, cast
from lazyxla._lowering.evaluate import Evaluation
from lazyxla._lowering.options import CompileOptions
from lazyxla._lowering.trace import abstract, jax_scope

#: The numbers come first among a program's arguments, packed into an array of floats and an array of integers.
_PACKED_ARRAYS = 2


class Program:
    """A function from a graph's numbers and arrays to its outputs, followed by the findings of its checks.

    Args:
        constants: the numbers to compile in, by position. The others are arguments.
        donors: for each output that reuses the buffer of an input, that input.
    """

    #: Set by `compile`.
    _executable: jax.stages.Compiled

    def __init__(
        self, graph: Graph, options: CompileOptions, constants: Mapping[int, Number], donors: Mapping[int, int]
    ) -> None:
        self.graph, self.options, self.constants = graph, options, constants
        numbers = [at for at, op in enumerate(graph.ops) if op.name == NUMBER and at not in constants]
        self._integers = [position for position in numbers if self._dtype(position).kind in "biu"]
        self._floats = [position for position in numbers if self._dtype(position).kind == "f"]
        self._complexes = [position for position in numbers if self._dtype(position).kind == "c"]
        #: How many of the arrays are donated. JAX gives each output the first free donor of its type, so `arrays` and
        #: `outputs`, which list positions, both begin with the pairs.
        self.donated = len(donors)
        self.arrays = _starting_with(donors.values(), graph.arrays)
        self.outputs = _starting_with(donors.keys(), graph.outputs)
        #: The leaf op of each output.
        self.result_ops = [graph.ops[position].leaf_op for position in self.outputs]
        #: The ranks that call each collective, and its description, in order.
        self.collectives = [_about_collective(*op.args[-2:]) for op in graph.ops if op.name == COLLECTIVE]
        self._parts = Partitioning(graph, self.arrays, self.outputs, self.donated) if options.is_partitioned else None

        # The rest is known once the program has been lowered and compiled.
        #: Which results depend on which checks, and the checks of each of its faults.
        self.fallout = Fallout(graph, ())
        self.checks: list[list[Check]] = []
        #: Where each check's report begins among the findings.
        self.check_offsets: list[int] = []
        #: The indices of the outputs that a failed check could leave with no value.
        self.fallible: frozenset[int] = frozenset()
        #: The indices of those that it could leave with no value or with an earlier one.
        self.spoilable: frozenset[int] = frozenset()
        #: The memory that a run allocates.
        self.new_bytes = 0

    def lower(self) -> jax.stages.Lowered:
        """The program as StableHLO."""
        target = platform.current()
        packed = [
            jax.ShapeDtypeStruct((len(self._floats) + 2 * len(self._complexes),), jnp.float64),
            jax.ShapeDtypeStruct((len(self._integers),), jnp.int64),
        ]
        arrays = [abstract(self.graph.ops[position].spec) for position in self.arrays]
        inputs: object = target.sharding
        outputs: object = target.sharding
        if parts := self._parts:
            arrays = [x.update(shape=place.buffer_shape(x.shape)) for x, place in zip(arrays, parts.inputs)]
            inputs = (parts.replicated, parts.replicated, *map(sharded.sharding, parts.inputs))
            outputs = [*(place and sharded.sharding(place) for place in parts.outputs), parts.replicated]

        # Dumps and profiles name the program after this function.
        def step(*args: Array) -> list[Array]:
            return self._evaluate(*args)

        donated = range(_PACKED_ARRAYS, _PACKED_ARRAYS + self.donated)
        jitted = jax.jit(target.on_each_rank(step), donate_argnums=donated, in_shardings=inputs, out_shardings=outputs)
        with jax_scope(self.options):
            return target.lower(jitted.trace(*packed, *arrays))

    def compile(self) -> None:
        """Compiles the program, or loads it from the disk cache."""
        start = time.perf_counter_ns()
        lowered, disk = self.lower(), disk_cache.current()
        if disk is None or not platform.current().runs_programs:
            self._executable = self._compile_anew(lowered, start)
        elif stored := disk.load(path := disk.path_for(lowered, self.options.xla_flags), lowered):
            self._executable = stored
        else:
            self._executable = self._compile_anew(lowered, start)
            disk.store(path, self._executable)
        if self._parts:
            self.result_ops = self._parts.result_ops(self._executable.output_shardings)
        if usage := self._executable.memory_analysis():
            self.new_bytes = usage.temp_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes

    def _compile_anew(self, lowered: jax.stages.Lowered, start: int) -> jax.stages.Compiled:
        target = platform.current()
        flags = xla_flags.for_platform(target.name) | xla_flags.for_program(target.name, lowered)
        executable = target.compile(self, lowered, flags | dict(self.options.xla_flags))
        metrics["CompileTime"].add(time.perf_counter_ns() - start)
        counters["UncachedCompile"] += 1
        return executable

    def arguments(self, numbers: Mapping[int, Number], arrays: list[Array]) -> Sequence[Array | HostArray]:
        """What a call takes. `arrays` are in the order of `self.arrays`."""
        floats = [numbers[position] for position in self._floats]
        for position in self._complexes:
            floats += (numbers[position].real, numbers[position].imag)
        integers = [numbers[position] for position in self._integers]
        packed: list[HostArray] = [np.array(floats, np.float64), np.array(integers, np.int64)]
        if self._parts:
            return self._parts.arrange(packed, arrays)
        target = platform.current()
        # JAX uploads a NumPy argument in less time than `put` does, but refuses one if other processes take part.
        return [*map(target.put, packed), *arrays] if target.has_other_processes else [*packed, *arrays]

    def leaves_in(self, arguments: Sequence[Array | HostArray]) -> dict[int, HostArray]:
        """What `arguments` hold, on the host and by position. Complex numbers are left out."""
        floats, integers, *arrays = map(np.asarray, arguments)
        numbers = {**self.constants, **dict(zip(self._integers, integers)), **dict(zip(self._floats, floats))}
        leaves = {position: np.asarray(number).astype(self._dtype(position)) for position, number in numbers.items()}
        # Under SPMD an array may be longer than its value.
        for position, array in zip(self.arrays, arrays):
            leaves[position] = np.asarray(array[tuple(map(slice, self.graph.ops[position].spec.shape))])
        return leaves

    def __call__(self, arguments: Sequence[Array | HostArray]) -> list[Array]:
        """Launches the program, and returns without waiting for it."""
        platform.current().peak.note(self.new_bytes)
        with jax.enable_x64(True):
            results: list[Array] = self._executable(*arguments)
        return results

    def _dtype(self, position: int) -> np.dtype[np.generic]:
        return TO_NUMPY[self.graph.ops[position].spec.dtype]

    def _evaluate(self, floats: Array, integers: Array, *arrays: Array) -> list[Array]:
        leaves = dict(zip(self.arrays, arrays))
        for position, place in zip(self.arrays, self._parts.inputs if self._parts else ()):
            leaves[position] = place.unpad(leaves[position], self.graph.ops[position].spec.shape)
        evaluation = Evaluation(self.graph, self.options)
        outputs = evaluation.run(leaves | self._unpack(floats, integers), self.outputs)

        reports = [report for found in evaluation.findings for _, report in found]
        self.fallout, self.checks = evaluation.fallout, [[check for check, _ in found] for found in evaluation.findings]
        self.check_offsets = list(itertools.accumulate(map(len, reports), initial=0))[:-1]
        self.spoilable = frozenset(index for index, output in enumerate(self.outputs) if self._is_spoilable(output))
        self.fallible = frozenset(index for index in self.spoilable if self.fallout.can_lose(self.outputs[index]))
        if self._parts:
            outputs = [place.pad(x) if place else x for x, place in zip(outputs, self._parts.outputs)]
        return [*outputs, jnp.concatenate(reports or [jnp.zeros(1)])]

    def _unpack(self, floats: Array, integers: Array) -> dict[int, Array]:
        """Each number of the graph as a 0-d array, by position."""
        element = functools.partial(fusion.element, self.options)
        numbers = {position: cast(number, self._dtype(position)) for position, number in self.constants.items()}
        for index, position in enumerate(self._integers):
            numbers[position] = cast(element(integers, index), self._dtype(position))
        for index, position in enumerate(self._floats):
            numbers[position] = element(floats, index)
        for index, position in zip(itertools.count(len(self._floats), 2), self._complexes):
            numbers[position] = jax.lax.complex(element(floats, index), element(floats, index + 1))
        return numbers

    def _is_spoilable(self, position: int) -> bool:
        """The collectives' token does not count. Every step takes it, and it is lost only if the job is."""
        ops = self.graph.ops
        is_token = ops[position].name == PICK and ops[self.graph.call_behind(position)].name == COLLECTIVE
        return bool(self.fallout.spoilers[position]) and not is_token


def _about_collective(group: Any, description: Any) -> tuple[tuple[int, ...], str]:
    return group.callers, description


def _starting_with(first: Iterable[int], positions: Iterable[int]) -> list[int]:
    return list(dict.fromkeys([*first, *positions]))

"""A cut of the graph, compiled."""

import itertools
import time
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lazyxla._backend import disk_cache, donation, platform, sharded, xla_flags
from lazyxla._backend.sharded import Partitioning
from lazyxla._diagnostics.registry import counters, metrics
from lazyxla._ir.cut import Cut, Step
from lazyxla._ir.fallout import Fallout
from lazyxla._ir.node import COLLECTIVE, PICK, Node
from lazyxla._lowering.context import Check
from lazyxla._lowering.dtypes import TO_NUMPY, cast
from lazyxla._lowering.evaluate import Evaluation
from lazyxla._lowering.trace import abstract, jax_scope

#: Nodes whose buffers another node or the user's JAX array uses too, and so are never donated.
sharing_buffers: weakref.WeakSet[Node] = weakref.WeakSet()


class Program:
    """Takes the packed floats, the packed integers and the arrays; gives the outputs and then the checks' values."""

    #: The user's own options for XLA, as sorted pairs.
    custom_options: tuple[tuple[str, Any], ...] = ()

    def __init__(self, cut: Cut, constants: dict[int, Any], outputs: Sequence[int] | None = None) -> None:
        """With `outputs`, the program gives those slots and donates nothing, and is only for looking at."""
        self.steps: list[Step] = cut.steps()
        #: The numbers that are compiled in, by slot.
        self.constants = constants
        self._options = platform.options()
        arguments = [slot for slot in cut.numbers if slot not in constants]
        self._integers = [slot for slot in arguments if self._dtype(slot).kind in "biu"]
        self._floats = [slot for slot in arguments if self._dtype(slot).kind == "f"]
        self._complexes = [slot for slot in arguments if self._dtype(slot).kind == "c"]

        # JAX gives each output the first free donor of its type, so both lists begin with the pairs.
        pairs = donation.pairs(cut, self.steps) if outputs is None else {}
        self.donated = len(pairs)
        self.arrays = _starting_with(pairs.values(), cut.arrays)
        self.outputs = _starting_with(pairs.keys(), cut.outputs if outputs is None else outputs)
        #: Which results depend on which checks, and the checks of each of its causes. Lowering fills them in.
        self.fallout = Fallout(self.steps, ())
        self.checks: list[list[Check]] = []
        #: Where each check's verdict is among the findings.
        self.verdicts: list[int] = []
        #: The places of the outputs that a failed check could leave with no value.
        self.fallible: frozenset[int] = frozenset()
        #: Those that it could leave with no value or an earlier one.
        self.spoilable: frozenset[int] = frozenset()
        #: The memory that a run allocates.
        self.new_bytes = 0
        self._executable: Any = None
        #: The data op of each output.
        self.result_ops = [self.steps[slot].op.data for slot in self.outputs]
        self._parts = Partitioning(self.steps, self.arrays, self.outputs, self.donated) if platform.is_spmd() else None

    def lower(self) -> jax.stages.Lowered:
        target = platform.current()
        packed = [
            jax.ShapeDtypeStruct((len(self._floats) + 2 * len(self._complexes),), jnp.float64),
            jax.ShapeDtypeStruct((len(self._integers),), jnp.int64),
        ]
        arrays = [abstract(self.steps[slot].op.spec) for slot in self.arrays]

        inputs: Any = target.sharding
        outputs: Any = target.sharding
        if parts := self._parts:
            arrays = [x.update(shape=place.buffer_shape(x.shape)) for x, place in zip(arrays, parts.inputs)]
            inputs = (parts.replicated, parts.replicated, *map(sharded.sharding, parts.inputs))
            outputs = [*(place and sharded.sharding(place) for place in parts.outputs), parts.replicated]

        def step(*args: Array) -> list[Array]:
            return self._evaluate(*args)

        donated = range(2, 2 + self.donated)
        jitted = jax.jit(target.on_each_rank(step), donate_argnums=donated, in_shardings=inputs, out_shardings=outputs)
        with jax_scope(platform.name()):
            return jitted.lower(*packed, *arrays)

    def compile(self) -> None:
        start = time.perf_counter_ns()
        lowered, disk = self.lower(), disk_cache.current()
        path: Any = disk and disk.path_for(lowered, self.custom_options)
        self._executable = disk and disk.load(path, lowered)
        if self._executable is None:
            options = platform.current().compiler_options | xla_flags.for_program(platform.name(), lowered)
            self._executable = lowered.compile(options | dict(self.custom_options))
            metrics["CompileTime"].add(time.perf_counter_ns() - start)
            counters["UncachedCompile"] += 1
            if disk:
                disk.store(path, self._executable)
        if self._parts:
            self.result_ops = self._parts.result_ops(self._executable.output_shardings)
        if usage := self._executable.memory_analysis():
            self.new_bytes = usage.temp_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes

    def arguments(self, cut: Cut) -> list[Any]:
        nodes = cut.nodes
        floats = [nodes[slot].value for slot in self._floats]
        for slot in self._complexes:
            floats += (nodes[slot].value.real, nodes[slot].value.imag)
        integers = [nodes[slot].value for slot in self._integers]
        arrays = [nodes[slot].value for slot in self.arrays]
        shared = bool(sharing_buffers)
        for position in range(self.donated):
            if cut.held[self.arrays[position]] or (shared and nodes[self.arrays[position]] in sharing_buffers):
                # A copy costs less than another compile.
                arrays[position] = platform.current().copy(arrays[position])
        packed: list[Any] = [np.array(floats, np.float64), np.array(integers, np.int64)]
        if self._parts:
            return self._parts.arrange(packed, arrays)
        target = platform.current()
        # JAX uploads a NumPy argument in less time than `put` does, but refuses one if other processes take part.
        return [*(map(target.put, packed) if target.has_other_processes else packed), *arrays]

    def __call__(self, arguments: Sequence[Any]) -> list[Array]:
        with jax.enable_x64(True):
            return self._executable(*arguments)

    def has_consumed(self, arguments: Sequence[Any]) -> bool:
        """Whether a call that failed has taken any of the donated buffers."""
        return any(array.is_deleted() for array in arguments[2:])

    def _dtype(self, slot: int) -> np.dtype[Any]:
        return TO_NUMPY[self.steps[slot].op.spec.dtype]

    def _evaluate(self, floats: Array, integers: Array, *arrays: Array) -> list[Array]:
        values: dict[int, Any] = dict(zip(self.arrays, arrays))
        for slot, place in zip(self.arrays, self._parts.inputs if self._parts else ()):
            values[slot] = place.unpad(values[slot], self.steps[slot].op.spec.shape)
        values |= {slot: cast(number, self._dtype(slot)) for slot, number in self.constants.items()}
        values |= {slot: cast(_element(integers, at), self._dtype(slot)) for at, slot in enumerate(self._integers)}
        values |= {slot: _element(floats, at) for at, slot in enumerate(self._floats)}
        for index, slot in enumerate(self._complexes):
            at = len(self._floats) + 2 * index
            values[slot] = jax.lax.complex(_element(floats, at), _element(floats, at + 1))

        evaluation = Evaluation(self.steps, platform.name(), self._options)
        outputs = evaluation.run(values, self.outputs)
        reports = [report for found in evaluation.findings for _, report in found]
        self.fallout, self.checks = evaluation.fallout, [[check for check, _ in found] for found in evaluation.findings]
        self.verdicts = list(itertools.accumulate(map(len, reports), initial=0))[:-1]
        self.spoilable = frozenset(at for at, slot in enumerate(self.outputs) if self._is_spoilable(slot))
        self.fallible = frozenset(at for at in self.spoilable if self.fallout.can_lose(self.outputs[at]))
        if self._parts:
            outputs = [place.pad(x) if place else x for x, place in zip(outputs, self._parts.outputs)]
        return [*outputs, jnp.concatenate(reports or [jnp.zeros(1)])]

    def _is_spoilable(self, slot: int) -> bool:
        """The collectives' token does not count. Every step takes it, and it is lost only if the job is."""
        step = self.steps[slot]
        is_token = step.op.name == PICK and self.steps[step.inputs[0]].op.name == COLLECTIVE
        return bool(self.fallout.spoilers[slot]) and not is_token


def _element(packed: Array, index: int) -> Array:
    return jax.lax.index_in_dim(packed, index, keepdims=False)


def _starting_with(first: Collection[int], slots: Sequence[int]) -> list[int]:
    return list(dict.fromkeys([*first, *slots]))

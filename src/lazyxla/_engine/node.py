"""A node: one value of the user's program, pending at first and later computed."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax

from lazyxla._engine.failures import Failure, Fate
from lazyxla._engine.run import Run
from lazyxla._ir.op import DATA, Number, Op, Spec, intern

_serials = itertools.count(1)
#: Counts the nodes that have been made, which orders them in time.
next_serial = _serials.__next__


def reserve_serials(count: int) -> range:
    """Serial numbers for nodes that are made later, or never."""
    stop = next(itertools.islice(_serials, count, None))
    return range(stop - count, stop)


@dataclass(slots=True, eq=False)
class Buffer:
    """The device's memory behind a computed node. Under SPMD, the node's leaf op says how it is divided."""

    #: None if a failure left no value, or if nothing held the node when its graph ran.
    array: jax.Array | None
    #: The run that computes the array, which may still be going, and which of its outputs it is. An upload has none.
    run: Run | None = None
    output: int = 0
    #: Another node, or a JAX array of the user's, has the same memory. It must therefore never be donated.
    is_shared: bool = False
    #: The array's shape, if that is longer than the value's. The real elements come first along each dimension.
    padded_shape: tuple[int, ...] | None = None

    def leaf_op(self, of_value: Op) -> Op:
        """The leaf op of the whole array, padding included."""
        shape = self.padded_shape
        return intern(DATA, of_value.args, (Spec(shape, of_value.spec.dtype),)) if shape else of_value

    def get(self) -> jax.Array:
        """The array, for a caller that has ruled out failures."""
        if self.array is None:
            raise RuntimeError("A value on the xla device is used although it was never computed")
        return self.array


class Node:
    """While `result` is None the node is pending: `op` applied to `inputs`. After that it is a leaf with no inputs."""

    __slots__ = ("__weakref__", "inputs", "op", "replaces", "result", "serial", "verdict", "writes_state")

    def __init__(self, op: Op, inputs: Sequence["Node"], result: Buffer | Number | None = None) -> None:
        self.op = op
        self.inputs = inputs
        self.result = result
        #: A fate that the host has given the node. A run gives its own outputs theirs.
        self.verdict: Fate | None = None
        #: For a pending write, what its storage held before: the value to keep if it fails, and a buffer to reuse.
        self.replaces: Node | None = None
        #: The write was made by a module's forward or an optimizer's step.
        self.writes_state = False
        self.serial = next_serial()

    def resolve(self, leaf_op: Op, result: Buffer, verdict: Fate | None = None) -> None:
        """Makes a pending node a leaf. `result` is set last, because other threads test it without the lock."""
        self.op, self.inputs, self.replaces, self.verdict = leaf_op, (), None, verdict
        self.result = result

    def lose(self, failures: tuple[Failure, ...]) -> None:
        """Makes a pending node a leaf with no value. Whoever reads it gets the first of these failures."""
        self.resolve(self.op.leaf_op, Buffer(None), Fate(failures, has_value=False))

    @property
    def sources(self) -> Sequence["Node"]:
        """The nodes that a program with this node must have too."""
        return self.inputs if self.replaces is None else (*self.inputs, self.replaces)

    @property
    def buffer(self) -> Buffer:
        """The result of a node that is known to be computed, and no Python number."""
        assert isinstance(self.result, Buffer)
        return self.result

    @property
    def number(self) -> Number:
        """The result of a node that is known to be a Python number."""
        assert self.result is not None and not isinstance(self.result, Buffer)
        return self.result

    @property
    def run(self) -> Run | None:
        """The run that computed the node, if one did."""
        return self.result.run if isinstance(self.result, Buffer) else None

    @property
    def fate(self) -> Fate | None:
        """What is known to be wrong with the node."""
        run = self.run
        return self.verdict or (run.fates.get(self.buffer.output) if run else None)

    @property
    def errors(self) -> list[Failure]:
        """The failures that a read of the node would raise."""
        return fate.errors() if (fate := self.fate) else []

    @property
    def is_lost(self) -> bool:
        """Whether a failure is known to have left the node with no value."""
        return (fate := self.fate) is not None and not fate.has_value

    @property
    def can_be_lost(self) -> bool:
        """Whether a computed node is lost or ever could have been. The answer does not depend on the device's pace."""
        return ((run := self.run) is not None and self.buffer.output in run.fallible) or self.is_lost

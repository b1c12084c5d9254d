"""Gives a computed node's buffer other padding, or none. It happens on the host, where a new size compiles nothing."""

import numpy as np

from lazyxla._backend import platform, sharded
from lazyxla._backend.devices import HostArray
from lazyxla._diagnostics import events
from lazyxla._diagnostics.registry import counters
from lazyxla._engine.node import Buffer, Node


def real_elements(node: Node) -> HostArray:
    """The value of a computed node on the host. It may share the device's memory."""
    buffer, shape = node.buffer, node.op.spec.shape
    whole = sharded.whole(buffer.get(), buffer.leaf_op(node.op))
    return whole[tuple(map(slice, shape))] if buffer.padded_shape else whole


def refit(node: Node, shape: tuple[int, ...]) -> Buffer:
    """The node's buffer, which from now on has this shape. It waits for the node's run."""
    old, real_shape = node.buffer, node.op.spec.shape
    if shape == (old.padded_shape or real_shape):
        return old
    with events.span(events.TRANSFER):
        value = real_elements(node)
        host = padded_on_host(value, shape)
        placement = sharded.declared(node.op)
        array = sharded.put(host, placement) if placement else platform.current().put(host)
    counters["Refit"] += 1
    node.result = new = Buffer(array, old.run, old.output, padded_shape=None if shape == real_shape else shape)
    return new


def padded_on_host(value: HostArray, shape: tuple[int, ...]) -> HostArray:
    """A new array of this shape that begins with `value`."""
    host = np.zeros(shape, value.dtype)
    host[tuple(map(slice, value.shape))] = value
    return host

"""A send or a receive inside a program: a callback that hands bytes to the host, or takes them from it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import io_callback
from jax.experimental.buffer_callback import Buffer, ExecutionContext, buffer_callback
from numpy.typing import NDArray

from lazyxla._lowering import handshake
from lazyxla._lowering.context import Context

HostArray = NDArray[Any]
_NOBODY = np.int32(-1)
_NO_COMPLAINT = np.zeros(handshake.WORDS, np.uint32)


class Message(Protocol):
    @property
    def source(self) -> int: ...
    @property
    def is_junk(self) -> bool: ...
    @property
    def data(self) -> bytes: ...


class Route(Protocol):
    """The host's way to another rank."""

    def put(self, tag: int, dtype: str, data: bytes, is_junk: bool) -> None: ...
    def take(self, tag: int, dtype: str, size: int) -> Message: ...


def pass_message(
    ctx: Context, token: Array, row: Array, has_junk: Array, tag: Array, kind: str, route: Route | None, dtype: str
) -> tuple[Array, Array, Array]:
    """Sends a row of bytes, or receives one like it. The results are those of a collective.

    A preview has no other ranks, and so no `route`.
    """
    if route is None:
        return row, token, jnp.asarray(-1)
    # The token is an operand only to keep the callback in its place.
    envelope = jnp.stack([tag, has_junk, token]).astype(jnp.int32)
    report = [jax.ShapeDtypeStruct((), jnp.int32), jax.ShapeDtypeStruct(_NO_COMPLAINT.shape, jnp.uint32)]
    if kind == "send":
        culprit, complaint = _on_the_host(ctx, functools.partial(_send, route, dtype), report, envelope, row)
    else:
        receive = functools.partial(_receive, route, dtype, row.size)
        row, culprit, complaint = _on_the_host(ctx, receive, [ctx.out, *report], envelope)
    ctx.fail_if(complaint.any(), [complaint], RuntimeError, handshake.decode)
    # XLA cannot know that the culprit is never below -1, so the next token waits for the callback.
    return row, token + (culprit < _NOBODY), culprit.astype(jnp.int64)


# An exception in a callback would spoil the whole program, so these two return its text.


def _send(route: Route, dtype: str, envelope: HostArray, row: HostArray) -> Sequence[object]:
    tag, has_junk, _ = envelope.tolist()
    try:
        route.put(tag, dtype, row.tobytes(), bool(has_junk))
    except OSError as error:
        return _NOBODY, handshake.encode(f"A send with tag {tag} failed: {error}")
    return _NOBODY, _NO_COMPLAINT


def _receive(route: Route, dtype: str, size: int, envelope: HostArray) -> Sequence[object]:
    try:
        message = route.take(int(envelope[0]), dtype, size)
    except (OSError, ValueError) as error:
        return np.zeros(size, np.uint8), _NOBODY, handshake.encode(str(error))
    culprit = np.int32(message.source) if message.is_junk else _NOBODY
    return np.frombuffer(message.data, np.uint8), culprit, _NO_COMPLAINT


def _on_the_host(
    ctx: Context, function: Callable[..., Sequence[object]], types: list[jax.ShapeDtypeStruct], *operands: Array
) -> list[Array]:
    def on_arrays(*arrays: Array | Buffer) -> list[object]:
        return list(function(*map(np.asarray, arrays)))

    def on_buffers(_: ExecutionContext, results: list[Buffer], *buffers: Buffer) -> None:
        for result, value in zip(results, on_arrays(*buffers)):
            np.asarray(result)[...] = value

    if ctx.platform == "cpu":
        # `io_callback` uploads its operands to the CPU's device, whose threads may all be waiting for the callback.
        return list(buffer_callback(on_buffers, types, has_side_effect=True)(*operands))
    return list(io_callback(on_arrays, types, *operands))

"""Tells the program when the device has computed a tensor."""

import threading
from collections.abc import Callable

from torch import Tensor

import lazyxla


def on_ready_callback(tensor: Tensor, callback: Callable[[Tensor], object]) -> None:
    """Launches what the tensor needs, and calls `callback(tensor)` on another thread once that has run."""
    array = lazyxla.to_jax(tensor)

    def wait_and_call() -> None:
        array.block_until_ready()
        callback(tensor)

    threading.Thread(target=wait_and_call, name="lazyxla-callback").start()


def on_ready_event(tensor: Tensor) -> threading.Event:
    """An event that is set once the tensor has been computed."""
    event = threading.Event()
    on_ready_callback(tensor, lambda _: event.set())
    return event

"""Lets `multiprocessing` send device tensors, as copies.

An error must come out where someone is waiting. Raised in a queue's own thread, or while a pool pickles or unpickles a
message, it would only lose the message, and the other side would wait for ever.
"""

import functools
import multiprocessing
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import NoReturn

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing import reductions

from lazyxla._backend.devices import HostArray
from lazyxla._engine import transfer
from lazyxla._engine.engine import engine
from lazyxla._frontend import host, storage
from lazyxla._frontend.layout import contiguous
from lazyxla._frontend.sizes import exact
from lazyxla._torch_private import Recipe


def register() -> None:
    for kind in Tensor, torch.nn.Parameter:
        ForkingPickler.register(kind, functools.partial(_reduce, reductions.reduce_tensor, _reduce_tensor))
    ForkingPickler.register(UntypedStorage, functools.partial(_reduce, reductions.reduce_storage, _reduce_storage))


def _reduce(theirs: Callable[..., Recipe], ours: Callable[..., Recipe], value: Tensor | UntypedStorage) -> Recipe:
    if value.device.type != "xla":
        return theirs(value)
    try:
        return ours(value)
    except Exception as error:
        if threading.current_thread().name != "QueueFeederThread":
            raise
        return _raise_in_receiver, (error,)


def _raise_in_receiver(error: Exception) -> NoReturn:
    raise error


def _reduce_tensor(tensor: Tensor) -> Recipe:
    # PyTorch's recipe has no place for a dynamic size, or for the conjugate and negative bits.
    is_dense_leaf = tensor.is_leaf and tensor.layout == torch.strided
    if is_dense_leaf and (storage.is_padded(tensor) or tensor.is_conj() or tensor.is_neg()):
        tensor = exact.copy_through_host(tensor)
    recipe: Recipe = reductions.reduce_tensor(tensor)
    return recipe


def _reduce_storage(memory: UntypedStorage) -> Recipe:
    if memory.is_shared():
        raise RuntimeError(
            "Processes cannot share the memory of an xla tensor. Leave out share_memory_() to send a copy, or keep "
            "the tensor on the CPU."
        )
    try:
        data = host.download(storage.as_bytes(memory))
    except Exception as error:
        if not multiprocessing.current_process().name.rpartition("-")[0].endswith("PoolWorker"):
            raise
        # A pool would report the error with the tensor's repr, which raises too, and ends the worker.
        return _failed_storage, (memory.nbytes(), type(error), str(error))
    # In the message itself, not in shared memory, which can be opened only while the sender lives.
    return _rebuild_storage, (transfer.as_numpy(data),)


def _rebuild_storage(data: HostArray) -> UntypedStorage:
    try:
        return host.upload(torch.from_numpy(data)).untyped_storage()
    except RuntimeError as error:  # As in a forked process, which cannot use the device.
        return _failed_storage(data.nbytes, type(error), str(error))


def _failed_storage(nbytes: int, kind: type[Exception], message: str) -> UntypedStorage:
    """A storage whose tensors raise when they are read."""
    layout = contiguous((nbytes,), torch.uint8)
    node = storage.zeros(layout)
    engine.abandon([node], kind, message)
    return storage.new_tensor(layout, node).untyped_storage()

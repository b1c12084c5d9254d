"""Copies between PyTorch's own tensors and device arrays. Neither side ever aliases the other's memory."""

import ctypes
import time
from collections.abc import Callable

import jax
import numpy as np
import torch

from lazyxla._backend import platform, sharded
from lazyxla._backend.devices import HostArray, Platform
from lazyxla._diagnostics import events
from lazyxla._diagnostics.registry import metrics
from lazyxla._engine import refitting
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Buffer, Node
from lazyxla._ir.op import Op, Spec
from lazyxla._lowering.dtypes import TO_NUMPY, TO_TORCH

#: NumPy itself lacks bfloat16 and the 8-bit floats, so their bits travel as integers.
_CARRIERS = {dtype: torch.int16 if dtype.itemsize == 2 else torch.uint8 for dtype in TO_NUMPY if dtype.itemsize <= 2}


def upload(source: torch.Tensor, op: Op) -> Node:
    """A computed node with the values of `source`, broadcast and cast to the type of the leaf op `op`."""
    with events.span(events.TRANSFER):
        return _upload(source, op)


def _upload(source: torch.Tensor, op: Op) -> Node:
    start = time.perf_counter_ns()
    target = engine.start()
    if target.is_beside(source.device):
        return Node(op, (), Buffer(_from_beside(target, source, op.spec)))
    # On the CPU platform this copy, which no one else sees, becomes the device's buffer.
    private = torch.empty(op.spec.shape, dtype=op.spec.dtype, device="cpu")
    host = as_numpy(private) if op.spec.dtype in _CARRIERS else private.numpy()
    if _has_the_bytes_of(source, op.spec):
        # PyTorch's copy would wake its threads, which then spin on the cores that XLA needs.
        ctypes.memmove(private.data_ptr(), source.data_ptr(), host.nbytes)
    else:
        private.copy_(source.detach())
    array = sharded.put(host, placement) if (placement := sharded.declared(op)) else target.put(host)
    engine.cut_policy.note_upload(host.nbytes)
    metrics["OutboundData"].add(host.nbytes)
    metrics["TransferToDeviceTime"].add(time.perf_counter_ns() - start)
    return Node(op, (), Buffer(array))


def _from_beside(target: Platform, source: torch.Tensor, spec: Spec) -> jax.Array:
    own_device = torch.device(source.device.type, target.device.local_hardware_id)
    # A new tensor is dense and aligned, as JAX needs it to be.
    private = torch.empty(spec.shape, dtype=spec.dtype, device=own_device).copy_(source.detach())
    # PyTorch exports only from its current GPU.
    with jax.enable_x64(True), torch.cuda.device_of(private):
        array = target.copy(target.adopt(jax.dlpack.from_dlpack(private)))
    return array.block_until_ready()  # PyTorch may then reuse the tensor's memory.


def download_beside(node: Node, result: torch.Tensor) -> None:
    """Copies the node's value to a tensor on a device that the platform is beside."""
    with events.host_read(runs_ops=node.result is None):
        engine.compute([node])
        with events.span(events.TRANSFER), engine.lock:
            view = torch.from_dlpack(node.buffer.get().addressable_data(0))
            result.copy_(view[tuple(map(slice, node.op.spec.shape))])
            # A later program may overwrite the array.
            torch.get_device_module(view.device).synchronize(view.device)


def download(node: Node, result: torch.Tensor, select: Callable[[HostArray], HostArray] | None = None) -> None:
    """Copies the node's value, or the part that `select` takes, to a CPU tensor. Computes it if it is pending."""
    with events.host_read(runs_ops=node.result is None):
        engine.compute([node])
        start = time.perf_counter_ns()
        platform.refuse_if_forked()
        with events.span(events.TRANSFER):
            value = refitting.real_elements(node)
            if select is None and value.flags.c_contiguous and _has_the_bytes_of(result, node.op.spec):
                ctypes.memmove(result.data_ptr(), value.ctypes.data, value.nbytes)  # Quicker than `as_numpy`.
            else:
                np.copyto(as_numpy(result), select(value) if select else value)
    metrics["InboundData"].add(result.nbytes)
    metrics["TransferFromDeviceTime"].add(time.perf_counter_ns() - start)


def to_torch(array: jax.Array | HostArray) -> torch.Tensor:
    """A CPU copy of a JAX or NumPy array."""
    result = torch.empty(array.shape, dtype=TO_TORCH[array.dtype], device="cpu")
    np.copyto(as_numpy(result), np.asarray(array))
    return result


def _has_the_bytes_of(tensor: torch.Tensor, spec: Spec) -> bool:
    """Whether the tensor's memory is an array of this type, as it lies."""
    is_alike = (
        type(tensor) is torch.Tensor and tensor.is_cpu and (tensor.shape, tensor.dtype) == (spec.shape, spec.dtype)
    )
    is_plain = is_alike and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.data_ptr() != 0


def as_numpy(tensor: torch.Tensor) -> HostArray:
    """The memory of a CPU tensor. Unlike `Tensor.numpy`, DLPack leaves the tensor resizable."""
    carrier = _CARRIERS.get(tensor.dtype)
    if carrier is None:
        return np.from_dlpack(tensor)
    return np.from_dlpack(tensor.view(carrier)).view(TO_NUMPY[tensor.dtype])

"""CPU twins of device tensors, which share memory with one another exactly as the device's tensors do."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, UntypedStorage

from lazyxla import _torch_private
from lazyxla._engine import transfer
from lazyxla._frontend import aliasing, host, storage
from lazyxla._frontend.layout import layout_of
from lazyxla._torch_private.sparse import assign, is_sparse, parts_of, with_parts

#: The part of a storage that no tensor covers may be left on the device if it has more bytes than this.
_WORTH_SKIPPING = 1 << 20


class Mirror:
    """Copies each storage under `tensors` to the CPU once, and takes what an op did with the copies back.

    Args:
        whole_storages: whether the op may look at bytes outside its tensors, as `as_strided` does.
    """

    def __init__(self, tensors: Iterable[Tensor], whole_storages: bool) -> None:
        self._twins: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}
        #: For each storage on the CPU, the device's storage that it stands for.
        self._device_storages: dict[UntypedStorage, UntypedStorage] = {}
        by_storage: dict[UntypedStorage, list[Tensor]] = defaultdict(list)
        parts = [(tensor, parts_of(tensor)) for tensor in tensors]
        for part in (part for _, own in parts for part in own):
            by_storage[part.untyped_storage()].append(part)
        for on_device, views in by_storage.items():
            on_cpu = _download_storage(views, whole_storages)
            self._device_storages[on_cpu] = on_device
            for view in views:
                twin = self._twins[id(view)] = _view_like(view, on_cpu)
                self._originals[id(twin)] = view
        for tensor, own in parts:
            if is_sparse(tensor):
                twin = self._twins[id(tensor)] = with_parts(tensor, list(map(self.twin, own)))
                self._originals[id(twin)] = tensor

    def twin(self, tensor: Tensor) -> Tensor:
        """A tensor that was on the CPU already is its own twin."""
        return self._twins.get(id(tensor), tensor)

    def write_back(self, tensor: Tensor) -> None:
        """Gives a device tensor its twin's values, and its place and shape if the op changed them."""
        twin = self._twins[id(tensor)]
        if is_sparse(tensor):
            self._write_back_entries(tensor, twin)
            return
        layout, on_device = layout_of(twin), self._device_storage(twin)
        place = (on_device, twin.storage_offset(), twin.shape, twin.stride())
        if place != (tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()):
            aliasing.restride(tensor, layout, on_device, twin.storage_offset())
        if layout.numel:
            storage.write(tensor, transfer.upload(twin, layout.leaf_op))

    def _write_back_entries(self, tensor: Tensor, twin: Tensor) -> None:
        new = with_parts(twin, list(map(host.upload, parts_of(twin))))
        values, twins_values = parts_of(tensor)[-1], parts_of(twin)[-1]
        if twins_values.untyped_storage() in self._device_storages and values.shape == twins_values.shape:
            # The op wrote the values where they lay, and the user may have another view of those.
            new = with_parts(twin, [*parts_of(new)[:-1], values.copy_(parts_of(new)[-1])])
        assign(tensor, new)

    def to_device(self, result: Tensor) -> Tensor:
        """The op's result on the device. It is a view of an argument, or of another result, if it was on the CPU."""
        if id(result) in self._originals:
            return self._originals[id(result)]
        if is_sparse(result):
            return with_parts(result, list(map(self.to_device, parts_of(result))))
        host.refuse_unless_strided(result)
        return _view_like(result, self._device_storage(result))

    def _device_storage(self, tensor: Tensor) -> UntypedStorage:
        on_cpu = tensor.untyped_storage()
        if on_cpu not in self._device_storages:
            self._device_storages[on_cpu] = host.upload(_whole_storage(tensor)).untyped_storage()
        return self._device_storages[on_cpu]


def _download_storage(views: Sequence[Tensor], whole: bool) -> UntypedStorage:
    nbytes = storage.locate(views[0])[1].nbytes
    starts = [int(view.storage_offset()) * view.itemsize for view in views]
    start = min(*starts, nbytes)
    stop = min(max(first + layout_of(view).nbytes for first, view in zip(starts, views)), nbytes)
    if whole or nbytes - (stop - start) <= _WORTH_SKIPPING:
        return host.download_bytes(views[0], 0, nbytes).untyped_storage()
    # Pages that are never touched cost nothing, so the offsets can stay as they are.
    padded = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    padded[start:stop] = host.download_bytes(views[0], start, stop)
    return padded.untyped_storage()


def _view_like(model: Tensor, on: UntypedStorage) -> Tensor:
    view = torch.empty(0, dtype=model.dtype, device=on.device)
    view.set_(on, model.storage_offset(), model.shape, model.stride())
    _torch_private.copy_flags(view, model)
    return view


def _whole_storage(tensor: Tensor) -> Tensor:
    """A tensor over all of this one's storage. If possible it is this one, whose readers then need no reshape."""
    on_cpu, layout = tensor.untyped_storage(), layout_of(tensor)
    if layout.is_dense and layout.nbytes == on_cpu.nbytes() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return torch.empty(0, dtype=tensor.dtype, device=on_cpu.device).set_(on_cpu)

"""Loaders that upload in the background."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic

from lazyxla._distributed.loader import Batch, DeviceLoader
from lazyxla._frontend import device_index
from lazyxla._frontend.device_index import DeviceLike
from lazyxla._spmd.inputs import Sharding


class PerDeviceLoader(Generic[Batch]):
    """One pass over a loader."""

    def __init__(self, loader: DeviceLoader[Batch]) -> None:
        self._loader, self._batches = loader, iter(loader)

    def __iter__(self) -> "PerDeviceLoader[Batch]":
        return self

    def __next__(self) -> Batch:
        """The next batch, on the device."""
        return next(self._batches)

    next = __next__

    def __len__(self) -> int:
        return len(self._loader)

    def close(self) -> None:
        """Ends the pass, and the thread that reads ahead."""
        self._batches.close()


class ParallelLoader(Generic[Batch]):
    """Gives the batches of `cpu_loader` on the device through `per_device_loader`, with a `sync()` between them.

    `batchdim` cannot matter, because a process has one device and no batch is split. There is one queue, which holds
    `device_prefetch_size` batches, or `loader_prefetch_size` if that is fewer.
    """

    def __init__(
        self,
        cpu_loader: Iterable[Batch],
        devices: Sequence[DeviceLike],
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
        input_sharding: Sharding = None,
        bounds: Mapping[int, int] | None = None,
    ) -> None:
        for device in devices:
            device_index.check(device)
        prefetch = min(loader_prefetch_size, device_prefetch_size)
        self._loader = DeviceLoader(
            cpu_loader, prefetch, batches_per_execution, host_to_device_transfer_threads, bounds, input_sharding
        )
        self._open: list[PerDeviceLoader[Batch]] = []

    def per_device_loader(self, device: DeviceLike) -> PerDeviceLoader[Batch]:
        """Begins a pass over the loader."""
        device_index.check(device)
        self._open.append(PerDeviceLoader(self._loader))
        return self._open[-1]

    def per_device_samples(self) -> int:
        """How many batches a pass has."""
        return len(self._loader)

    def close(self) -> None:
        """Ends every pass that has begun."""
        while self._open:
            self._open.pop().close()


class MpDeviceLoader(Generic[Batch]):
    """A loader whose batches arrive on the device, with a `sync()` between them. Takes `ParallelLoader`'s options."""

    def __init__(self, loader: Iterable[Batch], device: DeviceLike, **kwargs: Any) -> None:
        self._loader, self._device, self._parallel_loader_kwargs = loader, device, kwargs

    def __iter__(self) -> Iterator[Batch]:
        loader = ParallelLoader(self._loader, [self._device], **self._parallel_loader_kwargs)
        return loader.per_device_loader(self._device)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        """The inner loader's, such as `dataset`, which Accelerate asks for when it saves."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

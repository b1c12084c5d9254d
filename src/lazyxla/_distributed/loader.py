"""Loaders that upload batches in the background and end a step at each one."""

import atexit
import queue
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from lazyxla._device import steps
from lazyxla._dynamic.sources import bounded
from lazyxla._runtime import platform
from lazyxla._spmd.inputs import Sharding, upload

_END = object()
_SECONDS_TO_FINISH_A_BATCH = 10

_feeders: dict[threading.Thread, tuple[threading.Semaphore, threading.Event]] = {}


@atexit.register
def _stop_feeders() -> None:
    """A daemon thread that is inside PyTorch when the interpreter ends aborts the process."""
    for feeder, (room, stopped) in list(_feeders.items()):
        stopped.set()
        room.release()
        feeder.join(_SECONDS_TO_FINISH_A_BATCH)


class DeviceLoader:
    """Gives the batches of `loader` on the device, and calls `sync()` between them.

    Args:
        prefetch: how many batches may be uploaded ahead.
        batches_per_step: how many batches pass between two calls of `sync()`.
        threads: how many threads upload.
        bounds: for each dimension whose size changes, its bound. Batches then go through `lazyxla.bounded`.
        sharding: under SPMD, a `ShardingSpec` for the batch's tensors, or a dict of them for a batch that is one.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        prefetch: int = 8,
        batches_per_step: int = 1,
        threads: int = 1,
        bounds: Mapping[int, int] | None = None,
        sharding: Sharding = None,
    ) -> None:
        for name, value in (("prefetch", prefetch), ("batches_per_step", batches_per_step), ("threads", threads)):
            if value < 1:
                raise ValueError(f"{name} must be at least 1, but got {value}")
        self.loader, self._bounds, self._sharding = loader, dict(bounds or {}), sharding
        self._prefetch, self._batches_per_step, self._threads = prefetch, batches_per_step, threads

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        # Here rather than on the thread: it may fork workers, and draws from the global random state.
        source = iter(self.loader)
        platform.current()
        return self._batches(source)

    def _batches(self, source: Iterator[Any]) -> Iterator[Any]:
        ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        room, stopped = threading.Semaphore(self._prefetch), threading.Event()
        feeder = threading.Thread(target=self._feed, args=(source, ready, room, stopped), daemon=True)
        _feeders[feeder] = (room, stopped)
        feeder.start()
        try:
            count = 0
            while (coming := ready.get()) is not _END:
                room.release()
                if count % self._batches_per_step == 0:
                    steps.sync()
                count += 1
                yield self._finish(coming.result())
            steps.sync()
        finally:
            stopped.set()
            room.release()

    def _feed(self, source: Iterator[Any], ready: Any, room: threading.Semaphore, stopped: threading.Event) -> None:
        with ThreadPoolExecutor(self._threads, thread_name_prefix="lazyxla-upload") as pool:
            try:
                while room.acquire() and not stopped.is_set() and (batch := next(source, _END)) is not _END:
                    ready.put(pool.submit(self._upload, batch))
            except BaseException as error:
                failed: Future[Any] = Future()
                failed.set_exception(error)
                ready.put(failed)
        ready.put(_END)
        del _feeders[threading.current_thread()]

    def _upload(self, batch: Any) -> Any:
        return batch if self._bounds else upload(batch, self._sharding)

    def _finish(self, batch: Any) -> Any:
        # `bounded` records ops, whose place in the graph must not depend on another thread's timing.
        if not self._bounds:
            return batch
        return upload(bounded(batch, list(self._bounds), list(self._bounds.values())), self._sharding)

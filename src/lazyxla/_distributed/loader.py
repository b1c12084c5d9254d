"""Loaders that upload batches in the background and end a step at each one."""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

import torch

from lazyxla._containers import map_tensors
from lazyxla._engine.engine import engine
from lazyxla._frontend import steps
from lazyxla._frontend.sizes.uploads import bounded
from lazyxla._spmd.inputs import Sharding, upload

Batch = TypeVar("Batch")

_SECONDS_TO_FINISH_A_BATCH = 10


class Pass(Iterator[Batch]):
    """One pass over a loader, in steps. It is no generator, because like a `DataLoader`'s it goes on after an error."""

    def __init__(self, batches: Iterator[Batch], batches_per_step: int, stop: Callable[[], None] | None = None) -> None:
        self._batches, self._batches_per_step, self._stop = batches, batches_per_step, stop
        #: How many batches the current step has taken. What is pending before the pass counts as a whole step.
        self._taken = batches_per_step

    def __next__(self) -> Batch:
        # The step is launched first, so that the device works while the next batch is read.
        if self._taken == self._batches_per_step:
            self._taken = 0
            steps.sync()
        has_open_step = self._taken > 0
        self._taken += 1
        with contextlib.suppress(StopIteration):
            return next(self._batches)
        self.close()
        if has_open_step:
            steps.sync()
        raise StopIteration

    def close(self) -> None:
        """Ends the pass, and the thread that reads ahead."""
        self._batches, self._taken = iter(()), 0
        if self._stop:
            self._stop()


class _Feeder(threading.Thread, Generic[Batch]):
    """Reads one pass over a loader ahead of the loop, and has its batches uploaded."""

    def __init__(
        self, loader: object, source: Iterator[Batch], send: Callable[[Batch], Batch], prefetch: int, threads: int
    ) -> None:
        super().__init__(name="lazyxla-feeder", daemon=True)
        self.loader, self._source, self._send, self._threads = loader, source, send, threads
        #: The uploads in order, an error in the place of each batch that could not be read, and None at the end.
        self._ready: queue.SimpleQueue[Future[Batch] | BaseException | None] = queue.SimpleQueue()
        self._room, self._is_cancelled = threading.Semaphore(prefetch), False
        self._has_gradients = torch.is_grad_enabled()
        #: After an error nothing is read until the loop asks for more. The loader may have timed out, or be dead.
        self._may_go_on = threading.Semaphore(0)

    def uploads(self) -> Generator[Future[Batch]]:
        """Starts the thread, and cancels it when the generator is closed or dropped."""
        self.start()
        try:
            while (coming := self._ready.get()) is not None:
                self._room.release()
                if isinstance(coming, Future):
                    yield coming
                else:
                    yield self._failed(coming)  # With no name for it, which would keep the error's frames alive.
                    self._may_go_on.release()
        finally:
            self.cancel()

    def _failed(self, error: BaseException) -> Future[Batch]:
        outcome: Future[Batch] = Future()
        outcome.set_exception(error)
        return outcome

    def cancel(self) -> None:
        """Waits for the batch that is being read, so that whoever uses the loader next has it alone."""
        self._is_cancelled = True
        self._may_go_on.release()
        self._room.release()
        # The garbage collector may close an abandoned pass on any thread, this one included.
        if threading.current_thread() is not self:
            self.join(_SECONDS_TO_FINISH_A_BATCH)

    def run(self) -> None:
        torch.set_grad_enabled(self._has_gradients)
        with ThreadPoolExecutor(self._threads, thread_name_prefix="lazyxla-upload") as pool:
            while self._wait_for_room():
                try:
                    self._ready.put(sent := pool.submit(self._send, next(self._source)))
                    if self._threads == 1:
                        wait([sent])  # The loader may write its next batch into the same tensors.
                except StopIteration:
                    break
                except BaseException as error:
                    self._ready.put(error)
                    self._may_go_on.acquire()
        self._ready.put(None)

    def _wait_for_room(self) -> bool:
        self._room.acquire()
        return not self._is_cancelled


def _feeders() -> list[_Feeder[object]]:
    return [thread for thread in threading.enumerate() if isinstance(thread, _Feeder) and thread.is_alive()]


def cancel_feeders() -> None:
    for feeder in _feeders():
        feeder.cancel()


def _shows_its_position(loader: object) -> bool:
    """Whether the loop can ask the loader how far it has come, and would be misled if a thread had read further.

    Accelerate's loaders say whether a batch is the last, and torchdata's save their position in a checkpoint.
    """
    return hasattr(loader, "end_of_dataloader") or hasattr(loader, "state_dict")


class DeviceLoader(Generic[Batch]):
    """Gives the batches of `loader` on the device, and calls `sync()` between them.

    Args:
        prefetch: how many batches a thread may read and upload ahead. With 0, each is read when the loop asks for it,
            and so are those of a loader that shows its position through `state_dict` or `end_of_dataloader`.
        batches_per_step: how many batches pass between two calls of `sync()`.
        threads: how many threads upload the batches that are read ahead. Several need new tensors for each batch.
        bounds: for each dimension whose size changes, its bound. Batches then go through `lazyxla.bounded`.
        sharding: under SPMD, a `ShardingSpec` for the batch's tensors, or a dict of them for a batch that is a dict.
    """

    def __init__(
        self,
        loader: Iterable[Batch],
        prefetch: int = 8,
        batches_per_step: int = 1,
        threads: int = 1,
        bounds: Mapping[int, int] | None = None,
        sharding: Sharding = None,
    ) -> None:
        limits = ("prefetch", prefetch, 0), ("batches_per_step", batches_per_step, 1), ("threads", threads, 1)
        for name, value, least in limits:
            if value < least:
                raise ValueError(f"{name} must be at least {least}, but got {value}")
        self.loader, self._bounds, self._sharding = loader, dict(bounds or {}), sharding
        self._prefetch, self._batches_per_step, self._threads = prefetch, batches_per_step, threads

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Pass[Batch]:
        if getattr(self.loader, "persistent_workers", False):
            # All passes share one iterator, from which the thread of an unfinished pass would take batches.
            for feeder in _feeders():
                if feeder.loader is self.loader:
                    feeder.cancel()
        # Here rather than on the thread: it may fork workers, and draws from the global random state.
        source = iter(self.loader)
        engine.start()
        if self._prefetch == 0 or _shows_its_position(self.loader):
            return Pass(map(self._finish, map(self._upload, source)), self._batches_per_step)
        uploads = _Feeder(self.loader, source, self._upload, self._prefetch, self._threads).uploads()
        return Pass(map(self._finish, map(Future.result, uploads)), self._batches_per_step, uploads.close)

    def _upload(self, batch: Batch) -> Batch:
        if self._bounds:  # `_finish` uploads it, and by then the loader may have reused its tensors.
            return map_tensors(batch, lambda tensor: tensor.clone() if tensor.is_cpu else tensor)
        return upload(batch, self._sharding)

    def _finish(self, batch: Batch) -> Batch:
        # `bounded` records ops, whose place in the graph must not depend on another thread's timing.
        if not self._bounds:
            return batch
        return upload(bounded(batch, list(self._bounds), list(self._bounds.values())), self._sharding)

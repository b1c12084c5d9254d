"""Loaders that upload batches in the background and end a step at each one."""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from lazyxla._backend import platform
from lazyxla._containers import map_tensors
from lazyxla._frontend import steps
from lazyxla._frontend.sizes.uploads import bounded
from lazyxla._spmd.inputs import Sharding, upload

_END, _PAUSED = object(), object()
_SECONDS_TO_FINISH_A_BATCH = 10


class _Pass(Iterator[Any]):
    """One pass over a loader. Like a `DataLoader`'s, it can go on after an error, which would end a generator."""

    def __init__(self, outcomes: Generator[Future[Any]], finish: Callable[[Any], Any]) -> None:
        self._outcomes, self._finish = outcomes, finish

    def __next__(self) -> Any:
        return self._finish(next(self._outcomes).result())

    def close(self) -> None:
        self._outcomes.close()


def _failed(error: BaseException) -> Future[Any]:
    outcome: Future[Any] = Future()
    outcome.set_exception(error)
    return outcome


def _when_asked(source: Iterator[Any]) -> Generator[Future[Any]]:
    while True:
        outcome: Future[Any] = Future()
        try:
            outcome.set_result(next(source))
        except StopIteration:
            return
        except Exception as error:
            outcome.set_exception(error)
        yield outcome


def _end_step() -> Iterator[Future[Any]]:
    """Gives the step's error, if it has one."""
    try:
        steps.sync()
    except Exception as error:
        yield _failed(error)


class _Feeder(threading.Thread):
    """Reads one pass over a loader ahead of the loop, and has its batches uploaded."""

    def __init__(
        self, loader: Iterable[Any], source: Iterator[Any], send: Callable[[Any], Any], prefetch: int, threads: int
    ) -> None:
        super().__init__(name="lazyxla-feeder", daemon=True)
        self.loader, self._source, self._send, self._threads = loader, source, send, threads
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._room, self._is_cancelled = threading.Semaphore(prefetch), False
        self._has_gradients = torch.is_grad_enabled()
        #: After an error nothing is read until the loop asks for more. The loader may have timed out, or be dead.
        self._may_go_on = threading.Semaphore(0)

    def batches(self) -> Generator[Future[Any]]:
        self.start()
        try:
            while (coming := self._ready.get()) is not _END:
                if coming is _PAUSED:
                    self._may_go_on.release()
                else:
                    self._room.release()
                    yield coming
        finally:
            self.cancel()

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
                    if (batch := next(self._source, _END)) is _END:
                        break
                    self._ready.put(sent := pool.submit(self._send, batch))
                    if self._threads == 1:
                        wait([sent])  # The loader may write its next batch into the same tensors.
                except BaseException as error:
                    self._ready.put(_failed(error))
                    self._ready.put(_PAUSED)
                    self._may_go_on.acquire()
        self._ready.put(_END)

    def _wait_for_room(self) -> bool:
        self._room.acquire()
        return not self._is_cancelled


def _feeders() -> list[_Feeder]:
    return [thread for thread in threading.enumerate() if isinstance(thread, _Feeder) and thread.is_alive()]


def cancel_feeders() -> None:
    for feeder in _feeders():
        feeder.cancel()


def _shows_its_position(loader: Iterable[Any]) -> bool:
    """Whether the loop can ask the loader how far it has come, and would be misled if a thread had read further.

    Accelerate's loaders say whether a batch is the last, and torchdata's save their position in a checkpoint.
    """
    return hasattr(loader, "end_of_dataloader") or hasattr(loader, "state_dict")


class DeviceLoader:
    """Gives the batches of `loader` on the device, and calls `sync()` between them.

    Args:
        prefetch: how many batches a thread may read and upload ahead. With 0, each is read when the loop asks for it,
            and so are those of a loader that shows its position through `state_dict` or `end_of_dataloader`.
        batches_per_step: how many batches pass between two calls of `sync()`.
        threads: how many threads upload the batches that are read ahead. Several need new tensors for each batch.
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
        limits = ("prefetch", prefetch, 0), ("batches_per_step", batches_per_step, 1), ("threads", threads, 1)
        for name, value, least in limits:
            if value < least:
                raise ValueError(f"{name} must be at least {least}, but got {value}")
        self.loader, self._bounds, self._sharding = loader, dict(bounds or {}), sharding
        self._prefetch, self._batches_per_step, self._threads = prefetch, batches_per_step, threads

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        if getattr(self.loader, "persistent_workers", False):
            # All passes share one iterator, from which the thread of an unfinished pass would take batches.
            for feeder in _feeders():
                if feeder.loader is self.loader:
                    feeder.cancel()
        # Here rather than on the thread: it may fork workers, and draws from the global random state.
        source = iter(self.loader)
        platform.current()
        if self._prefetch == 0 or _shows_its_position(self.loader):
            batches = _when_asked(map(self._upload, source))
        else:
            batches = _Feeder(self.loader, source, self._upload, self._prefetch, self._threads).batches()
        return _Pass(self._in_steps(batches), self._finish)

    def _in_steps(self, batches: Generator[Future[Any]]) -> Generator[Future[Any]]:
        """A step is launched before the next batch is asked for, so that the device works while that is read."""
        with contextlib.closing(batches):
            yield from _end_step()
            count = 0
            for count, batch in enumerate(batches, 1):
                yield batch
                if count % self._batches_per_step == 0:
                    yield from _end_step()
            if count % self._batches_per_step:
                yield from _end_step()

    def _upload(self, batch: Any) -> Any:
        if self._bounds:  # `_finish` uploads it, and by then the loader may have reused its tensors.
            return map_tensors(batch, lambda tensor: tensor.clone() if tensor.is_cpu else tensor)
        return upload(batch, self._sharding)

    def _finish(self, batch: Any) -> Any:
        # `bounded` records ops, whose place in the graph must not depend on another thread's timing.
        if not self._bounds:
            return batch
        return upload(bounded(batch, list(self._bounds), list(self._bounds.values())), self._sharding)

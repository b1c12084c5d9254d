"""Keeps a folder of checkpoints, one for each saved step.

A step's folder is a `torch.distributed.checkpoint` one, with `lazyxla.json` giving the format and the order of saves.
It is written under another name and then renamed, so a folder named by a number is always whole.
"""

import copy
import json
import os
import shutil
import time
import warnings
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from lazyxla._backend import topology
from lazyxla._containers import map_instances
from lazyxla._engine.engine import engine
from lazyxla._frontend import files
from lazyxla._spmd import planners
from lazyxla._spmd.preemption import preemption

FORMAT = 1
_MARKER = "lazyxla.json"


class CheckpointManager:
    """Saves state dicts under `path` by step, and restores them.

    With several processes, all must make the same calls, and see `path` as the same folder.

    Args:
        save_interval: `save` acts at the steps that this divides.
        max_to_keep: how many of the latest saves stay, or 0 for all.
        max_pending_async: how many background saves may be unfinished before `save_async` waits.
        process_group: a gloo group, for several processes. By default one is made from the default group.
        chkpt_on_preemption: at SIGTERM the next `save` acts whatever its step, and the signal then takes its course.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        save_interval: int,
        max_to_keep: int = 0,
        max_pending_async: int = 1,
        num_of_threads: int = 1,
        process_group: dist.ProcessGroup | None = None,
        chkpt_on_preemption: bool = True,
    ) -> None:
        if min(save_interval, max_pending_async, num_of_threads) < 1 or max_to_keep < 0:
            raise ValueError(
                "save_interval, max_pending_async and num_of_threads must be positive, max_to_keep not negative"
            )
        if "://" in str(path):
            raise ValueError(
                f"A checkpoint is committed by renaming, so it needs a local or mounted folder, not {path}"
            )
        self._folder, self._interval, self._max_to_keep = Path(path), save_interval, max_to_keep
        self._max_pending, self._threads = max_pending_async, num_of_threads
        self._group = self._signals = None
        if topology.current().world_size > 1:
            if not dist.is_initialized():
                raise RuntimeError(
                    "With several processes, first call init_process_group('gloo', init_method='xla://')"
                )
            # Background saves use the first while the program's own thread uses the second.
            self._group, self._signals = process_group or dist.new_group(backend="gloo"), dist.new_group(backend="gloo")
        warnings.filterwarnings("ignore", r"torch\.distributed is disabled, unavailable or uninitialized")
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="lazyxla-checkpoints")
        self._pending: deque[Future[None]] = deque()
        self._watches = chkpt_on_preemption
        if chkpt_on_preemption:
            preemption.watch()

    def reached_preemption(self, step: int) -> bool:
        """Whether any process has had SIGTERM. All learn it in the same call, so `step` cannot matter."""
        flag = torch.tensor(int(self._watches and preemption.has_come), device="cpu")
        if self._watches and self._signals is not None:
            dist.all_reduce(flag, group=self._signals)
        return bool(flag)

    def should_save(self, step: int) -> bool:
        """Whether `save` would act at this step."""
        return self.reached_preemption(step) or step % self._interval == 0

    def save(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        """Saves if the step is due or `force` is given, and returns whether it did."""
        did_save = self.save_async(step, state_dict, force)
        if did_save:
            self.join()
        return did_save

    def save_async(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        """Copies this process's shards to the CPU, and writes them in the background."""
        if step < 0:
            raise ValueError(f"A step cannot be negative, but got {step}")
        is_preempted = self.reached_preemption(step)
        if not (force or is_preempted or step % self._interval == 0):
            return False
        self._wait(self._max_pending - 1)
        engine.launch_all()
        states = {key: x.state_dict() if isinstance(x, dcp.stateful.Stateful) else x for key, x in state_dict.items()}
        frozen = map_instances(states, lambda item: not isinstance(item, dict | list | tuple), _freeze)
        self._pending.append(self._worker.submit(self._write, step, frozen))
        if is_preempted:
            self.join()
            preemption.deliver()
        return True

    def join(self) -> None:
        """Waits for the background saves, and raises the error of one that failed."""
        self._wait(0)

    def restore(self, step: int, state_dict: dict[str, Any]) -> None:
        """Loads a step into the state dict's tensors, in place."""
        self.join()
        saved = self._saved()
        if step not in saved:
            raise FileNotFoundError(f"{self._folder} has no checkpoint for step {step}. It has {self.all_steps()}.")
        if (found := _marker(saved[step])["format"]) != FORMAT:
            raise ValueError(f"{saved[step]} has format {found}, and this lazyxla reads {FORMAT}. Upgrade it.")
        reader = dcp.FileSystemReader(saved[step])
        dcp.load(state_dict, storage_reader=reader, planner=planners.LoadPlanner(), **self._peers)

    def all_steps(self) -> list[int]:
        """The steps that `restore` can load, in ascending order."""
        return sorted(self._saved())

    @property
    def _peers(self) -> dict[str, Any]:
        return {"process_group": self._group, "no_dist": self._group is None}

    def _wait(self, allowed: int) -> None:
        while len(self._pending) > allowed or (self._pending and self._pending[0].done()):
            self._pending.popleft().result()

    def _saved(self) -> dict[int, Path]:
        """A save that is killed while it replaces a step leaves the earlier save as "<step>.old"."""
        folders = sorted((marker.parent for marker in self._folder.glob(f"*/{_MARKER}")), reverse=True)
        return {int(name): folder for folder in folders if (name := folder.name.removesuffix(".old")).isdecimal()}

    def _write(self, step: int, state_dict: dict[str, Any]) -> None:
        draft, is_first = self._folder / f"{step}.partial", topology.current().rank == 0
        if is_first:
            for stale in self._folder.glob("[0-9]*.partial"):
                shutil.rmtree(stale)
        self._meet()
        writer = dcp.FileSystemWriter(draft, thread_count=self._threads)
        dcp.save(state_dict, storage_writer=writer, planner=planners.SavePlanner(), **self._peers)
        if is_first:
            self._commit(step, draft)
        self._meet()

    def _meet(self) -> None:
        if self._group is not None:
            dist.barrier(self._group)

    def _commit(self, step: int, draft: Path) -> None:
        with files.replacing(draft / _MARKER) as file:
            file.write(json.dumps({"format": FORMAT, "saved_at_ns": time.time_ns()}).encode())
        final, old = self._folder / str(step), self._folder / f"{step}.old"
        if final.exists():
            self._remove(old)
            final.rename(old)
        draft.rename(final)
        self._remove(old)
        oldest_first = sorted(self._saved().values(), key=lambda folder: _marker(folder)["saved_at_ns"])
        for folder in oldest_first[: -self._max_to_keep]:
            self._remove(folder)

    def _remove(self, folder: Path) -> None:
        if folder.exists():
            shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}.removed.partial")))


def _freeze(item: object) -> object:
    return planners.snapshot(item) if isinstance(item, torch.Tensor) else copy.deepcopy(item)


def _marker(folder: Path) -> dict[str, int]:
    try:
        marker: dict[str, int] = json.loads((folder / _MARKER).read_bytes())
    except ValueError as error:
        raise ValueError(f"{folder / _MARKER} is damaged: {error}") from None
    return marker

"""What the collectives of `torch.distributed` return."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor


class Recorded(dist.Work):
    """A collective is recorded in order with everything else, so there is nothing to wait for."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        """The time limit cannot matter, since the collective runs in a later program."""
        return True

    def is_completed(self) -> bool:
        return self.wait()

    is_success = is_completed

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self.result())
        return future

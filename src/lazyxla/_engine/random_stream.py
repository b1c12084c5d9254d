"""The device's random state: one 64-bit integer on the host, which each random op takes and advances."""

import threading
from collections.abc import Iterable

import torch

from lazyxla._ir.numbers import SEED_STEP

_MODULUS = 1 << 64
_INVERSE_STEP = pow(SEED_STEP, -1, _MODULUS)


class RandomStream:
    """The state of the device, or of one `torch.Generator("xla")`. A draw costs no work on the device."""

    def __init__(self, state: int) -> None:
        self._lock = threading.RLock()  # A signal handler may draw too.
        self.seed(state)

    def seed(self, state: int) -> None:
        if not -_MODULUS // 2 <= state < _MODULUS:
            raise RuntimeError(f"A seed must fit in 64 bits, but got {state}")
        self.initial_seed = self.state = state % _MODULUS

    def draw(self) -> int:
        """The seed for the next random op."""
        return seed_of(self.skip(1))

    def skip(self, draws: int) -> int:
        """Moves on as this many random ops would, and returns the new state."""
        with self._lock:
            self.state = state = (self.state + draws * SEED_STEP) % _MODULUS
        return state

    def draw_some(self, draws: Iterable[int], total: int) -> list[int]:
        """Moves on by `total` random ops, and gives the seeds of those with these numbers. The first is number 1."""
        end = self.skip(total)
        return [seed_of((end + (draw - total) * SEED_STEP) % _MODULUS) for draw in draws]

    def save(self) -> torch.Tensor:
        return torch.tensor(list(self.state.to_bytes(8, "little")), dtype=torch.uint8, device="cpu")

    def restore(self, saved: torch.Tensor) -> None:
        if not isinstance(saved, torch.Tensor) or saved.dtype != torch.uint8 or saved.shape != (8,):
            raise RuntimeError("The xla random state is a uint8 tensor of 8 elements, as get_rng_state returns")
        self.state = int.from_bytes(bytes(saved.tolist()), "little")


def seed_of(state: int) -> int:
    """A state as the signed 64-bit integer that an op takes."""
    return state - _MODULUS // 2


def state_of(seed: int) -> int:
    return seed + _MODULUS // 2


def draws_between(earlier: int, later: int) -> int:
    """How many random ops lead from one state to the other."""
    return (later - earlier) * _INVERSE_STEP % _MODULUS

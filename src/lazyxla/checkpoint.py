"""Sharded checkpoints through `torch.distributed.checkpoint`. It is slow to import, so import this module by name."""

from lazyxla._spmd.manager import CheckpointManager
from lazyxla._spmd.planners import LoadPlanner, SavePlanner, prime_optimizer

__all__ = ["CheckpointManager", "LoadPlanner", "SavePlanner", "prime_optimizer"]

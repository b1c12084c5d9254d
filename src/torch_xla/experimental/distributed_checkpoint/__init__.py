"""Sharded checkpoints through `torch.distributed.checkpoint`."""

from lazyxla.checkpoint import CheckpointManager, prime_optimizer
from lazyxla.checkpoint import LoadPlanner as SPMDLoadPlanner
from lazyxla.checkpoint import SavePlanner as SPMDSavePlanner

__all__ = ["CheckpointManager", "SPMDLoadPlanner", "SPMDSavePlanner", "prime_optimizer"]

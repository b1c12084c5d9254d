"""Fully sharded data parallelism under SPMD."""

from lazyxla.spmd import FullyShardedDataParallel as SpmdFullyShardedDataParallel

__all__ = ["SpmdFullyShardedDataParallel"]

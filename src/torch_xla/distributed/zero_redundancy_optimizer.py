"""An optimizer whose state is split among the ranks."""

from lazyxla.distributed import ZeroRedundancyOptimizer

__all__ = ["ZeroRedundancyOptimizer"]

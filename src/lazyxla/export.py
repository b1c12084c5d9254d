"""`torch.export` programs as StableHLO: to read, to call, to save and to load."""

from lazyxla._export.conversion import to_stablehlo
from lazyxla._export.module import StableHLOModule

__all__ = ["StableHLOModule", "load", "to_stablehlo"]

load = StableHLOModule.load

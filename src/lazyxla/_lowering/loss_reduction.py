"""ATen's numbers for the "none", "mean" and "sum" that a loss takes as its `reduction`."""

NONE, MEAN, SUM = range(3)

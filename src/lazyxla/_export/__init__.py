"""`torch.export` programs as StableHLO."""

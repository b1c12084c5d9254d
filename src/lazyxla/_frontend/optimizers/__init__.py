"""How `torch.optim` runs on the device, so that a step is one program and is cheap to record."""

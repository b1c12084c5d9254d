"""Training across processes, one for each device."""

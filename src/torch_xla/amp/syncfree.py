"""Optimizers whose `step` takes `found_inf` without reading it."""

from lazyxla.amp import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW"]

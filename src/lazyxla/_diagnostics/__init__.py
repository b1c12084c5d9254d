"""Counters and timings."""

"""This process's resident memory, on Linux."""

from pathlib import Path


def _status_mb(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def now_mb() -> float:
    return _status_mb("VmRSS")


def peak_mb() -> float:
    return _status_mb("VmHWM")


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")

"""Resident memory over a long run of `mlp`. Prints JSON."""

import json
import os
from pathlib import Path

import lazyxla
from benchmarks.models import mlp

FIRST, LAST = 100, 2000


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def main() -> None:
    model, make_optimizer, make_batch = mlp()
    optimizer = make_optimizer(model.to("xla").parameters(), lr=1e-3)
    resident = {}
    for step in range(1, LAST + 1):
        optimizer.zero_grad()
        model(*lazyxla.to_device(make_batch())).backward()
        optimizer.step()
        if step in (FIRST, LAST):
            lazyxla.wait()
            resident[step] = resident_bytes()
    print(json.dumps({"first_mb": resident[FIRST] / 1e6, "last_mb": resident[LAST] / 1e6}))


if __name__ == "__main__":
    main()

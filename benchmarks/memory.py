"""Resident memory over a long run of `mlp`. Prints JSON."""

import json

import lazyxla
from benchmarks import resident
from benchmarks.models import mlp

FIRST, LAST = 100, 2000


def main() -> None:
    model, make_optimizer, make_batch = mlp()
    optimizer = make_optimizer(model.to("xla").parameters(), lr=1e-3)
    sizes = {}
    for step in range(1, LAST + 1):
        optimizer.zero_grad()
        model(*lazyxla.to_device(make_batch())).backward()
        optimizer.step()
        if step in (FIRST, LAST):
            lazyxla.wait()
            sizes[step] = resident.now_mb()
    print(json.dumps({"first_mb": sizes[FIRST], "last_mb": sizes[LAST]}))


if __name__ == "__main__":
    main()

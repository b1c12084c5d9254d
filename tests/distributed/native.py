"""Launches cases of PyTorch's own distributed APIs: `python native.py NAME...`, by `spawn` or under `torchrun`."""

import importlib
import sys

from launches import run_cases

import lazyxla
from lazyxla import distributed

CASES = {}
for topic in "message", "ddp", "dtensor", "fsdp":
    CASES |= vars(importlib.import_module(f"distributed.{topic}_programs"))


def main(rank, names):
    def run(name):
        CASES[name](rank, distributed.world_size())
        lazyxla.sync(wait=True)

    run_cases(names, run)


if __name__ == "__main__":
    distributed.spawn(main, (sys.argv[1:],), start_method="fork")

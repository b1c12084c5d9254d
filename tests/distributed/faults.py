"""Jobs that go wrong: `python faults.py NAME`. Each rank first prints its process id."""

import atexit
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from plugins.forms import forms_of

import torch_xla
import torch_xla.core.xla_model as xm


def reduce(size=4, dtype=torch.float32):
    return xm.all_reduce(xm.REDUCE_SUM, torch.ones(size, dtype=dtype, device="xla")).cpu()


def raises(rank):
    if rank == 1:
        raise KeyError("rank one gave up")
    reduce()


def killed(rank):
    os.kill(os.getpid(), signal.SIGKILL) if rank == 1 else reduce()


def exits(rank):
    os._exit(0) if rank == 1 else reduce()


def returns(rank):
    rank == 1 or reduce()


def shapes_on_a_gpu(rank):
    """No branch skips the collective there. This one completes, since both ranks move equally many bytes."""
    with forms_of("cuda"):
        reduce([(4,), (2, 2)][rank])


def cached_shapes(rank):
    reduce(4), reduce(6)
    reduce(4 + 2 * rank)


def dtypes(rank):
    reduce(4, torch.int32 if rank else torch.float32)


def kinds_unread(rank):
    x = torch.ones(4, device="xla")
    xm.all_gather(x) if rank else xm.all_reduce(xm.REDUCE_SUM, x)


def host_and_device(rank):
    xm.rendezvous("epoch") if rank else reduce()


def message_sizes(rank):
    dist.init_process_group("xla", init_method="xla://")
    x = torch.ones(4 + 2 * rank, device="xla")
    dist.recv(x, 0, tag=3) if rank else dist.send(x, 1, tag=3)


def never_sends(rank):
    dist.init_process_group("xla", init_method="xla://")
    rank == 0 or dist.recv(torch.ones(4, device="xla"), 0, tag=3)


def waits(rank):
    time.sleep(600) if rank else reduce()


def saves_when_stopped(rank):
    """Rank 0 is the slower to save, after SIGTERM or after Ctrl-C."""

    def save(*_):
        time.sleep(0 if rank else 2)
        os.write(1, f"rank {rank} saved\n".encode())
        sys.exit(143)

    signal.signal(signal.SIGTERM, save)
    try:
        os.write(1, b"ready\n")
        time.sleep(600)
    except KeyboardInterrupt:
        save()


def main(rank, name):
    os.write(1, f"{os.getpid()}\n".encode())
    xm.rendezvous("started")
    globals()[name](rank)


if __name__ == "__main__":
    if "--exit-handler" in sys.argv:
        atexit.register(os.write, 2, b"the exit handler ran\n")
    torch_xla.launch(main, (sys.argv[1],), start_method="fork")

"""Importing this registers the init method "pjrt://", the earlier name of "xla://"."""

import torch.distributed as dist

dist.register_rendezvous_handler(
    "pjrt", lambda url, **options: dist.rendezvous(f"xla{url.removeprefix('pjrt')}", **options)
)

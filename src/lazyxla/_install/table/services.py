"""The rows that give the device what PyTorch offers for any accelerator: generators, memory figures and precision."""

import torch

from lazyxla import _torch_private
from lazyxla._frontend import generator
from lazyxla._install import (
    autocast_regions,
    device,
    precision_flags,
)
from lazyxla._install.change import Change, Set, Wrap

CHANGES = (
    Change(
        what="`torch.accelerator` answers `synchronize`, `empty_cache` and `memory_stats` from `torch.xla`.",
        why="A device written in Python has no hook for them, and no allocator in C++.",
        test="test_torch_accelerator_names_the_device",
        how=[
            Wrap(device.ask_device_module, "torch.accelerator.synchronize"),
            Wrap(device.ask_device_module, "torch.accelerator.empty_cache", "torch.accelerator.memory.empty_cache"),
            Wrap(device.ask_device_module, "torch.accelerator.memory_stats", "torch.accelerator.memory.memory_stats"),
        ],
    ),
    Change(
        what="From torch 2.14, `torch.accelerator.random` answers `initial_seed` and `get_rng_state` from `torch.xla`.",
        why="The device has no generator in C++.",
        test="test_torch_accelerator_gives_the_random_state",
        how=[
            Wrap(device.ask_device_module, "torch.accelerator.random.initial_seed"),
            Wrap(device.ask_device_module, "torch.accelerator.random.get_rng_state"),
        ],
        is_needed=hasattr(torch.accelerator, "random"),
    ),
    Change(
        what="`torch.Generator` is a subclass that passes for the original, and builds the original for other devices.",
        why='PyTorch has no hook in Python for `torch.Generator("xla")`.',
        test="test_a_generator_is_a_stream_of_its_own",
        how=[Set(generator.Generator, "torch.Generator")],
    ),
    Change(
        what='Each thread, and each `torch.autocast("xla")`, starts with bfloat16 as the device\'s autocast dtype.',
        why="PyTorch keeps that dtype for each thread, and starts it at float16 for an outside device.",
        test="test_the_default_is_bfloat16_in_every_thread",
        how=[
            autocast_regions.set_default_dtype,
            Wrap(autocast_regions.start_thread, "threading.Thread._bootstrap_inner"),
            Wrap(autocast_regions.make_region, "torch.autocast.__init__"),
        ],
    ),
    Change(
        what="Setting `torch.set_float32_matmul_precision` or a TF32 flag also sets an accelerator's precision.",
        why="What is pending must first run at the earlier precision, and cuDNN's default is no request for TF32.",
        test="test_pytorchs_flags_set_the_precision",
        how=[
            precision_flags.follow,
            Wrap(precision_flags.set_flags, *_torch_private.SET_PRECISION),
            precision_flags.watch_cudnn_flag,
        ],
    ),
)

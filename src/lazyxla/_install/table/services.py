"""The rows that give the device what PyTorch offers for any accelerator: streams, generators, memory and precision."""

import torch

from lazyxla import _torch_private
from lazyxla._frontend import generator, streams
from lazyxla._frontend.substitutes import substitute
from lazyxla._install import (
    autocast_regions,
    device,
    precision_flags,
)
from lazyxla._install.change import Change, Set, Wrap
from lazyxla._torch_private import pinning

_OF_THE_DEVICE = ("synchronize", "current_stream", "get_device_capability")
_OF_MEMORY = """empty_cache empty_host_cache get_memory_info memory_stats reset_accumulated_memory_stats
    reset_peak_memory_stats"""

CHANGES = (
    Change(
        what="`torch.accelerator` answers `synchronize`, `current_stream`, `get_device_capability` and the functions "
        "for memory from `torch.xla`.",
        why="A device written in Python has no hook for them, and no allocator in C++.",
        test="test_torch_accelerator_names_the_device",
        how=[
            *(Wrap(device.ask_device_module, f"torch.accelerator.{name}") for name in _OF_THE_DEVICE),
            *(
                Wrap(device.ask_device_module, f"torch.accelerator.{name}", f"torch.accelerator.memory.{name}")
                for name in _OF_MEMORY.split()
                if hasattr(torch.accelerator, name)
            ),
        ],
    ),
    Change(
        what="`torch.Stream` and `torch.Event` are subclasses that pass for the originals, and build the originals for "
        "other devices.",
        why="For a device written in Python, PyTorch's own can neither wait nor keep time.",
        test="test_events_with_timing_enclose_their_work",
        how=[
            Set(substitute(streams.BuiltinStream, streams.build_stream), "torch.Stream"),
            Set(substitute(streams.BuiltinEvent, streams.build_event), "torch.Event"),
        ],
    ),
    Change(
        what="The device's hooks in C++ give the CPU's allocator for pinned memory, if torch's headers allow it.",
        why="A factory with `pin_memory=True` would raise, and PyTorch does not ask Python for that allocator.",
        test="test_a_pinned_factory_gives_an_ordinary_tensor",
        how=[pinning.pin_with_the_cpus_allocator],
        is_needed=pinning.has_known_layout(),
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

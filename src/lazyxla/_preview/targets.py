"""The accelerators that a script can be previewed for, and JAX devices that stand for them."""

import os
from typing import NamedTuple

import jax
from jax.experimental import topologies

from lazyxla import _jax_private, _requirements
from lazyxla._jax_private import Device
from lazyxla._lowering.options import Chip


class Target(NamedTuple):
    """An accelerator, as far as it can be known without one."""

    label: str
    platform: str
    chip: Chip
    memory_bytes: int
    #: XLA's `GpuTargetConfigProto`, with which it compiles without the card. None if programs are only lowered.
    description: str | None = None


#: Before the name of a kernel, this hides it from XLA.
DISGUISE = "unplanned."

_H100_BYTES = 80 * 10**9
#: The card's published figures.
_H100 = f"""
gpu_device_info {{
    core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
    threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
    shared_memory_per_block: {48 << 10} shared_memory_per_block_optin: {227 << 10} shared_memory_per_core: {228 << 10}
    registers_per_core_limit: {1 << 16} registers_per_block_limit: {1 << 16}
    block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
    l2_cache_size: {50 << 20} memory_bandwidth: {3350 * 10**9} device_memory_size: {_H100_BYTES}
    cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
}}
platform_name: "CUDA" device_description_str: "H100"
dnn_version_info {{ major: 9 minor: 10 }} runtime_version {{ major: 13 }}
"""

TARGETS = {
    "h100": Target("an H100", "cuda", Chip("NVIDIA H100", (9, 0)), _H100_BYTES, _H100),
    "tpu": Target("a TPU", "tpu", Chip("TPU v5 lite"), 16 * 10**9),
}


def problem_with(target: Target) -> str | None:
    """Why programs cannot be compiled for the target here, if they cannot."""
    if target.description is None or _requirements.plugin_problem(target.platform) is None:
        return None
    return (
        f"compiling for {target.label} needs lazyxla's cuda extra, though no GPU or driver. "
        f"Run: {_requirements.install_command(target.platform)}\nOr pass --lower-only, which reports no memory."
    )


def flags_without_a_card() -> dict[str, object]:
    flags: dict[str, object] = {"xla_gpu_autotune_level": 0}  # Autotuning times kernels on the card.
    return flags | {"xla_gpu_mock_custom_calls": True} if _plans_attention() else flags


def _plans_attention() -> bool:
    """Whether XLA asks cuDNN to plan each attention kernel, which needs a driver. Older releases skip that."""
    return _requirements.jaxlib_release() >= (0, 12)


def devices_of(target: Target, count: int) -> list[Device]:
    """Devices for the shardings of the target's programs. No accelerator of this machine is started."""
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # The check needs a driver.
    jax.config.update("jax_platforms", "cpu")
    if count > 1:
        jax.config.update("jax_num_cpu_devices", count)
    on_the_host = jax.devices("cpu")
    if target.description is None:
        return on_the_host
    if _plans_attention():
        _jax_private.rename_cudnn_attention(DISGUISE)
    found = topologies.get_topology_desc(
        target.label, "cuda", target_config=target.description, topology=f"1x1x{count}"
    )
    return found.devices

"""Every use of a private JAX name. `_requirements.py` reads this file, to name what a newer JAX lacks."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import jax
import numpy as np
import numpy.typing as npt
from jax._src import config, distributed, hardware_utils, xla_bridge
from jax._src.clusters import cloud_tpu_cluster
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.interpreters import mlir, pxla
from jax._src.lax import lax as lax_internal
from jax._src.lax import parallel
from jax._src.lib import _jax  # type: ignore[attr-defined]
from jax.extend.core import Primitive
from jax.typing import ArrayLike

#: JAX ships no annotations for its devices.
Device: TypeAlias = Any


def weaken(x: ArrayLike) -> jax.Array:
    """`x` with a weak type, so that it promotes as a Python number does."""
    dtype = jax.numpy.result_type(x)
    weak: jax.Array = lax_internal._convert_element_type(x, dtype, weak_type=dtype != np.bool_)
    return weak


def embedding_constants() -> AbstractContextManager[None]:
    """JAX 0.12 would pass large constants as hidden arguments, so a program's text would no longer identify it."""
    setting: AbstractContextManager[None] = config.embedded_constants_max_bytes(sys.maxsize)
    return setting


_abstract = functools.lru_cache(256)(jax.core.ShapedArray)


def put(host: npt.NDArray[np.generic], sharding: jax.sharding.Sharding, devices: list[Device]) -> jax.Array:
    """`jax.device_put` of a whole array to each device, with 64-bit types, and quicker. The result may alias `host`."""
    shape = _abstract(host.shape, host.dtype)
    array: jax.Array = pxla.batched_device_put(shape, sharding, [host] * len(devices), devices, enable_x64=True)
    return array


def listen_for_cpu_collectives_on(address: str) -> None:
    """Gives gloo its address. Call this before the CPU backend starts."""

    def make_client() -> object:
        client = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(distributed_client=client, hostname=address))

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def replace_cpu_collectives(axis: str, **replacements: Callable[..., jax.Array]) -> None:
    """On the CPU, lowers these collectives over `axis` as calls of their replacements. Other axes keep XLA's own."""
    primitives = {
        "psum": parallel.psum_p,
        "all_gather": parallel.all_gather_p,
        "reduce_scatter": parallel.reduce_scatter_p,
        "all_to_all": parallel.all_to_all_p,
        "ppermute": parallel.ppermute_p,
    }
    for name, replacement in replacements.items():
        _replace_cpu_collective(primitives[name], axis, replacement)


def _replace_cpu_collective(primitive: Primitive, axis: str, replacement: Callable[..., jax.Array]) -> None:
    original = mlir._lowerings[primitive].rule
    axis_parameter = "axes" if primitive is parallel.psum_p else "axis_name"

    def lower(ctx: mlir.LoweringRuleContext, x: Any, **parameters: object) -> Any:
        if parameters[axis_parameter] not in (axis, (axis,)):
            return original(ctx, x, **parameters)
        del parameters[axis_parameter]
        return mlir.lower_fun(replacement, multiple_results=False)(ctx, x, **parameters)

    mlir.register_lowering(primitive, lower, platform="cpu")


def cudnn_attention(
    operands: Sequence[jax.Array],
    bias: jax.Array | None,
    scale: float,
    is_causal: bool,
    has_rows_first: bool,
    backward_from: Sequence[jax.Array] = (),
) -> Sequence[jax.Array]:
    """The output and the logsumexp, or given those two and the output's gradient, the operands' gradients.

    JAX's public function keeps the logsumexp to itself, and asks a GPU of this machine what it can do.
    """
    unused = jax.numpy.zeros(0, operands[0].dtype)
    function: Any = cudnn._dot_product_attention_bwd_impl if backward_from else cudnn._dot_product_attention_fwd_impl
    options = {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        # Whether there is a bias, and whether its gradient is wanted.
        "variadic_args": (bias is not None, False),
        "mask_type": cudnn.MaskType.CAUSAL if is_causal else cudnn.MaskType.NO_MASK,
        "layout": (cudnn.AttentionLayout.BTNH if has_rows_first else cudnn.AttentionLayout.BNTH).value,
        "sliding_window_length": None,
    }
    if not backward_from:
        options["is_training"] = True
    if "score_mod" in inspect.signature(function).parameters:
        options |= {"score_mod": None, "score_mod_args": ()}
    # The six that are unused describe packed sequences and paged caches.
    results: Sequence[jax.Array] = function(
        *operands, unused if bias is None else bias, *[unused] * 6, *backward_from, **options
    )
    return results


def rename_cudnn_attention(prefix: str) -> None:
    """From now on, JAX calls each of cuDNN's attention kernels by a name that begins with `prefix`."""
    name_of: Any = cudnn.get_custom_call_name
    vars(cudnn)["get_custom_call_name"] = lambda *args, **kwargs: prefix + name_of(*args, **kwargs)


def pallas_attention(
    operands: Sequence[jax.Array],
    segments: Sequence[jax.Array] | None,
    scale: float,
    is_causal: bool,
    block: int,
    backward_from: Sequence[jax.Array] = (),
) -> Sequence[jax.Array]:
    """The output and each row's sum and peak, or given those and the output's gradient, the operands' gradients."""
    from jax.experimental.pallas.ops.tpu import flash_attention  # Pallas takes long to import.

    kernel: Any = flash_attention
    blocks = kernel.BlockSizes(
        **{field.name: block for field in dataclasses.fields(kernel.BlockSizes)} | {"block_b": 1}
    )
    inputs = *operands, None, segments and kernel.SegmentIds(*segments)
    if not backward_from:
        return list(kernel._flash_attention_impl(*inputs, True, is_causal, scale, 1, block, block, block, False))
    *saved, grad = backward_from
    return list(kernel._flash_attention_bwd(False, is_causal, scale, blocks, False, (*inputs, *saved), grad)[:3])


def is_interpreting_pallas() -> bool:
    return bool(config.pallas_tpu_interpret_mode_context_manager.value)


@contextmanager
def interpreting_pallas(is_on: bool) -> Iterator[None]:
    """Pallas kernels that are traced inside become plain loops, which run on any platform."""
    setting = config.pallas_tpu_interpret_mode_context_manager
    before = setting.swap_local(setting.value or is_on or None)
    try:
        yield
    finally:
        setting.set_local(before)


def calls_python(compiled: jax.stages.Compiled) -> bool:
    """Whether a program has callbacks, which mean nothing in another process."""
    executable: Any = compiled._executable
    return bool(executable.unsafe_call.has_host_callbacks)


def stablehlo_bytecode(lowered: jax.stages.Lowered) -> bytes:
    module: Any = lowered.compiler_ir("stablehlo")
    return mlir.module_to_bytecode(module)


def backends_have_started() -> bool:
    return xla_bridge.backends_are_initialized()


def count_tpu_chips() -> int:
    """Those on this machine's PCI bus."""
    count: int = hardware_utils.num_available_tpu_chips_and_device_id()[0]
    return count


def has_nvidia_gpu() -> bool:
    return hardware_utils.has_visible_nvidia_gpu()


def cloud_tpu_workers() -> tuple[list[str], int] | None:
    """The hosts of a Cloud TPU VM's slice, and this one's number. JAX asks only if the machine has a TPU."""
    cluster = cloud_tpu_cluster.GceTpuCluster
    if not cluster.is_env_present():
        return None
    return cluster._get_worker_list_in_slice(), cluster._get_process_id_in_slice()


def cloud_tpu_setting(name: str) -> str | None:
    is_on_a_tpu_vm = cloud_tpu_cluster.GceTpuCluster.is_env_present()
    return cloud_tpu_cluster.get_tpu_env_value_from_metadata(name) if is_on_a_tpu_vm else None


def devices_of(lowered: jax.stages.Lowered) -> list[Device]:
    """The devices that a program runs on, in its order."""
    lowering: Any = lowered._lowering
    return list(lowering._device_list)

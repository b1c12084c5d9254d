"""Kernels that programs for TPUs call by name. Each runs on every platform."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
import torch.nn.functional as F
from torch import Tensor

from lazyxla import _jax_private, _torch_private
from lazyxla._distributed.manual_sharding import LocalTensor
from lazyxla._engine.engine import engine
from lazyxla._frontend import storage
from lazyxla._frontend.kernels import attention, own_attention
from lazyxla._spmd import mesh as meshes
from lazyxla._spmd.mesh import Mesh, PartitionSpec
from lazyxla._spmd.tensors import mark_sharding_with_gradients
from lazyxla._staging.interop import call_jax

__all__ = ["flash_attention", "gmm", "make_kernel_from_pallas", "tgmm"]

#: `torch._grouped_mm` takes only rows that start at multiples of this many bytes.
_ROW_ALIGNMENT = 16


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    sm_scale: float = 1.0,
    *,
    ab: Tensor | None = None,
    partition_spec: PartitionSpec | None = None,
    mesh: Mesh | None = None,
) -> Tensor:
    """`softmax((q @ k.mT + ab) * sm_scale) @ v` in linear memory, for tensors `[batch, heads, length, features]`.

    Args:
        q_segment_ids: `[batch, length]`, as is `kv_segment_ids`. A query sees only the keys with its own id, and gives
            zeros if there is none.
        partition_spec: under SPMD, how to divide the operands and the result over `mesh`, or over the global mesh.
    """
    if ab is not None and not ab.is_floating_point():
        raise TypeError(f"flash_attention adds ab to the scores, so it cannot be {ab.dtype}")
    if not attention.is_regular(q, k, v, ab, grouped=True):
        given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in (q, k, v, ab) if x is not None)
        raise ValueError(
            "flash_attention needs q, k and v of one float dtype, in the shape [batch, heads, length, features] and "
            f"not empty, and an ab that broadcasts to the scores, but got {given}"
        )
    if elsewhere := [x for x in (q, k, v, ab) if x is not None and x.device.type != "xla"]:
        raise storage.wrong_device(elsewhere[0])
    divided = functools.partial(_divided, partition_spec, mesh)
    bias = ab if ab is None or sm_scale == 1 else ab.to(torch.promote_types(ab.dtype, torch.float32)) * sm_scale
    segments = _segments(q, k, q_segment_ids, kv_segment_ids)
    output = own_attention.attend(
        divided(q), divided(k), divided(v), bias, 0.0, causal, float(sm_scale), segments=segments
    )
    return divided(output)


def _segments(q: Tensor, k: Tensor, of_queries: Tensor | None, of_keys: Tensor | None) -> tuple[Tensor, Tensor] | None:
    if of_queries is None and of_keys is None:
        return None
    if of_queries is None or of_keys is None:
        raise ValueError("flash_attention needs both q_segment_ids and kv_segment_ids, or neither")
    for ids, x in (of_queries, q), (of_keys, k):
        if ids.shape != (x.shape[0], x.shape[2]):
            raise ValueError(f"Segment ids must have the shape {[x.shape[0], x.shape[2]]}, but got {list(ids.shape)}")
    return _as_int32(of_queries.to(q.device))[:, None, :, None], _as_int32(of_keys.to(q.device))[:, None, None]


def _as_int32(ids: Tensor) -> Tensor:
    if ids.dtype != torch.int32:
        _torch_private.assert_later((ids.int() == ids).all(), "Segment ids must be integers that fit 32 bits")
    return ids.int()


def _divided(spec: PartitionSpec | None, mesh: Mesh | None, x: Tensor) -> Tensor:
    if spec is None:
        return x
    if (mesh := mesh or meshes.get_global_mesh()) is None:
        raise ValueError("A partition_spec needs a mesh, or an earlier call of set_global_mesh")
    return mark_sharding_with_gradients(x, mesh, spec)


def gmm(lhs: Tensor, rhs: Tensor, group_sizes: Tensor, tiling: object = None, transpose_rhs: bool = False) -> Tensor:
    """Multiplies each run of `group_sizes[i]` rows of `lhs` by the matrix `rhs[i]`. Rows that are left over give zeros.

    `tiling` cannot matter, since it never changes the result and the compiler chooses the tiles.
    """
    rhs = rhs.mT if transpose_rhs and rhs.ndim == 3 else rhs
    if (lhs.ndim, rhs.ndim, group_sizes.shape) != (2, 3, rhs.shape[:1]) or lhs.shape[1] != rhs.shape[1]:
        raise _bad_shapes("gmm", "[m, k], [groups, k, n] and [groups]", lhs, rhs, group_sizes)
    return _by_group(_RowsByGroup, lhs, rhs, _ends(group_sizes, lhs))


def tgmm(lhs: Tensor, rhs: Tensor, group_sizes: Tensor, tiling: object = None) -> Tensor:
    """For each group, its columns of `lhs` times its rows of `rhs`. It is the gradient of `gmm`'s matrices."""
    if (lhs.ndim, rhs.ndim, group_sizes.ndim) != (2, 2, 1) or lhs.shape[1] != rhs.shape[0]:
        raise _bad_shapes("tgmm", "[k, m], [m, n] and [groups]", lhs, rhs, group_sizes)
    return _by_group(_SumsByGroup, lhs.T, rhs, _ends(group_sizes, rhs))


def _by_group(function: Any, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    product: Tensor = function.apply(a, b, ends)
    return product


def _bad_shapes(name: str, wanted: str, *given: Tensor) -> ValueError:
    return ValueError(f"{name} needs the shapes {wanted}, but got {', '.join(str(list(x.shape)) for x in given)}")


def _ends(group_sizes: Tensor, rows: Tensor) -> Tensor:
    if group_sizes.is_floating_point():
        raise TypeError(f"group_sizes must be integers, but got {group_sizes.dtype}")
    sizes = group_sizes.to(rows.device)
    is_valid = (sizes >= 0).all() & (sizes.sum() <= rows.shape[0])
    _torch_private.assert_later(is_valid, "group_sizes must not be negative, nor add up to more than the rows")
    return sizes.cumsum(0, dtype=torch.int32)


def _aligned(x: Tensor, axes: int = 1) -> Tensor:
    """Contiguous, with zeros after each of the last `axes` dimensions."""
    step = _ROW_ALIGNMENT // x.element_size()
    widths = [width for size in x.shape[: -axes - 1 : -1] for width in (0, -size % step)]
    return (F.pad(x, widths) if any(widths) else x).contiguous()


class _RowsByGroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows, matrices, ends)
        return _torch_private.grouped_mm(_aligned(rows), _aligned(matrices, 2), ends)[
            :, : matrices.shape[2]
        ].contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, matrices, ends = ctx.saved_tensors
        return _by_group(_RowsByGroup, grad, matrices.mT, ends), _by_group(_SumsByGroup, rows, grad, ends), None


class _SumsByGroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(left, right, ends)
        sums = _torch_private.grouped_mm(_aligned(left).T, _aligned(right), ends)
        return sums[:, : left.shape[1], : right.shape[1]].contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        left, right, ends = ctx.saved_tensors
        return _by_group(_RowsByGroup, right, grad.mT, ends), _by_group(_RowsByGroup, left, grad, ends), None


@functools.lru_cache(256)
def _on_each_device(kernel: Callable[..., Any], devices: int) -> Callable[..., Any]:
    """XLA cannot divide a Pallas kernel, so under SPMD each device runs all of it."""
    mesh = jax.sharding.AbstractMesh((devices,), ("devices",), (jax.sharding.AxisType.Auto,))

    @functools.wraps(kernel)
    def whole(*args: Any, **kwargs: Any) -> Any:
        return jax.shard_map(
            lambda: kernel(*args, **kwargs), mesh=mesh, in_specs=(), out_specs=jax.P(), check_vma=False
        )()

    return whole


def make_kernel_from_pallas(
    kernel: Callable[..., Any], output_shape_dtype_fn: Callable[..., Sequence[tuple[Sequence[int], torch.dtype]]]
) -> Callable[..., Any]:
    """A function on tensors, from a JAX function that calls Pallas kernels for a TPU. Elsewhere they are interpreted.

    `output_shape_dtype_fn(*args)` gives the shape and dtype of each result. The new function also takes
    `static_argnums` and `static_argnames`, which cannot matter: every argument but a tensor is a constant.
    """

    @_torch_private.hide_from_dynamo
    def on_tensors(*args: Any, static_argnums: object = None, static_argnames: object = None, **kwargs: Any) -> Any:
        target = engine.start()
        is_manual = any(isinstance(x, LocalTensor) for x in _torch_private.tree_leaves((args, kwargs)))
        is_replicated = target.mesh_devices and not is_manual
        function = _on_each_device(kernel, len(target.mesh_devices)) if is_replicated else kernel
        with _jax_private.interpreting_pallas(not target.chip.is_tpu):
            results = _torch_private.tree_leaves(call_jax(function, args, kwargs))
        declared = [(list(shape), dtype) for shape, dtype in output_shape_dtype_fn(*args)]
        if (shapes := [list(x.shape) for x in results]) != [shape for shape, _ in declared]:
            raise ValueError(
                f"The kernel's results have the shapes {shapes}, but output_shape_dtype_fn says {declared}"
            )
        results = [x.to(dtype) for x, (_, dtype) in zip(results, declared)]  # JAX sees int64 as int32, for one.
        return results[0] if len(results) == 1 else tuple(results)

    return on_tensors

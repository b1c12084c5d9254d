"""The interface of JAX's splash attention, on lazyxla's own attention."""

import ast
import dataclasses
import json
from typing import Any

from torch import Tensor

from lazyxla import spmd
from lazyxla.kernels import flash_attention


@dataclasses.dataclass(frozen=True)
class SplashAttentionConfig:
    """`mesh` is the `str` of a mesh. The fields that begin with `sa_` cannot matter: the kernel chooses its tiles."""

    sa_block_q: int = 2048
    sa_block_kv: int = 2048
    sa_block_kv_compute: int = 2048
    sa_block_q_dkv: int = 2048
    sa_block_kv_dkv: int = 2048
    sa_block_kv_dkv_compute: int = 2048
    sa_block_q_dq: int = 2048
    sa_block_kv_dq: int = 2048
    sa_use_fused_bwd_kernel: bool = True
    sa_q_layout: str = "HEAD_DIM_MINOR"
    sa_k_layout: str = "HEAD_DIM_MINOR"
    sa_v_layout: str = "HEAD_DIM_MINOR"
    mesh: str | None = None
    qkv_partition_spec: Any = (("data", "fsdp"), None, None, None)
    #: Cannot matter, as XLA divides the ids as it does the queries.
    segment_ids_partition_spec: Any = (("data", "fsdp"), None)
    attentiontype_local_sliding: bool = False
    slide_window_size: int | None = None

    def to_json(self) -> str:
        """The form that `splash_attention` takes."""
        return json.dumps(dataclasses.asdict(self))

    @staticmethod
    def from_json(json_str: str) -> "SplashAttentionConfig":
        """Reads what `to_json` wrote."""
        return SplashAttentionConfig(**json.loads(json_str))


def splash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: str,
    decoder_segment_ids: Tensor | None = None,
    causal: bool = True,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    """`flash_attention` with unscaled scores. A sliding window and a soft cap are refused."""
    settings = SplashAttentionConfig.from_json(config)
    if settings.attentiontype_local_sliding or attn_logits_soft_cap is not None:
        raise NotImplementedError("splash_attention has no sliding window and no soft cap. Use flex_attention.")
    mesh = spmd.Mesh(**ast.literal_eval(settings.mesh)) if settings.mesh else None
    spec = settings.qkv_partition_spec if mesh else None
    return flash_attention(q, k, v, causal, decoder_segment_ids, decoder_segment_ids, partition_spec=spec, mesh=mesh)

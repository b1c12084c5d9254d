"""Joins the checkpoints of an FSDP model's ranks into one state dict of the unwrapped model.

A rank's file holds `{"model": model.state_dict(), "shard_metadata": model.get_shard_metadata()}`, and anything else.
"""

import glob
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyxla._distributed import sharding
from lazyxla._distributed.groups import Group
from lazyxla._frontend import files

FORMAT_VERSION = 1


def metadata(group: Group, shards: Sequence[Mapping[str, object]], infix: str) -> dict[str, Any]:
    """A rank's "shard_metadata".

    Args:
        shards: each has its `keys` in the state dict, and the `names` and `shape` of the `parameters` in it.
        infix: what the wrappers add to the keys.
    """
    return sharding.header(FORMAT_VERSION, group) | {"shards": shards, "infix": infix}


def consolidate_checkpoints(
    ckpt_prefix: str, ckpt_suffix: str = "*.pth", save_path: str = "", save_model: bool = True
) -> tuple[dict[str, Tensor], str]:
    """Joins the files that begin with `ckpt_prefix` and end in the pattern `ckpt_suffix`.

    Returns the state dict and the path at which it was saved under the key "model", or "" if it was not.
    """
    target = str(save_path) or f"{ckpt_prefix}_consolidated.pth"
    pattern = glob.escape(str(ckpt_prefix)) + ckpt_suffix
    loaded = {path: _load(path) for path in sorted(glob.glob(pattern)) if path != target}
    loaded = {path: content for path, content in loaded.items() if "consolidated_format_version" not in content}
    if not loaded:
        raise FileNotFoundError(f"No shard matches {ckpt_prefix}{ckpt_suffix}")
    state = _join(_in_rank_order(loaded))
    if save_model:
        files.save({"model": state, "consolidated_format_version": FORMAT_VERSION}, target)
    return state, target if save_model else ""


def _load(path: str) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise RuntimeError(f"The shard {path} is truncated, damaged or not a checkpoint: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"The shard {path} holds a {type(content).__name__}, not a dict")
    return content


def _in_rank_order(loaded: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """The files' contents, by rank. Raises unless the files are exactly the shards of one save."""
    paths: dict[int, str] = {}
    first = next(iter(loaded))
    for path, content in loaded.items():
        about = content.get("shard_metadata")
        if not isinstance(about, dict) or "model" not in content:
            raise ValueError(f"The shard {path} lacks the keys 'model' and 'shard_metadata'")
        if about.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"The shard {path} has format {about.get('format_version')}, and this release reads {FORMAT_VERSION}"
            )
        if any(about[key] != loaded[first]["shard_metadata"][key] for key in ("world_size", "shards")):
            raise ValueError(f"The shards {first} and {path} are of different models or numbers of ranks")
        if paths.setdefault(about["rank"], path) != path:
            raise ValueError(f"{paths[about['rank']]} and {path} are both the shard of rank {about['rank']}")
    world_size = loaded[first]["shard_metadata"]["world_size"]
    if missing := [str(rank) for rank in range(world_size) if rank not in paths]:
        raise FileNotFoundError(
            f"The shard of rank {', '.join(missing)} (of {world_size} ranks) is missing. Found: {', '.join(loaded)}"
        )
    return [loaded[paths[rank]] for rank in range(world_size)]


def _join(ranks: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
    about = ranks[0]["shard_metadata"]
    shards = {key: shard for shard in about["shards"] for key in shard["keys"]}
    state: dict[str, Tensor] = OrderedDict()
    for key, value in ranks[0]["model"].items():
        if key not in shards:  # A buffer, which is taken from rank 0.
            state[key.replace(about["infix"], "")] = value
        elif key == shards[key]["keys"][0]:
            parameters = shards[key]["parameters"]
            rows = torch.stack([rank["model"][key] for rank in ranks])
            for parameter, whole in zip(parameters, sharding.from_rows(rows, [each["shape"] for each in parameters])):
                state.update(dict.fromkeys(parameter["names"], whole.clone()))
    return state

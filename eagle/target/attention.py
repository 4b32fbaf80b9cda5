"""Attention over the tree cache. Transformers calls it through its attention interface; the head calls it directly."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface

from eagle.target.cache import Pass, allocate

IMPLEMENTATION = "eagle_tree"


def write(step: Pass, layer: int, key: Tensor, value: Tensor) -> None:
    """Stores new keys and values, each [rows, kv heads, new, head_dim]."""
    if layer not in step.layers:
        step.layers[layer] = allocate(key, value, key.shape[0], step.capacity)
    keys, values = step.layers[layer]
    index = _index(step, key)
    if len(index) == 1:
        keys.index_copy_(2, index[0], key)
        values.index_copy_(2, index[0], value)
    else:
        keys.index_put_(index, key)
        values.index_put_(index, value)


def read(
    step: Pass,
    layer: int,
    query: Tensor,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """[rows, heads, new, head_dim] -> [rows, new, heads, head_dim]"""
    keys, values = step.layers[layer]
    width = step.visible.shape[2]
    keys, values = keys.narrow(2, 0, width), values.narrow(2, 0, width)
    rows, heads, new, size = query.shape
    group = heads // keys.shape[1]
    # Heads that share keys are stacked as extra queries, so the cache is read once and never repeated.
    query = query.reshape(rows, -1, group * new, size)
    mask = _mask(step, query, group, window)
    if softcap is None and sinks is None:
        output = F.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
    else:
        scores = query @ keys.mT * (scale or size**-0.5)
        scores = (scores if softcap is None else torch.tanh(scores / softcap) * softcap) + mask
        if sinks is not None:
            sinks = sinks.repeat_interleave(new).view(1, -1, group * new, 1).expand(rows, -1, -1, -1)
            scores = torch.cat([scores, sinks], dim=-1)
        output = scores.softmax(-1, dtype=torch.float32)[..., :width].to(values.dtype) @ values
    return output.reshape(rows, heads, new, -1).transpose(1, 2)


def _index(step: Pass, like: Tensor) -> tuple[Tensor, ...]:
    """The slots of a lone row, or (row, head, slot) for a batch."""
    rows, heads = like.shape[:2]
    key = ("index", like.device, heads)
    if key not in step.shared:
        slots, every = step.slots.to(like.device), torch.arange(max(rows, heads), device=like.device)
        step.shared[key] = (slots[0],) if rows == 1 else (every[:rows, None, None], every[:heads, None], slots[:, None])
    return step.shared[key]


def _mask(step: Pass, query: Tensor, group: int, window: int | None) -> Tensor:
    key = ("mask", query.device, query.dtype, group, window)
    if key not in step.shared:
        visible = step.visible
        if window is not None:
            visible = visible & (step.slot_positions[:, None] > step.positions[..., None] - window)
        mask = torch.where(visible.to(query.device), 0.0, -torch.inf).to(query.dtype)
        step.shared[key] = mask.repeat(1, group, 1).unsqueeze(1)
    return step.shared[key]


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    eagle_pass: Pass,
    eagle_windows: list[int | None],
    eagle_softcaps: bool,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    layer: Any = module.layer_idx
    softcap = softcap if eagle_softcaps else None
    write(eagle_pass, layer, key, value)
    return read(eagle_pass, layer, query, scaling, eagle_windows[layer], softcap, s_aux).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)

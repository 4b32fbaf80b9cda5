"""The head run over whole texts, several drafts deep, exactly as decoding would run it: EAGLE-3's training-time test.

Texts are packed end to end. This is the one place that shifts them: at step k, row t takes token t+1+k and its own
output of step k-1, at position t+k, and predicts token t+2+k. It attends to the step-0 keys of its text up to row t,
and to its own keys of steps 1..k. Rows from which decoding never drafts, a prompt's, give keys and values alone.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from eagle.head.module import Head

KEPT_KEYS = 512  # attention over more keys is computed again in the backward pass, so memory stays linear in length


@dataclass
class Packed:
    ids: Tensor  # [tokens]
    features: Tensor  # [tokens, the head's taps * width]
    positions: Tensor  # [tokens], within each text
    rows: Tensor  # [n]: every t where tokens t+1 and t+2 are both in an answer
    reach: Tensor  # [n]: for how many steps the row's prediction stays within that answer
    final: Tensor  # [n, width]: the target's final state at t+1, which gives its distribution for token t+2

    def to(self, device: torch.device) -> "Packed":
        return Packed(**{name: tensor.to(device, non_blocking=True) for name, tensor in vars(self).items()})

    def visible(self, own: slice, past: slice) -> Tensor:
        """[own, past]: does this drafting row see that token's step-0 key?"""
        rows = self.rows[own, None]
        distance = rows - torch.arange(past.start, past.stop, device=rows.device)
        return (distance >= 0) & (distance <= self.positions[rows])


def reach(mask: Tensor) -> Tensor:
    """For each row of one text, the number of steps that have a label."""
    index = torch.arange(len(mask) + 2)
    next_gap = torch.where(F.pad(mask, (0, 2)), len(index), index).flip(0).cummin(0).values.flip(0)
    return (next_gap[1:-1] - index[2:]).clamp(min=0)


def pack(texts: Sequence[Any], stored_taps: Sequence[int], taps: Sequence[int]) -> Packed:
    """`texts` have `ids`, `mask`, and `features` at `stored_taps`, of which the last is the final state."""
    stored = torch.cat([text.features for text in texts]).unflatten(1, (len(stored_taps), -1))
    reaches = torch.cat([reach(text.mask) for text in texts])
    rows = reaches.nonzero()[:, 0]
    return Packed(
        ids=torch.cat([text.ids for text in texts]),
        features=stored[:, [stored_taps.index(tap) for tap in taps]].flatten(1),
        positions=torch.cat([torch.arange(len(text.ids)) for text in texts]),
        rows=rows,
        reach=reaches[rows],
        final=stored[rows + 1, -1],
    )


def unroll(
    head: Head, embedding: Tensor, batch: Packed, steps: int, recompute: bool = False, attention: list | None = None
) -> Tensor:
    """What the LM head reads, [steps, n, width]. Row i at step k has the same label as row i+k at step 0.

    Each step appends to `attention` its queries [1, heads, n, head_dim] and the step-0 keys of all tokens.
    """
    dtype = head.fc.weight.dtype
    rows, spans = batch.rows, blocks(batch)
    state = head.first_state(batch.features.to(dtype))[None].to(dtype)
    x, residual = head.inputs(F.embedding(batch.ids.roll(-1), embedding).to(dtype)[None], state)
    pairs = [head.keys_values(x, head.rotary(state, batch.positions[None]))]
    x, residual = x[:, rows], residual[:, rows]
    outputs = []
    for step in range(steps):
        rope = head.rotary(state, batch.positions[rows][None] + step)
        if step:
            tokens = batch.ids[(rows + 1 + step).clamp(max=len(batch.ids) - 1)]
            x, residual = head.inputs(F.embedding(tokens, embedding).to(dtype)[None], state)
            pairs.append(head.keys_values(x, rope))
        attend = functools.partial(_attend, batch, spans, tuple(pairs), [] if attention is None else attention)
        if recompute:
            state, output = checkpoint(head.advance, x, residual, rope, attend, use_reentrant=False)
        else:
            state, output = head.advance(x, residual, rope, attend)
        outputs.append(output)
    return torch.cat(outputs)


def blocks(batch: Packed) -> list[tuple[slice, slice]]:
    """Runs of drafting rows, each with the run of step-0 keys that it can see."""
    size = 128 if batch.rows.device.type == "cpu" else 1024
    rows, starts = batch.rows.tolist(), (batch.rows - batch.positions[batch.rows]).tolist()
    return [(slice(i, i + size), slice(starts[i], rows[i : i + size][-1] + 1)) for i in range(0, len(rows), size)]


def _attend(
    batch: Packed, spans: list[tuple[slice, slice]], pairs: Sequence[tuple[Tensor, Tensor]], seen: list, query: Tensor
) -> Tensor:
    seen.append((query, pairs[0][0]))

    def attend_block(own: slice, past: slice) -> Tensor:
        keys, values = (
            torch.cat([pair[part][:, :, own if step else past] for step, pair in enumerate(pairs)], dim=2)
            for part in (0, 1)
        )
        rows = batch.rows[own]
        itself = torch.eye(len(rows), dtype=torch.bool, device=rows.device).repeat(1, len(pairs) - 1)
        visible = torch.cat([batch.visible(own, past), itself], dim=1)
        group = query.shape[1] // keys.shape[1]  # heads that share keys are stacked as extra queries
        stacked = query[:, :, own].reshape(1, keys.shape[1], -1, query.shape[3])
        output = F.scaled_dot_product_attention(stacked, keys, values, visible.repeat(group, 1))
        return output.reshape(1, query.shape[1], len(rows), -1).transpose(1, 2)

    recomputed = functools.partial(checkpoint, attend_block, use_reentrant=False)
    long = [torch.is_grad_enabled() and past.stop - past.start > KEPT_KEYS for _, past in spans]
    return torch.cat(
        [(recomputed if again else attend_block)(*block) for again, block in zip(long, spans, strict=True)], dim=1
    )

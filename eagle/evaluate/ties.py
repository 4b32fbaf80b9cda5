"""Two decodings of one prompt can part where two tokens tie to within rounding. Anywhere else, it is a fault."""

from os.path import commonprefix
from typing import Any

import torch

from eagle.decode.tree import Node, Tree
from eagle.model import Model


@torch.inference_mode()
def near_tie(
    model: Model, prompt: list[int], one: list[int], other: list[int], options: dict[str, Any], seed: int
) -> bool:
    """Would either token win where the answers part, with the stock logits nudged by their rounding error?"""
    at = len(commonprefix([one, other]))
    if at == min(len(one), len(other)):
        return False  # one of them stopped, or failed to
    ids = torch.tensor([prompt + one[:at]], device=model.device)
    logits = model.target(ids, use_cache=False).logits[:, -1:].float()
    nudge = max(2 * torch.finfo(model.target.dtype).eps, 5e-5) * float(logits.abs().max())
    options = options | {"attention_mask": torch.ones_like(ids), "max_new_tokens": 1}

    def wins(token: int, rival: int) -> bool:
        nudged, (batch, _) = logits.clone(), model._begin(ids, options, seed)
        nudged[..., token] += nudge
        nudged[..., rival] -= nudge
        batch.follow(Tree([[Node(0, ())]], 1), nudged)
        return batch.all[0].answer == [token]

    return wins(one[at], other[at]) and wins(other[at], one[at])

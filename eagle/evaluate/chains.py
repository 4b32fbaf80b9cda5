"""A head's own quality on the target's answers, apart from any device's speed."""

import copy
from collections.abc import Iterable

import torch

from eagle.features.shard import Row
from eagle.head.acceptance import Acceptance
from eagle.head.module import Head
from eagle.head.unroll import pack
from eagle.target.forward import Target
from eagle.target.readout import dense
from eagle.target.traits import FINAL


@torch.inference_mode()
def chain_acceptance(
    head: Head,
    target: Target,
    texts: Iterable[tuple[list[int], list[int]]],
    depth: int,
    taps: Iterable[int] | None = None,
) -> Acceptance:
    """`texts` are prompts with their answers. `taps` replaces the head's own."""
    head, taps = copy.deepcopy(head).to(target.device), list(taps or head.config.taps)
    embedding = dense(target.model.get_input_embeddings()).to(target.device)
    readout = dense(target.model.get_output_embeddings()).to(target.device)
    acceptance, stored = Acceptance(depth), [*taps, FINAL]
    for prompt, answer in texts:
        ids = torch.tensor(prompt + answer)
        row = Row(0, ids, torch.arange(len(ids)) >= len(prompt), target.features([prompt + answer], stored)[0].cpu())
        acceptance.add(head, embedding, readout, pack([row], stored, taps).to(target.device))
    return acceptance

"""Batched generation that keeps its features, and refills its rows as they finish."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagle.decode import noise
from eagle.target.cache import KVCache
from eagle.target.forward import Target

TOP_K = 50
PREFILL_TOKENS = 1024  # in one pass, padding included


@dataclass
class Request:
    prompt: list[int]
    limit: int  # of answer tokens
    seed: int
    temperature: float
    owner: Any = None
    answer: list[int] = field(default_factory=list)
    features: list[Tensor] = field(default_factory=list)  # pieces of [prompt + answer, taps * width]


@torch.inference_mode()
def generate(
    target: Target,
    queue: deque[Request],
    rows: int,
    stops: Collection[int],
    taps: Sequence[int],
    count: Callable[[int], None] | None = None,
) -> Iterator[Request]:
    """Yields each request when it is answered. The caller may add to the queue, or clear it, meanwhile.

    `count` is told how many answer tokens each pass wrote.
    """
    slots: list[Request | None] = [None] * min(rows, len(queue))
    cache = target.new_cache(len(slots), max((len(request.prompt) + request.limit for request in queue), default=0) + 1)
    while queue or any(slots):
        idle = [row for row, request in enumerate(slots) if request is None]
        if len(idle) * 8 >= len(slots):  # a pass for each finished row would cost more than an idle row does
            while queue and idle:
                group = _take(queue, len(idle))
                cache.assign(idle[: len(group)], _prefill(target, group, taps))
                for admitted in group:
                    slots[idle.pop(0)] = admitted
            if idle:
                cache.select([row for row, request in enumerate(slots) if request])
                slots = [request for request in slots if request]

        tokens = np.array([[request.answer[-1] if request else 0] for request in slots])
        logits, features = target.verify(tokens, np.full_like(tokens, -1), cache, taps)
        cache.commit([[0] if request else [] for request in slots])
        picks, features = _pick(logits[:, 0], slots), features.cpu()
        if count:
            count(sum(request is not None for request in slots))
        for row, request in enumerate(slots):
            if request is None:
                continue
            request.features.append(features[row].clone())
            if request.answer[-1] in stops or len(request.answer) == request.limit:
                slots[row] = None
                yield request
            else:
                request.answer.append(picks[row])


def _take(queue: deque[Request], most: int) -> list[Request]:
    group = [queue.popleft()]
    while (
        queue
        and len(group) < most
        and (len(group) + 1) * max(len(r.prompt) for r in (*group, queue[0])) <= PREFILL_TOKENS
    ):
        group.append(queue.popleft())
    return group


def _prefill(target: Target, group: list[Request], taps: Sequence[int]) -> KVCache:
    """What the prompts begin with, usually a system prompt, is computed once."""
    shared = len(commonprefix([request.prompt[:-1] for request in group])) if len(group) > 1 else 0
    cache = target.new_cache(1, max(len(request.prompt) for request in group))
    opening = [piece.cpu() for piece in target.prefill([group[0].prompt[:shared]], cache, taps)[1]] if shared else []
    cache.select([0] * len(group))
    logits, features = target.prefill([request.prompt[shared:] for request in group], cache, taps)
    for request, token, piece in zip(group, _pick(logits, group), features, strict=True):
        request.answer, request.features = [token], [*opening, piece.cpu()]
    return cache


def _pick(logits: Tensor, requests: Sequence[Request | None]) -> list[int]:
    scores, tokens = logits.topk(min(TOP_K, logits.shape[1]))
    keys = [noise.derive(r.seed, len(r.prompt) + len(r.answer)) if r else 0 for r in requests]
    temperatures = torch.tensor([[r.temperature if r else 0.0] for r in requests], device=logits.device)
    return tokens.gather(1, (scores + temperatures * noise.gumbel(keys, tokens)).argmax(1, keepdim=True))[:, 0].tolist()

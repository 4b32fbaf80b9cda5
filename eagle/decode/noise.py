"""Sampling as Gumbel-max, with noise that is a pure function of (seed, position, token).

The target's choice at a position then does not depend on what was drafted, and a drafter can see the same noise.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_TIES = 32  # top-k keeps every token that ties with the k-th


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _scramble(x: Tensor) -> Tensor:
    """SplitMix64's finaliser, on wrapping int64. The masks make the shifts logical."""
    x = (x ^ ((x >> 30) & (2**34 - 1))) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ ((x >> 27) & (2**37 - 1))) * _signed(0x94D049BB133111EB)
    return x ^ ((x >> 31) & (2**33 - 1))


def derive(*numbers: int) -> int:
    """One seed from several numbers."""
    seed = 0
    for number in numbers:
        seed = (seed + number + 0x9E3779B97F4A7C15) % 2**64
        seed = (seed ^ seed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        seed = (seed ^ seed >> 27) * 0x94D049BB133111EB % 2**64
        seed ^= seed >> 31
    return _signed(seed)


def gumbel(keys: Sequence[int], tokens: Tensor) -> Tensor:
    """Noise for `tokens` [n, k], where `keys[i]` is `derive(seed, position)`."""
    start = torch.tensor(keys, device=tokens.device)[:, None]
    bits = _scramble(start + tokens * _signed(0x9E3779B97F4A7C15)) & (2**62 - 1)
    # Large noise comes from uniforms near zero, where floats are dense, so that rare tokens keep their true odds.
    uniform = ((bits + 1).float() * 2.0**-62).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def sample(scores: Tensor, keys: Sequence[int], top_k: int | None = None) -> Tensor:
    """A draw from softmax(scores) for each row of [n, vocab]. `top_k` promises that only so many scores are finite."""
    if top_k and top_k + _TIES < scores.shape[1]:
        scores, tokens = scores.topk(top_k + _TIES, sorted=False)
    else:
        tokens = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
    return tokens.gather(1, (scores + gumbel(keys, tokens)).argmax(1, keepdim=True))[:, 0]

"""From timed rounds to the figures of a report."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np

from eagle.head.acceptance import Acceptance

STOCK, PLAIN, DRAFTED = "transformers", "plain", "eagle"
LEAST_DRAFT_COST = 0.05  # of a target pass: launching a head's kernels on a GPU, however few its weights


def summarise(rounds: Sequence[dict[str, Any]]) -> dict[str, Any]:
    rows = [row for one in rounds for row in one["rows"]]
    contenders = {name: _contender(rounds, name) for name in rounds[0]["results"]}
    by_category = defaultdict(list)
    for row, steps in zip(rows, _steps(rounds, DRAFTED), strict=True):
        by_category[row["category"] or "all"].append(steps)
    return {
        **{name: contenders[DRAFTED][name] for name in ("acceptance_length", "speedup", "speedup_vs_transformers")},
        "identical": sum(not row["differing"] for row in rows) / len(rows),
        "beyond_near_tie": [row["question"] for row in rows if row["beyond_near_tie"]],
        "answers": len(rows),
        "contenders": contenders,
        "by_category": {name: acceptance_length(steps) for name, steps in by_category.items()},
    }


def acceptance_length(steps: Sequence[Sequence[int]]) -> float:
    """New tokens for each pass of the target after the prompt's."""
    later = [tokens for row in steps for tokens in row[1:]]
    return sum(later) / len(later) if later else 1.0


def ratio(one: np.ndarray, other: np.ndarray) -> tuple[float, list[float] | None]:
    """Of two speeds, each given as [rounds, (tokens, seconds)]; with its 95% interval, by a paired bootstrap."""

    def speed(sums: np.ndarray) -> np.ndarray:
        return sums[..., 0] / sums[..., 1]

    picks = np.random.default_rng(0).integers(len(one), size=(1000, len(one)))
    resampled = speed(one[picks].sum(1)) / speed(other[picks].sum(1))
    interval = np.quantile(resampled, [0.025, 0.975]).tolist() if len(one) > 2 else None
    return float(speed(one.sum(0)) / speed(other.sum(0))), interval


def of_head(acceptance: Acceptance, share_of_weights: float) -> dict[str, Any]:
    """The suggestion assumes a GPU at a small batch, where verifying is free and a pass costs what its weights do."""
    chains = [acceptance.length(drafts) for drafts in range(1, acceptance.depth + 1)]
    gains = [length / (1 + drafts * max(share_of_weights, LEAST_DRAFT_COST)) for drafts, length in enumerate(chains, 1)]
    return {
        "acceptance_by_depth": acceptance.by_depth(),
        "chain_acceptance_length": chains,
        "num_speculative_tokens": int(np.argmax(gains)) + 1,
        "coverage": acceptance.coverage,
    }


def _contender(rounds: Sequence[dict[str, Any]], name: str) -> dict[str, Any]:
    work = _work(rounds, name)
    found: dict[str, Any] = {
        "tokens_per_second": float(work[:, 0].sum() / work[:, 1].sum()),
        "first_token_seconds": median(one["results"][name]["first_token"] for one in rounds),
        "acceptance_length": acceptance_length(_steps(rounds, name)),
    }
    for key, baseline in (("speedup", PLAIN), ("speedup_vs_transformers", STOCK)):
        found[key], found[f"{key}_interval"] = ratio(work, _work(rounds, baseline))
    return found


def _work(rounds: Sequence[dict[str, Any]], name: str) -> np.ndarray:
    return np.array(
        [(sum(map(len, one["results"][name]["answers"])), one["results"][name]["seconds"]) for one in rounds]
    )


def _steps(rounds: Sequence[dict[str, Any]], name: str) -> list[list[int]]:
    return [steps for one in rounds for steps in one["results"][name]["steps"]]

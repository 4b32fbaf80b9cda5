"""Which rows make each step. The plan depends on the seed and the rows alone, never on the number of processes."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def group(rows: Iterable[int], lengths: Sequence[int], tokens: int) -> list[list[int]]:
    """Runs of rows with at most `tokens` in each; a longer row stands alone."""
    groups: list[list[int]] = []
    room = 0
    for row in rows:
        if lengths[row] > room:
            groups.append([])
            room = tokens
        groups[-1].append(row)
        room -= lengths[row]
    return groups


def epoch(rows: Sequence[int], lengths: Sequence[int], tokens: int, seed: int, number: int) -> list[list[int]]:
    return group(random.Random(f"{seed} {number}").sample(rows, len(rows)), lengths, tokens)


def steps(rows: Sequence[int], lengths: Sequence[int], tokens: int, seed: int) -> Iterator[list[int]]:
    for number in itertools.count():
        yield from epoch(rows, lengths, tokens, seed, number)


def share(rows: Sequence[int], lengths: Sequence[int], micro_tokens: int, rank: int, ranks: int) -> list[list[int]]:
    """One rank's micro-batches of a step. Every rank gets the same number, of which some may be empty."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for row in sorted(rows, key=lengths.__getitem__, reverse=True):
        min(shares, key=lambda rows: sum(lengths[row] for row in rows)).append(row)
    micros = [group(rows, lengths, micro_tokens) for rows in shares]
    return micros[rank] + [[] for _ in range(max(map(len, micros)) - len(micros[rank]))]


def prefetch(load: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """Loads the next item while the caller works on this one."""
    with ThreadPoolExecutor(1) as pool:
        futures = (pool.submit(load, item) for item in items)
        waiting = next(futures, None)
        while waiting:
            loaded, waiting = waiting.result(), next(futures, None)
            yield loaded

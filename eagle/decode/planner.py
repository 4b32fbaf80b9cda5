"""Chooses, at every step, the tree that gives the most tokens a second. The empty one is a candidate.

Time is counted in plain passes of the target. If decoding now runs at `speedup` tokens a pass, then anything that takes
t passes must bring `speedup * t` tokens to be worth it: a node to verify, or a pass of the drafting network.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import median

import numpy as np

from eagle.decode.batch import Batch
from eagle.decode.costs import Costs
from eagle.decode.odds import Odds
from eagle.decode.tree import Node

MAX_NODES, MAX_DEPTH = 64, 16
FADE_EVERY, FADE = 32, 0.95  # steps; so a mark counts for half after some 430 of them


class Plan:
    """A chain of fixed length, whatever it costs: for measuring a drafter, and, at length zero, plain decoding."""

    width = 1

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth

    def worth_asking(self, frontier: Sequence[Sequence[Node]]) -> bool:
        return True

    def asked(self, seconds: float) -> None:
        pass

    def children(self, parents: Sequence[Node]) -> list[Node]:
        """The guesses after these nodes that may be worth verifying, likeliest first."""
        return [node.child(next(iter(node.guesses)), 1.0) for node in parents if node.guesses]

    def size(self, rows: Sequence[Sequence[Node]]) -> int:
        """How many of each row's nodes to verify."""
        return max(map(len, rows))

    def learn(self, paths: Sequence[Sequence[Node]], batch: Batch, seconds: float) -> None:
        pass


class Planner:
    """What is remembered from one call of generate to the next."""

    def __init__(self, costs: Costs, fixed_shapes: bool) -> None:
        self.costs = costs
        self.sizes = 2 ** np.arange(7) if fixed_shapes else np.arange(1, MAX_NODES + 1)
        self.odds = {sample: Odds() for sample in (False, True)}
        self.steps = 0
        # By the number of rows: fading sums of tokens a row and of passes; and what the network's last passes took.
        self.pace: dict[int, list[float]] = defaultdict(lambda: [8.0, 8.0])
        self.asking: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=9))

    def plan(self, batch: Batch) -> Plan:
        return Budget(self, batch)


class Budget(Plan):
    """One step's decisions."""

    def __init__(self, planner: Planner, batch: Batch) -> None:
        super().__init__(MAX_DEPTH)
        rows = len(batch.rows)
        self.planner, self.odds = planner, planner.odds[batch.rules.sample]
        self.pace, self.asking = planner.pace[rows], planner.asking[rows]
        seconds = planner.costs.of(rows * planner.sizes, max(len(row.tokens) for row in batch.rows))
        self.passes = seconds / seconds[0]  # for each tree size
        self.speedup = max(self.pace[0] / self.pace[1], 1.0)
        self.price = max(self.speedup * (np.interp(8, planner.sizes, self.passes) - 1) / 7, 0.01)  # of a typical node
        self.width = 4 if self.price > 0.02 else 8
        self.spent: list[float] = []

    def worth_asking(self, frontier: Sequence[Sequence[Node]]) -> bool:
        if len(frontier) == 1:
            gain = sum(self.odds.surplus(node.chance, self.price) for node in frontier[0])
        else:  # rows share one tree size, so a lucky row cannot be given nodes of its own
            gain = (
                sum(nodes[0].chance for nodes in frontier if nodes) / len(frontier) * self.odds.first_rate - self.price
            )
        return gain > self.speedup * (median(self.asking) if self.asking else 0)

    def asked(self, seconds: float) -> None:
        self.spent.append(seconds)

    def children(self, parents: Sequence[Node]) -> list[Node]:
        rates = (
            (node, token, self.odds.rate(evidence)) for node in parents for token, evidence in node.guesses.items()
        )
        children = [node.child(token, rate) for node, token, rate in rates if node.chance * rate > self.price / 2]
        return sorted(children, key=lambda node: -node.chance)

    def size(self, rows: Sequence[Sequence[Node]]) -> int:
        chances = np.zeros(MAX_NODES)
        for nodes in rows:
            chances[: len(nodes)] += [node.chance for node in nodes[:MAX_NODES]]
        tokens = chances.cumsum()[self.planner.sizes - 1] / len(rows)
        self.choice = int(np.argmax(tokens - self.speedup * self.passes))
        return int(self.planner.sizes[self.choice])

    def learn(self, paths: Sequence[Sequence[Node]], batch: Batch, seconds: float) -> None:
        """`seconds` is what verifying took. The network is timed against it, so that a busy machine cancels out."""
        for row, path in zip(batch.rows, paths, strict=True):
            for node, truth in zip(path, row.tokens[-len(path) :], strict=True):
                self.odds.learn(node.guesses, node.first, truth)
        verifying = self.passes[self.choice]
        drafting = [spent / seconds * verifying for spent in self.spent]
        self.asking.extend(drafting)
        self.pace[0] = 0.98 * self.pace[0] + sum(map(len, paths)) / len(paths)
        self.pace[1] = 0.98 * self.pace[1] + verifying + min(sum(drafting), 2)  # catching up on a long prompt is rare
        self.planner.steps += 1
        if self.planner.steps % FADE_EVERY == 0:
            self.odds.fade(FADE)
            if self.asking:
                self.asking.remove(max(self.asking))  # a hiccup must not silence the network for ever

"""Grows one tree, level by level, from a network's guesses and lookup's together. They fail in different places."""

import time
from collections.abc import Sequence

from torch import Tensor

from eagle.decode import noise
from eagle.decode.batch import Batch
from eagle.decode.networks import Network
from eagle.decode.ngram import Lookup
from eagle.decode.odds import band
from eagle.decode.planner import Plan
from eagle.decode.tree import TAIL, Node, Tree

SAMPLED = 32  # of the network's likeliest tokens, which the target's noise then reorders


class Drafter:
    """Serves one call of generate. With neither a network nor lookup it proposes the root alone: plain decoding."""

    def __init__(self, batch: Batch, network: Network | None, lookup: bool, temperature: float | None = None) -> None:
        self.batch = batch
        self.network = network.begin(batch) if network else None
        self.taps = network.taps if network else ()
        self.lookups = [Lookup(row.tokens) for row in batch.rows] if lookup else []
        self.temperature = network.temperature if network and temperature is None else temperature or 0.0

    def propose(self, plan: Plan) -> Tree:
        rows = self.batch.rows
        nodes = [[Node(row.tokens[-1], tuple(row.tokens[-TAIL:]))] for row in rows]
        frontier, network = [list(roots) for roots in nodes], self.network
        for depth in range(min(plan.depth, max(row.room for row in rows) - 1)):
            if network and plan.worth_asking(frontier):
                start = time.perf_counter()
                self._ask(network, frontier, depth, plan.width)
                plan.asked(time.perf_counter() - start)
            else:
                network = None  # it cannot skip a level
            for row, lookup in enumerate(self.lookups):
                for node in frontier[row]:
                    if found := lookup.guess(node.tail):
                        token, match = found
                        node.guesses[token] = node.guesses.get(token, (0 if network else None, None))[0], match
            for row, parents in enumerate(frontier):
                children = plan.children(parents) if depth + 1 < rows[row].room else []
                nodes[row] += children
                frontier[row] = children[: plan.width]
            if not any(frontier):
                break
        for row_nodes in nodes:
            row_nodes.sort(key=lambda node: -node.chance)  # stable, so a parent stays ahead of its children
        return Tree(nodes, plan.size(nodes))

    def accept(self, features: Sequence[Tensor]) -> None:
        if self.network:
            self.network.accept(features)

    def select(self, rows: Sequence[int]) -> None:
        self.lookups = [self.lookups[row] for row in rows if self.lookups]
        if self.network:
            self.network.select(rows)

    def _ask(self, network: Network, frontier: list[list[Node]], depth: int, width: int) -> None:
        logits = network.expand(frontier).float()
        count, rules = logits.shape[1], self.batch.rules
        logits = logits.flatten(0, 1)
        scores, index = logits.topk(min(max(SAMPLED, width) if rules.sample else width, logits.shape[1]))
        tokens = index if network.vocabulary is None else network.vocabulary[index]
        if rules.sample:  # under the noise that the target will meet at this position
            keys = [row.key(depth) for row in self.batch.rows for _ in range(count)]
            scores = scores + rules.temperature * self.temperature * noise.gumbel(keys, tokens)
            chances, index = scores.softmax(1).topk(min(width, scores.shape[1]))
            tokens = tokens.gather(1, index)
        else:
            chances = (scores - logits.logsumexp(1, keepdim=True)).exp()
        found = list(zip(tokens.tolist(), chances.tolist(), strict=True))
        for row, nodes in enumerate(frontier):
            for node, (guesses, probabilities) in zip(nodes, found[row * count :], strict=False):
                node.guesses = {token: (band(p), None) for token, p in zip(guesses, probabilities, strict=True)}
                node.first = guesses[0]

"""The texts being written, and the rule of acceptance: the target picks, and the walk follows a matching child."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from eagle.decode import noise
from eagle.decode.rules import Rules
from eagle.decode.tree import Node, Tree


@dataclass(eq=False)
class Row:
    number: int
    tokens: list[int]  # the prompt without its padding, and then the answer
    room: int  # for more tokens; zero once the row has ended
    seed: int
    drafted: list[bool] = field(default_factory=list)  # for each token of the answer: had a draft foreseen it?
    passes: int = 0  # of the target, after the prompt's

    @property
    def answer(self) -> list[int]:
        return self.tokens[len(self.tokens) - len(self.drafted) :]

    def key(self, ahead: int = 0) -> int:
        """Fixes the noise for the next token, or for one further ahead."""
        return noise.derive(self.seed, len(self.tokens) + ahead)


class Batch:
    def __init__(self, ids: Tensor, mask: Tensor, rules: Rules, new_tokens: int, seed: int) -> None:
        self.rules, self.device, self.width = rules, ids.device, ids.shape[1]
        self.all: list[Row] = []
        copies: Counter[tuple[int, ...]] = Counter()  # a prompt that is repeated wants different samples
        for number, (row, kept) in enumerate(zip(ids.tolist(), mask.tolist(), strict=True)):
            prompt = tuple(token for token, keep in zip(row, kept, strict=True) if keep)
            self.all.append(Row(number, list(prompt), new_tokens, noise.derive(seed, copies[prompt])))
            copies[prompt] += 1
        self.rows = list(self.all)  # those still being written
        self._padded = np.pad(ids.cpu().numpy().astype(np.int64), ((0, 0), (0, new_tokens)), constant_values=rules.pad)

    def sequences(self, new_tokens: int | None = None) -> Tensor:
        """As transformers lays them out: the padded prompts, the answers, and padding after those that have ended."""
        count = max(len(row.drafted) for row in self.all) if new_tokens is None else new_tokens
        return torch.tensor(self._padded[:, : self.width + count], device=self.device)

    def column(self, index: int) -> Tensor:
        return torch.tensor(self._padded[:, self.width + index])

    @property
    def acceptance_length(self) -> float:
        passes = sum(row.passes for row in self.all)
        return sum(len(row.drafted) - 1 for row in self.all) / passes if passes else 1.0

    def follow(self, tree: Tree, logits: Tensor, at_once: bool | None = None) -> list[list[Node]]:
        """Writes the target's choices, as far as the tree foresaw them and one more. Returns the nodes passed.

        A node is looked at only once the walk has reached it, so processors see each text once and in order, as in
        plain decoding. On an accelerator, with none of those, all nodes are picked `at_once` to wait for it just once.
        """
        ready = None
        if (not logits.is_cpu if at_once is None else at_once) and not self.rules.processors:
            keys = [
                row.key(depth)
                for row, depths in zip(self.rows, tree.depths.tolist(), strict=True)
                for depth in depths
                if self.rules.sample
            ]
            ready = np.reshape(self.rules.choose(logits.flatten(0, 1), keys), logits.shape[:2])
        paths = [[root] for root in tree.roots]
        walking = list(range(len(self.rows)))
        while walking:
            rows, nodes = [self.rows[i] for i in walking], [paths[i][-1] for i in walking]
            where = walking, [node.index for node in nodes]
            tokens = self._pick(rows, logits[where]) if ready is None else ready[where].tolist()
            for row, node, token in zip(rows, nodes, tokens, strict=True):
                self._padded[row.number, self.width + len(row.drafted)] = token
                row.tokens.append(token)
                row.drafted.append(token in node.children)
                row.room = 0 if token in self.rules.eos else row.room - 1
            self._apply_criteria(rows)
            walking = [i for i, row in zip(walking, rows, strict=True) if row.room and row.drafted[-1]]
            for i in walking:
                paths[i].append(paths[i][-1].children[self.rows[i].tokens[-1]])
        return paths

    def _pick(self, rows: Sequence[Row], scores: Tensor) -> list[int]:
        if self.rules.processors:
            scores = scores.to(self.device, torch.float32)
            for texts, places, numbers in self._by_length(rows):
                whole = scores.new_zeros(len(self.all), scores.shape[1])
                whole[numbers] = scores[places]
                for processor in self.rules.processors:
                    whole = processor(texts, whole)
                scores[places] = whole[numbers]
        return self.rules.choose(scores, [row.key() for row in rows if self.rules.sample])

    def _apply_criteria(self, rows: Sequence[Row]) -> None:
        for criterion in self.rules.criteria:
            for texts, places, numbers in self._by_length(rows):
                stop = torch.as_tensor(criterion(texts, None)).reshape(-1).expand(len(self.all)).tolist()
                for place, number in zip(places, numbers, strict=True):
                    rows[place].room *= not stop[number]

    def _by_length(self, rows: Sequence[Row]) -> Iterator[tuple[Tensor, list[int], list[int]]]:
        """Processors and criteria may hold a value for each row, so they get the whole batch, once for each length."""
        for length in sorted({len(row.drafted) for row in rows}):
            places = [place for place, row in enumerate(rows) if len(row.drafted) == length]
            yield self.sequences(length), places, [rows[place].number for place in places]

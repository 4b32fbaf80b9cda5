"""A drafter that knows the answers, and is wrong where it is told to be. A random head would never be accepted."""

import copy

import numpy as np
import torch

from eagle.decode.costs import Costs
from eagle.model import Model
from eagle.target.template import Template
from tests.support import tiny


class Oracle:
    """`rank(position)` says where the true token comes among its guesses: 0 for first, None for nowhere."""

    taps, vocabulary, temperature = (), None, 0.0

    def __init__(self, texts, rank=lambda position: 0, size=tiny.VOCAB):
        self.texts, self.rank, self.size = texts, rank, size

    def begin(self, batch):
        begun = copy.copy(self)
        begun.batch = batch
        return begun

    def accept(self, features):
        pass

    def select(self, rows):
        pass

    def expand(self, frontier):
        logits = torch.full((len(frontier), max(map(len, frontier)), self.size), -20.0)
        for index, (row, nodes) in enumerate(zip(self.batch.rows, frontier, strict=True)):
            text = next((text for text in self.texts if text[: len(row.tokens)] == row.tokens), [])
            for place, node in enumerate(nodes):
                position = len(row.tokens) + node.depth
                truth, rank = text[position] if position < len(text) else 0, self.rank(position)
                guesses = [(truth + offset) % self.size for offset in (1, 2, 3)]
                if rank is not None:
                    guesses[rank] = truth
                logits[index, place, guesses] = torch.tensor([2.0, 1.0, 0.0])
        return logits


def costs(per_token):
    """A device where each further token adds this share of a pass."""
    made = object.__new__(Costs)
    made.sizes, made.slope, made.attention = np.array([1, 256]), per_token, 0.0
    made.seconds = 1 + per_token * (made.sizes - 1)
    return made


def decoder(target, network=None, lookup=False, chain=None, per_token=0.002):
    return Model(target, Template(tiny.tokenizer()), network, lookup, chain, costs=costs(per_token))


def texts_of(sequences, mask):
    """Rows of generate's output, without the padding in front."""
    return [row[int((kept == 0).sum()) :].tolist() for row, kept in zip(sequences, mask, strict=True)]

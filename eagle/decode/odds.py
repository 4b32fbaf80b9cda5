"""How often each kind of guess turns out right, learnt while decoding.

Every guess made at a node that the text passes through is marked, whether or not it was verified, so learning costs
nothing. Old marks fade, so a drafter that was given up on is tried again.
"""

from bisect import bisect
from collections import defaultdict

# The length of a repeated suffix; and whether the time before that disagreed (0), is none (1) or agreed (2).
Match = tuple[int, int]
# The network's band (None: not asked; 0: not among its guesses), and lookup's match.
Evidence = tuple[int | None, Match | None]

# Bands of the network's probability, and the probability that each stands for.
_EDGES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.75, 0.9)
_CLAIMS = (0.0, 0.01, 0.035, 0.075, 0.15, 0.25, 0.375, 0.525, 0.675, 0.825, 0.96)
_PRIOR = 6  # the weight of a prior, in marks


def band(probability: float) -> int:
    return 1 + bisect(_EDGES, probability if probability == probability else 0)


class Odds:
    def __init__(self) -> None:
        self._marks: dict[Evidence, list[float]] = defaultdict(lambda: [0.0, 0.0])  # right, and all
        self._asked = self._first_right = self._right = self._claimed = 0.0  # over all the network's guesses
        self._bands = [0.0] * len(_CLAIMS)

    def rate(self, evidence: Evidence) -> float:
        """The chance that a guess is right, given that its parent is."""
        level, match = evidence
        if match is None:  # a network that overclaims in one band is distrusted in all
            prior = min(_CLAIMS[level or 0] * (self._right + 1) / (self._claimed + 1), 0.97)
        elif level is None:
            odds = 0.18 * match[0] ** 1.3 * (0.5, 1, 2.5)[match[1]]
            prior = odds / (1 + odds)
        else:
            lookup = self.rate((None, match))
            prior = 1 - (1 - lookup) * (1 - self.rate((level, None))) if level else lookup * (1 - self.first_rate)
        right, tried = self._marks[evidence]
        return (right + _PRIOR * prior) / (tried + _PRIOR)

    @property
    def first_rate(self) -> float:
        return (self._first_right + 1) / (self._asked + 2)

    def surplus(self, chance: float, price: float) -> float:
        """The tokens to expect from asking the network at a node, less the price of verifying those worth it."""
        seen = sum(
            count * max(chance * self.rate((level, None)) - price, 0)
            for level, count in enumerate(self._bands)
            if level
        )
        return (seen + 2 * max(chance * 0.6 - price, 0)) / (self._asked + 2)

    def learn(self, guesses: dict[int, Evidence], first: int | None, truth: int) -> None:
        if first is not None:
            self._asked += 1
            self._first_right += first == truth
        for token, (level, match) in guesses.items():
            for evidence in {(level, match), (None, match)} if match else [(level, match)]:
                self._marks[evidence][0] += token == truth
                self._marks[evidence][1] += 1
            if level:
                self._bands[level] += 1
                self._right += token == truth
                self._claimed += _CLAIMS[level]

    def fade(self, factor: float) -> None:
        for marks in (*self._marks.values(), self._bands):
            marks[:] = [value * factor for value in marks]
        self._asked, self._first_right = self._asked * factor, self._first_right * factor
        self._right, self._claimed = self._right * factor, self._claimed * factor

"""Drafts with no network: what followed the longest suffix of the text when it last occurred."""

from eagle.decode.odds import Match
from eagle.decode.tree import TAIL

LENGTHS = (TAIL, 5, 3, 2, 1)


class Lookup:
    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the row's own list, which grows
        self._indexed = 1
        self._next: dict[tuple[int, ...], tuple[int, int]] = {}

    def guess(self, tail: tuple[int, ...]) -> tuple[int, Match] | None:
        self._catch_up()
        for length in LENGTHS:
            if len(tail) >= length and (found := self._next.get(tail[-length:])):
                return found[0], (length, found[1])
        return None

    def _catch_up(self) -> None:
        for end in range(self._indexed, len(self._tokens)):
            token, tail = self._tokens[end], tuple(self._tokens[max(end - TAIL, 0) : end])
            for suffix in {tail[-length:] for length in LENGTHS}:
                before = self._next.get(suffix)
                self._next[suffix] = token, 1 if before is None else 2 if before[0] == token else 0
        self._indexed = len(self._tokens)

"""An answer as it is written, in pieces that say whether a draft foresaw them. For the terminal and the page."""

import time
from collections.abc import Sequence

from eagle.model import Model
from eagle.settings import DecodeSettings
from eagle.target.template import Message

Piece = tuple[str, bool]  # text, and whether it was drafted


class Answer:
    def __init__(self, model: Model, messages: Sequence[Message], settings: DecodeSettings) -> None:
        self._template = model._chat_template
        ids, options = model._chat_request(messages, None, settings.generate_options())
        self._batch, self._steps = model._begin(ids, options, settings.seed)
        self._row, self._read = self._batch.all[0], 0
        self.pieces: list[Piece] = []
        self.text, self.seconds, self.finished = "", 0.0, False

    def advance(self) -> list[Piece]:
        """Runs one pass of the target, and returns the new pieces."""
        start, before = time.perf_counter(), len(self.pieces)
        next(self._steps)
        self.seconds += time.perf_counter() - start
        answer, self.finished = self._row.answer, not self._row.room
        for count in range(self._read + 1, len(answer) + 1):
            text = self._template.said(answer[:count])
            if not text.endswith("\ufffd") or (self.finished and count == len(answer)):  # a character can span tokens
                self.pieces.append((text[len(self.text) :], self._row.drafted[count - 1]))
                self.text = text
        self._read = len(answer)
        return self.pieces[before:]

    def summary(self) -> str:
        speed = self._read / self.seconds if self.seconds else 0
        return f"{self._read} tokens, {speed:.1f} a second, acceptance length {self._batch.acceptance_length:.2f}"

"""Drafting networks: a head, or a smaller model. Each keeps its own cache, and catches up only when asked."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from eagle.decode.batch import Batch
from eagle.decode.tree import Node
from eagle.head.module import Head
from eagle.target import attention, tuning
from eagle.target.cache import KVCache, Pass, pick
from eagle.target.forward import Target
from eagle.target.readout import dense


class Network(Protocol):
    """`begin` gives the one that serves a call of generate, so calls may overlap."""

    taps: Sequence[int]
    vocabulary: Tensor | None  # the target's id for each logit, if it is not the logit's index
    temperature: float  # its default draft temperature

    def begin(self, batch: Batch) -> "Network": ...

    def accept(self, features: Sequence[Tensor]) -> None:
        """Each row's features of the tokens that the target has just committed."""

    def expand(self, frontier: Sequence[Sequence[Node]]) -> Tensor:
        """Logits [rows, nodes, vocab] after the roots, or after children of nodes that were expanded before."""

    def select(self, rows: Sequence[int]) -> None: ...


def _stage(frontier: Sequence[Sequence[Node]], cache: KVCache) -> tuple[np.ndarray, np.ndarray]:
    """A level's tokens and parents, as the cache counts them."""
    tokens = np.zeros((len(frontier), max(map(len, frontier))), dtype=np.int64)
    parents = np.full_like(tokens, -1)
    for row, nodes in enumerate(frontier):
        for i, node in enumerate(nodes):
            tokens[row, i], parents[row, i] = node.token, node.parent.staged if node.parent else -1
            node.staged = cache.staged + i
    return tokens, parents


def _at_roots(frontier: Sequence[Sequence[Node]]) -> bool:
    return any(node.parent is None for nodes in frontier for node in nodes)


class HeadNetwork:
    temperature = 0.7  # each network's is the best of those in docs/performance.md

    def __init__(self, head: Head, target: Target) -> None:
        self.taps: Sequence[int] = head.config.taps
        self.device = target.device
        self.embedding = dense(target.model.get_input_embeddings()).to(self.device)
        self.head = copy.deepcopy(head).to(self.device).requires_grad_(False)
        for parameter in self.head.parameters():  # RoPE's frequencies stay in fp32
            parameter.data = parameter.data.to(self.embedding.dtype)
        self.vocabulary = self.head.vocabulary() if head.third else None
        if target.forms:
            tuning.tune(self.head, target.forms, exact=False, siblings=[("k_proj", "v_proj"), ("gate_proj", "up_proj")])
        self.lm_head: Callable[[Tensor], Tensor] = self.head.lm_head if head.third else target.lm_head
        self._lock = target.lock  # tuned layers keep state during a pass

    def begin(self, batch: Batch) -> "HeadNetwork":
        begun = copy.copy(self)
        begun._batch, begun._cache = batch, KVCache(len(batch.rows), self.device)
        begun._backlog = [[] for _ in batch.rows]
        return begun

    _batch: Batch
    _cache: KVCache
    _backlog: list[list[Tensor]]

    def accept(self, features: Sequence[Tensor]) -> None:
        self._cache.discard()  # its own guesses at the features give way to the target's true ones
        for backlog, piece in zip(self._backlog, features, strict=True):
            backlog.append(piece)

    def expand(self, frontier: Sequence[Sequence[Node]]) -> Tensor:
        with self._lock:
            if _at_roots(frontier):
                self._states, output = self._catch_up()  # [rows, 1 + staged, width]
            else:
                tokens, parents = _stage(frontier, self._cache)
                states = self._states[
                    self._cache.tensor(np.arange(len(tokens))[:, None]), self._cache.tensor(parents + 1)
                ]
                step = self._cache.stage(parents)
                states, output = self._advance(step, *self._write(step, self._cache.tensor(tokens), states))
                self._states = torch.cat([self._states, states], dim=1)
            return self.lm_head(output).to(self.device)

    def select(self, rows: Sequence[int]) -> None:
        self._cache.select(rows)
        self._backlog = [self._backlog[row] for row in rows]

    def _catch_up(self) -> tuple[Tensor, Tensor]:
        """With a single layer, earlier rows need only their keys and values. The last one alone goes through it."""
        cache, features = self._cache, [torch.cat(backlog) for backlog in self._backlog]
        texts = [row.tokens[done + 1 :] for row, done in zip(self._batch.rows, cache.lengths, strict=True)]
        self._backlog = [[] for _ in texts]
        for spans, step in cache.extend([len(text) for text in texts]):
            chunk = [text[span] for text, span in zip(texts, spans, strict=True)]
            states = self.head.first_state(
                pad_sequence([f[span] for f, span in zip(features, spans, strict=True)], batch_first=True)
            )
            inputs = self._write(step, cache.padded(chunk), states)
        last = cache.tensor([len(tokens) - 1 for tokens in chunk])
        return self._advance(step.at(last), *(pick(tensor, last) for tensor in inputs))

    def _write(self, step: Pass, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        cos, sin = self.head.rotary(states, step.positions)
        x, residual = self.head.inputs(F.embedding(tokens, self.embedding), states)
        attention.write(step, 0, *self.head.keys_values(x, (cos, sin)))
        return x, residual, cos, sin

    def _advance(self, step: Pass, x: Tensor, residual: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return self.head.advance(x, residual, (cos, sin), functools.partial(attention.read, step, 0))


class ModelNetwork:
    taps: Sequence[int] = ()
    vocabulary: Tensor | None = None
    temperature = 1.0

    _batch: Batch
    _cache: KVCache

    def __init__(self, draft: Target, target: Target) -> None:
        self.draft = draft
        self._size = min(draft.config.vocab_size, target.config.vocab_size)  # families pad theirs differently

    def begin(self, batch: Batch) -> "ModelNetwork":
        begun = copy.copy(self)
        begun._batch, begun._cache = batch, self.draft.new_cache(len(batch.rows))
        return begun

    def accept(self, features: Sequence[Tensor]) -> None:
        self._cache.discard()

    def expand(self, frontier: Sequence[Sequence[Node]]) -> Tensor:
        if _at_roots(frontier):
            rows = zip(self._batch.rows, self._cache.lengths, strict=True)
            unread = [[min(token, self._size - 1) for token in row.tokens[done:]] for row, done in rows]
            logits = self.draft.prefill(unread, self._cache)[0][:, None]
        else:
            tokens, parents = _stage(frontier, self._cache)
            logits, _ = self.draft.verify(tokens.clip(max=self._size - 1), parents, self._cache)
        return logits[..., : self._size]

    def select(self, rows: Sequence[int]) -> None:
        self._cache.select(rows)

"""The target's forward pass over a tree of tokens, with its features tapped."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from eagle.errors import EagleError, first_line
from eagle.target import rope, tuning
from eagle.target.cache import KVCache, Pass, pick
from eagle.target.traits import FINAL, attention_windows, context_limit


class Target:
    """A stock model, run through a tuned twin. `model` itself is never changed.

    Features are the hidden states at `taps`, side by side. A tap indexes transformers' `hidden_states`.
    """

    def __init__(self, model: Any, forms: Sequence[str] | None = None, compile: bool = False) -> None:
        self.model = model
        self.config = model.config.get_text_config()
        self.windows = attention_windows(model.config)
        self.limit = context_limit(self.config)
        self.device = model.device if model.device.type != "meta" else torch.device("cpu")
        self._softcaps = self.config._attn_implementation != "sdpa"  # which leaves them out, and so must we
        self.static = compile
        self.forms = [] if compile else tuning.fastest_forms(model) if forms is None else list(forms)
        self.lock = threading.Lock()  # the twin keeps state during a pass
        self._states: dict[int, Tensor] = {}
        self._taps: Sequence[int] = ()
        self._last: Tensor | None = None
        self.lm_head: Any
        self._twin = self._build(self.forms)
        self._verify = self._run
        self._prove()
        if compile:  # on a GPU, each of the few shapes that the planner uses becomes a CUDA graph
            self._verify = torch.compile(self._run, mode="reduce-overhead" if self.device.type == "cuda" else None)

    def new_cache(self, rows: int, capacity: int = 128) -> KVCache:
        return KVCache(rows, self.device, 512 if self.static else capacity, self.static)

    @torch.inference_mode()
    def prefill(
        self, rows: Sequence[Sequence[int]], cache: KVCache, taps: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Commits plain text. Returns the logits after each row, [rows, vocab], and each row's features."""
        pieces: list[list[Tensor]] = [[] for _ in rows]
        for spans, step in cache.extend([len(row) for row in rows]):
            chunk = [row[span] for row, span in zip(rows, spans, strict=True)]
            with self.lock:
                logits, features = self._run(cache.padded(chunk), step, taps, cache.tensor([len(c) - 1 for c in chunk]))
            for piece, tokens, row_features in zip(pieces, chunk, features, strict=True):
                piece.append(row_features[: len(tokens)])
        return logits[:, 0], [torch.cat(piece) for piece in pieces]

    @torch.inference_mode()
    def verify(
        self, tokens: np.ndarray, parents: np.ndarray, cache: KVCache, taps: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """Stages a tree. Returns logits [rows, nodes, vocab] and features [rows, nodes, taps * width]."""
        step = cache.stage(parents)
        with self.lock:
            if self.static:
                for pair in step.layers.values():
                    for tensor in pair:  # CUDA graphs may only write to inputs that stay where they are
                        torch._dynamo.mark_static_address(tensor, guard=False)
            logits, features = self._verify(cache.tensor(tokens), step, taps, None)
        return (logits.clone(), features.clone()) if self.static else (logits, features)  # a replay overwrites them

    def features(self, rows: Sequence[Sequence[int]], taps: Sequence[int]) -> list[Tensor]:
        """Features of whole texts, each [tokens, taps * width]."""
        return self.prefill(rows, self.new_cache(len(rows), max(map(len, rows))), taps)[1]

    def _run(self, tokens: Tensor, step: Pass, taps: Sequence[int], last: Tensor | None) -> tuple[Tensor, Tensor]:
        self._taps, self._last, self._states = taps, last, {}
        logits = self._twin(
            input_ids=tokens,
            position_ids=step.positions.clamp(max=self.limit - 1),  # only padding can lie beyond
            use_cache=False,
            return_dict=True,
            eagle_pass=step,
            eagle_windows=self.windows,
            eagle_softcaps=self._softcaps,
        ).logits
        states = [self._states[tap].to(tokens.device) for tap in taps]
        return logits.to(tokens.device), torch.cat(states, dim=-1) if taps else logits.new_empty(*tokens.shape, 0)

    def _build(self, forms: Sequence[str]) -> Any:
        twin = tuning.twin(self.model)
        if forms:
            tuning.tune(twin, forms)
            rope.shorten(twin)
        lists = (m for m in twin.get_decoder().modules() if isinstance(m, nn.ModuleList))
        for index, layer in enumerate(next((m for m in lists if len(m) == len(self.windows)), ())):
            layer.forward = functools.partial(self._tap, index, layer.forward)
        readout = twin.get_output_embeddings()
        if isinstance(readout, tuning.Linear):
            self.lm_head, vars(readout)["product"] = readout.product, self._read_out
        else:
            self.lm_head, readout.forward = readout.forward, self._read_out
        return twin

    def _tap(self, index: int, forward: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if index in self._taps:
            self._states[index] = hidden_states
        return forward(hidden_states, *args, **kwargs)

    def _read_out(self, state: Tensor) -> Tensor:
        self._states[FINAL] = state
        return self.lm_head(state if self._last is None else pick(state, self._last))

    @torch.inference_mode()
    def _prove(self) -> None:
        """A branch of a cached tree must get the logits that the stock model gives the same text."""
        text = [token % self.config.vocab_size for token in (11, 23, 37, 41, 53, 67)]
        training, problem = self.model.training, None
        try:
            expected = (
                self.model.eval()(torch.tensor([text], device=self.device), use_cache=False).logits[0, 3:].float()
            )
        finally:
            self.model.train(training)
        if not expected.isfinite().all():
            raise EagleError(
                f"The target's logits are not finite in {self.model.dtype}. Try dtype=bfloat16 or float32."
            )
        try:
            cache = self.new_cache(1)
            self.prefill([text[:3]], cache, (0, FINAL))
            logits, _ = self.verify(
                np.array([[text[3], text[0], text[1], *text[4:]]]), np.array([[-1, 0, 1, 0, 3]]), cache
            )
            error = float((logits[0, [0, 3, 4]].float() - expected.to(self.device)).norm() / expected.norm())
            rough = self.model.dtype != torch.float32 or getattr(self.model, "is_quantized", False)
            if not error < (0.15 if rough else 2e-3):
                problem = f"its logits are off by {error:.1%}"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # an unknown architecture can fail in any way
            problem = first_line(error)
        if problem and self.forms:
            self.forms, self._twin = [], self._build([])
            self._prove()
        elif problem:
            raise EagleError(
                f"{type(self.model).__name__} cannot verify a tree of drafts ({problem}). A target must keep all its "
                "state in keys and values, and attend through transformers' attention interface."
            )

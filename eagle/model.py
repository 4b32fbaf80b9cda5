"""The object that `eagle.load` returns."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from eagle.decode.batch import Batch
from eagle.decode.costs import Costs
from eagle.decode.drafter import Drafter
from eagle.decode.loop import decode
from eagle.decode.networks import Network
from eagle.decode.planner import Plan, Planner
from eagle.decode.rules import Rules
from eagle.errors import EagleError
from eagle.publish import hub
from eagle.target import request
from eagle.target.forward import Target
from eagle.target.template import Message, Template

CHAT_TOKENS = 512


@dataclass
class Output(ModelOutput):
    sequences: Tensor | None = None
    acceptance_length: float | None = None  # new tokens for each pass of the target after the prompt's; plain is 1.0


class Model:
    """A target with its drafters. Whichever they are, it writes the text that the target would write alone."""

    def __init__(
        self,
        target: Target,
        template: Template | None,
        network: Network | None = None,
        lookup: bool = False,
        chain: int | None = None,
        head: str | None = None,
        costs: Costs | None = None,
    ) -> None:
        self._target, self._template, self._head = target, template, head
        self._network, self._lookup, self._chain = network, lookup, chain
        drafts = (network or lookup) and chain is None
        self._planner = Planner(costs or Costs(target), target.static) if drafts else None
        self._check_template = bool(network and network.taps)

    @property
    def target(self) -> Any:
        """The transformers model, as it was."""
        return self._target.model

    @property
    def device(self) -> torch.device:
        return self._target.device

    @cached_property
    def tokenizer(self) -> Any:
        return self._chat_template.tokenizer

    def generate(
        self,
        input_ids: Tensor | None = None,
        generation_config: Any = None,
        *,
        seed: int | None = None,
        draft_temperature: float | None = None,
        streamer: Any = None,
        **options: Any,
    ) -> Any:
        """Takes what transformers' `generate` takes, and refuses by name what it cannot honour.

        One `seed` gives one sampled text, with any drafter or none; without it, one is drawn from torch's generator.
        `draft_temperature` multiplies the target's temperature for the drafter alone. It changes speed, never text.
        """
        try:
            prepared = self._prepare(
                options.pop("inputs", input_ids), {**options, "generation_config": generation_config}
            )
        except Exception:
            if streamer is not None:
                streamer.end()  # its reader is often in another thread, which would wait for ever
            raise
        if streamer is not None:
            streamer.put(prepared.ids.cpu())
        return self._finish(prepared, seed, draft_temperature, streamer)

    def custom_generate(
        self,
        model: Any,
        input_ids: Tensor,
        seed: int | None = None,
        draft_temperature: float | None = None,
        **prepared: Any,
    ) -> Any:
        """For the stock model: `target.generate(ids, custom_generate=model.custom_generate)`."""
        if model is not self.target:
            raise EagleError(
                "custom_generate belongs to another model. Load it with eagle.load(head, target=this_model)."
            )
        received = request.received(model, self._target.limit, input_ids, **prepared)
        return self._finish(received, seed, draft_temperature, request.callers_streamer())

    def chat(self, messages: str | Sequence[Message], tools: list | None = None, **options: Any) -> str:
        """The answer to a conversation, under the target's chat template. `options` are those of `generate`."""
        ids, options = self._chat_request(messages, tools, options)
        answer = self.generate(ids, **options | {"return_dict_in_generate": False})[0, ids.shape[1] :].tolist()
        return self._chat_template.said(answer)

    def push_to_hub(
        self, repo: str, private: bool = False, revision: str | None = None, token: str | None = None
    ) -> str:
        """Uploads the head with a model card, in one commit, and returns its address."""
        if self._head is None:
            raise EagleError("This model was loaded without a head, so there is nothing to push.")
        return hub.push(self._head, repo, private=private, revision=revision, token=token)

    @property
    def _chat_template(self) -> Template:
        if self._template is None:
            raise EagleError(
                "This model was not loaded by name, so its tokenizer is unknown. Pass tokenizer= to eagle.load."
            )
        return self._template

    def _chat_request(
        self, messages: str | Sequence[Message], tools: list | None, options: dict[str, Any]
    ) -> tuple[Tensor, dict[str, Any]]:
        template = self._chat_template
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        ids = torch.tensor([template.prompt(messages, tools, today=True)], dtype=torch.int64, device=self.device)
        defaults = template.stopping | {"attention_mask": torch.ones_like(ids)}
        if not options.keys() & {"max_length", "generation_config"}:
            defaults["max_new_tokens"] = max(min(CHAT_TOKENS, self._target.limit - ids.shape[1]), 1)
        return ids, defaults | options

    def _begin(
        self, ids: Tensor, options: dict[str, Any], seed: int | None, draft_temperature: float | None = None
    ) -> tuple[Batch, Iterator[None]]:
        """`generate` a pass at a time, for the commands that show or time the passes."""
        return self._start(self._prepare(ids, options), seed, draft_temperature)

    def _prepare(self, ids: Any, options: dict[str, Any]) -> request.Request:
        options = {"tokenizer": self._template and self._template.tokenizer, **options}
        return request.prepare(self.target, self._target.limit, ids, options)

    def _start(
        self, prepared: request.Request, seed: int | None, draft_temperature: float | None = None
    ) -> tuple[Batch, Iterator[None]]:
        if draft_temperature is not None and not 0 <= draft_temperature < float("inf"):
            raise EagleError(f"draft_temperature is {draft_temperature}; expected zero or more.")
        rules = Rules.prepared(prepared.config, prepared.processors, prepared.criteria)
        seed = int(torch.randint(2**62, ())) if seed is None and rules.sample else seed or 0
        batch = Batch(prepared.ids, prepared.mask, rules, prepared.new_tokens, seed)
        if self._check_template and self._chat_template.absent_from(batch.rows[0].tokens):
            self._check_template = False
            warnings.warn(
                "This prompt lacks the chat template that the head was trained under. The text will be right, but "
                "fewer drafts will be accepted. Use chat(messages), or tokenizer.apply_chat_template.",
                stacklevel=4,
            )
        plain = len(batch.rows) > 1 and rules.need_lockstep
        drafter = Drafter(batch, None if plain else self._network, self._lookup and not plain, draft_temperature)
        planner = self._planner.plan if self._planner and not plain else lambda _: Plan(self._chain or 0)
        return batch, decode(self._target, batch, drafter, planner)

    def _finish(
        self, prepared: request.Request, seed: int | None, draft_temperature: float | None, streamer: Any
    ) -> Any:
        sent = 0
        try:
            batch, steps = self._start(prepared, seed, draft_temperature)
            for _ in steps:
                if streamer is not None:  # a column at a time, once every row has reached it
                    longest = max(len(row.drafted) for row in batch.all)
                    reached = min((len(row.drafted) for row in batch.all if row.room), default=longest)
                    for column in range(sent, reached):
                        streamer.put(batch.column(column))
                    sent = reached
        finally:
            if streamer is not None:
                streamer.end()
        return (
            Output(batch.sequences(), batch.acceptance_length)
            if prepared.config.return_dict_in_generate
            else batch.sequences()
        )

"""A call of `generate`, as transformers understands it.

The stock `generate` merges the model's generation config with the arguments, and builds the processors and stopping
criteria; then it hands over. So every option means here just what it means there, or is refused by name.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList, StopStringCriteria

from eagle.errors import EagleError

_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_OTHER_METHODS = (
    "penalty_alpha",
    "dola_layers",
    "constraints",
    "force_words_ids",
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
)
_OWN_STATE = ("assistant_model", "inputs_embeds", "past_key_values", "cache", "position_ids", "custom_generate")
_PREPARED = (
    "attention_mask",
    "position_ids",
    "cache_position",
    "use_cache",
    "logits_to_keep",
    "past_key_values",
    "cache",
)


@dataclass
class Request:
    ids: Tensor
    mask: Tensor
    new_tokens: int
    config: Any
    processors: Sequence[Any]
    criteria: Sequence[Any]


def prepare(model: Any, limit: int, ids: Any, options: dict[str, Any]) -> Request:
    """Runs the stock `generate` up to the point where it would decode."""
    _refuse([name for name in _OWN_STATE if options.get(name) is not None])
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
        raise EagleError("generate takes token ids as an integer tensor [batch, length]. For text, use chat(messages).")
    _refuse_methods(options.get)
    _require_room(ids, options.get("attention_mask"), limit)
    tokenizer = options.pop("tokenizer")

    def hand_over(model: Any, input_ids: Tensor, **prepared: Any) -> Request:
        return received(model, limit, input_ids, **prepared)

    # The stock generate withholds the tokenizer from its own stop strings when it hands over, so they are added here.
    config = options.get("generation_config") or model.generation_config
    if strings := options.pop("stop_strings", None) or config.stop_strings:
        criteria = [*(options.get("stopping_criteria") or []), StopStringCriteria(tokenizer, strings)]
        options |= {"stopping_criteria": StoppingCriteriaList(criteria), "stop_strings": None}
    return model.generate(ids, custom_generate=hand_over, **options)


def received(
    model: Any,
    limit: int,
    ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **prepared: Any,
) -> Request:
    """What the stock `generate` gives a `custom_generate` function."""
    _refuse_methods(lambda name: getattr(generation_config, name, None))
    _refuse([name for name in _OUTPUTS if getattr(generation_config, name, False)])
    _refuse([name for name, value in prepared.items() if name not in _PREPARED and value is not None])
    for name in ("cache", "past_key_values"):
        if prepared.get(name) is not None and prepared[name].get_seq_length():
            _refuse([name])
    mask = prepared.get("attention_mask")
    mask = torch.ones_like(ids) if mask is None else mask
    longest = _require_room(ids, mask, limit)
    if not mask[:, -1].all():
        raise EagleError(
            'The batch is padded on the right, so the answers would follow padding. Set padding_side="left".'
        )
    if not 0 <= int(ids.min()) <= int(ids.max()) < model.get_input_embeddings().num_embeddings:
        raise EagleError("The prompt has token ids outside the target's vocabulary. Use the target's own tokenizer.")
    lengths = [c.max_length for c in stopping_criteria if type(c).__name__ == "MaxLengthCriteria"]
    new_tokens = max(min(lengths, default=generation_config.max_length) - ids.shape[1], 1)
    if longest + new_tokens > limit:
        new_tokens = limit - longest
        warnings.warn(
            f"The target's context of {limit} tokens leaves room for {new_tokens} new ones at most.", stacklevel=2
        )
    return Request(ids, mask, new_tokens, generation_config, logits_processor, stopping_criteria)


def callers_streamer() -> Any:
    """The stock `generate` starts its streamer, but does not hand it over. Its reader would wait for ever."""
    frame: Any = sys._getframe()
    while frame and not (frame.f_code.co_name == "generate" and "custom_generate" in frame.f_locals):
        frame = frame.f_back
    return frame.f_locals.get("streamer") if frame else None


def _require_room(ids: Tensor, mask: Tensor | None, limit: int) -> int:
    if not ids.numel():
        raise EagleError("The prompt is empty. Give at least one token.")
    longest = ids.shape[1] if mask is None else int(mask.sum(1).max())
    if longest >= limit:
        raise EagleError(
            f"The prompt has {longest} tokens, and the target's context holds {limit}, answer included. Shorten it."
        )
    return longest


def _refuse_methods(option: Callable[[str], Any]) -> None:
    _refuse(["num_beams"] * ((option("num_beams") or 1) > 1) + [name for name in _OTHER_METHODS if option(name)])


def _refuse(names: Sequence[str]) -> None:
    if names:
        raise EagleError(f"eagle cannot honour {', '.join(names)}. Leave it out, or use transformers' own generate.")

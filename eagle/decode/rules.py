"""How tokens are chosen, and when a row ends: what transformers prepared, sorted by what each part needs to see."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from eagle.decode import noise

# These look at one row of scores and nothing else, so they can be applied to any nodes at once.
_BLIND = tuple(
    getattr(transformers, f"{name}LogitsWarper")
    for name in ("Temperature", "TopK", "TopP", "MinP", "Typical", "Epsilon", "Eta")
)
_STATEFUL = (
    "UnbatchedClassifierFreeGuidanceLogitsProcessor",
    "SynthIDTextWatermarkLogitsProcessor",
    "PrefixConstrainedLogitsProcessor",
)


@dataclass
class Rules:
    eos: frozenset[int] = frozenset()
    pad: int = 0
    sample: bool = False
    temperature: float = 1.0
    top_k: int | None = None
    processors: Sequence[Any] = field(default_factory=list)  # these read the text so far
    warpers: Sequence[Any] = field(default_factory=list)  # these do not, and come after
    criteria: Sequence[Any] = field(default_factory=list)  # other than EOS and length

    @classmethod
    def prepared(cls, config: Any, processors: Sequence[Any], criteria: Sequence[Any]) -> "Rules":
        split = max((i + 1 for i, processor in enumerate(processors) if type(processor) not in _BLIND), default=0)
        warpers = list(processors)[split:]
        eos = [c for c in criteria if type(c) is transformers.EosTokenCriteria]
        eos_ids = frozenset(token for criterion in eos for token in criterion.eos_token_id.tolist())
        return cls(
            eos=eos_ids,
            pad=int(config._pad_token_tensor) if config._pad_token_tensor is not None else 0,
            sample=bool(config.do_sample),
            temperature=config.temperature or 1.0,
            top_k=next((warper.top_k for warper in warpers if type(warper) is transformers.TopKLogitsWarper), None),
            processors=list(processors)[:split],
            warpers=warpers,
            criteria=[c for c in criteria if c not in eos and type(c) is not transformers.MaxLengthCriteria],
        )

    @property
    def need_lockstep(self) -> bool:
        """A caller's own code may keep state, and count on one call for each step of the whole batch."""
        kinds = [type(part) for part in (*self.processors, *self.criteria)]
        return any(not kind.__module__.startswith("transformers.") or kind.__name__ in _STATEFUL for kind in kinds)

    def choose(self, scores: Tensor, keys: Sequence[int]) -> list[int]:
        """A token for each row of [n, vocab], which the processors have already seen."""
        scores = scores.to(torch.float32)
        for warper in self.warpers:
            scores = warper(None, scores)
        if self.sample:
            return noise.sample(scores, keys, self.top_k).tolist()
        return (scores.numpy() if scores.is_cpu else scores).argmax(1).tolist()  # NumPy's is ten times as fast

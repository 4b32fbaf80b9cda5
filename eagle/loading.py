"""`eagle.load`: a target and its drafters, refused unless they belong together."""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch

from eagle.decode.costs import Costs
from eagle.decode.networks import HeadNetwork, ModelNetwork, Network
from eagle.errors import EagleError
from eagle.head.folder import Binding, load_head
from eagle.head.module import Head
from eagle.model import Model
from eagle.pairing import open_target, require_draft_model
from eagle.settings import DRAFTERS, CheckSettings
from eagle.target.forward import Target
from eagle.target.source import Source
from eagle.target.template import Template

# Options of from_pretrained:
_DOWNLOADING = ("revision", "token", "cache_dir", "local_files_only")
_PLACING = ("quantization_config", "device_map", "max_memory", "offload_folder", "attn_implementation")


def load(
    head: str | os.PathLike | None = None,
    target: Any = None,
    *,
    drafter: str = "auto",
    draft_model: Any = None,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    chain: int | None = None,
    compile: bool = False,
    trust_remote_code: bool = False,
    **from_pretrained: Any,
) -> Model:
    """Raises MismatchError, saying what differs, if the head or the draft model does not fit the target.

    head: a folder or a Hub id.
    target: a Hub id, a folder or a transformers model, which is left as it was. Default: the one that the head names.
    drafter: "head", "model" (the `draft_model`), "ngram", "none", or "auto" for what was given plus n-grams.
    tokenizer: for a target in memory that was not loaded by name.
    dtype: default fp32 on a CPU, and the checkpoint's own elsewhere.
    chain: always draft this many tokens in a row, as vLLM does, in place of the fastest tree. For measuring.
    compile: verify under torch.compile with fixed shapes, which on CUDA means CUDA graphs.
    from_pretrained: for transformers, such as `quantization_config`, `device_map` or `revision`.
    """
    if drafter not in DRAFTERS:
        raise EagleError(f"drafter is {drafter!r}; expected one of: {', '.join(DRAFTERS)}.")
    if chain is not None and not (isinstance(chain, int) and chain >= 1):
        raise EagleError(f"chain is {chain!r}; expected a number of drafts, one or more.")
    require_drafter(drafter, head, draft_model)
    parts = Parts.load(
        head, target, draft_model, tokenizer, device, dtype, compile, trust_remote_code, **from_pretrained
    )
    return parts.model(drafter, chain)


def require_drafter(drafter: str, head: Any, draft_model: Any) -> None:
    if drafter == "head" and head is None:
        raise EagleError("drafter=head needs a head. Train one with eagle run, or use drafter=ngram.")
    if drafter == "model" and draft_model is None:
        raise EagleError("drafter=model needs draft_model=, a smaller model with the same tokenizer.")
    if drafter == "auto" and head is not None and draft_model is not None:
        raise EagleError("Both a head and a draft_model were given. Choose with drafter=head or drafter=model.")


@dataclass
class Parts:
    """What is loaded once, and shared by models that differ only in how they draft."""

    source: Source
    target: Target
    template: Template | None
    head: Head | None = None
    binding: Binding | None = None
    name: str | None = None
    draft: Target | None = None
    costs: Costs | None = None

    @classmethod
    def load(
        cls,
        head: Any,
        target: Any = None,
        draft_model: Any = None,
        tokenizer: Any = None,
        device: Any = None,
        dtype: Any = None,
        compile: bool = False,
        trust_remote_code: bool = False,
        **options: Any,
    ) -> "Parts":
        hub = {name: options.pop(name) for name in _DOWNLOADING if name in options}
        source, module, binding = open_target(head, target, tokenizer, trust_remote_code, **hub)
        smaller = None if draft_model is None else Source(draft_model, trust_remote_code=trust_remote_code)
        if smaller:
            require_draft_model(source, smaller)
        loaded = source.load(device, dtype, **options)
        if binding and options.keys() - _PLACING:  # others can choose different files, or change the config
            binding.require(Source(loaded, source.tokenizer, trust_remote_code, **hub))
        tuned = Target(loaded, compile=compile)
        template = draft = None
        if source.has_tokenizer:
            template = binding.template(source) if binding else source.template()
        if smaller:
            draft = Target(smaller.load() if smaller.model else smaller.load(tuned.device, tuned.model.dtype))
        return cls(source, tuned, template, module, binding, head and str(head), draft)

    @classmethod
    def of(cls, settings: CheckSettings) -> "Parts":
        require_drafter(getattr(settings, "drafter", "none"), settings.head, settings.draft_model)
        compile = getattr(settings, "compile", False)
        return cls.load(
            settings.head,
            settings.target,
            settings.draft_model,
            None,
            settings.device,
            settings.dtype,
            compile,
            settings.trust_remote_code,
        )

    def with_head(self, name: str) -> "Parts":
        head, binding = load_head(name)
        binding.require(self.source)
        return replace(self, head=head, binding=binding, name=name)

    def model(self, drafter: str, chain: int | None = None) -> Model:
        network: Network | None = None
        if self.head is not None and drafter in ("auto", "head"):
            network = HeadNetwork(self.head, self.target)
        elif self.draft is not None and drafter in ("auto", "model"):
            network = ModelNetwork(self.draft, self.target)
        if self.costs is None and drafter != "none" and chain is None:
            self.costs = Costs(self.target)
        return Model(self.target, self.template, network, drafter in ("auto", "ngram"), chain, self.name, self.costs)

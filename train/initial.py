"""The head that a run starts from: its draft vocabulary, its first weights and the scales of its inputs."""

import torch
from torch import Tensor

from eagle import progress
from eagle.errors import EagleError
from eagle.head.config import HeadConfig
from eagle.head.folder import load_head
from eagle.head.module import Head
from eagle.head.unroll import pack
from eagle.settings import TrainSettings
from eagle.target.readout import Readout
from train import batches
from train.corpus import Corpus

COVERAGE = 0.985  # of the training answers, by a draft vocabulary that sizes itself
MAX_VOCABULARY = 32_000


def draft_vocabulary(counts: Tensor, size: int | None) -> Tensor:
    """The most frequent tokens. Unseen ones fill it up in the order of their ids, which is roughly by frequency too."""
    ranked = counts.sort(descending=True, stable=True)
    if size is None:
        needed = int((ranked.values.cumsum(0) < COVERAGE * counts.sum()).sum()) + 1
        size = min(-(-needed // 1024) * 1024, MAX_VOCABULARY)
    return ranked.indices[:size].sort().values


@torch.no_grad()
def initial_head(settings: TrainSettings, corpus: Corpus, teacher: Readout) -> tuple[Head, Tensor]:
    """Returns the head with `fc` in the scaled space that `Objective` trains in, and the scales."""
    torch.manual_seed(settings.seed)
    head = _warm(settings, corpus) if settings.warm_start else _fresh(settings, corpus, teacher)
    rows = corpus.read(batches.epoch(corpus.training, corpus.lengths, 8192, settings.seed, 0)[0])
    sample = pack(rows, corpus.manifest.taps, head.config.taps)
    scales = torch.ones(())
    if head.third and settings.recipe.scale_inputs and not (head.config.fc_norm or head.config.norm_before_fc):
        scales = _sizes(sample.features[sample.rows])
        if settings.warm_start:
            head.fc.weight *= scales
    if head.third:
        head.lm_head.weight.requires_grad_(settings.recipe.lm_head != "frozen")
        if settings.recipe.lm_head != "random" and not settings.warm_start:
            head.norm.weight.copy_(
                _sizes(sample.final) * teacher.scale
            )  # the size of what these rows are used to reading
    return head, scales


def _sizes(values: Tensor) -> Tensor:
    sizes = values.float().square().mean(0).sqrt()
    return sizes.clamp(min=0.01 * float(sizes.median()) + 1e-8)


def _fresh(settings: TrainSettings, corpus: Corpus, teacher: Readout) -> Head:
    arch, tokens = settings.arch, draft_vocabulary(corpus.token_counts, settings.recipe.draft_vocab)
    if arch.kind == "eagle1" and (arch.fc_norm or arch.norm_output):
        raise EagleError("arch.fc_norm and arch.norm_output belong to EAGLE-3. Use arch=eagle3 or arch=eagle3.1.")
    target, taps = corpus.source.config.get_text_config(), tuple(corpus.manifest.taps[:-1])
    head = Head(
        HeadConfig.for_target(target, arch.kind, taps, len(tokens), fc_norm=arch.fc_norm, norm_output=arch.norm_output)
    )
    if head.third:
        head.set_vocabulary(tokens)
        if settings.recipe.attend_to_self:
            _attend_to_self(head)
        if settings.recipe.lm_head != "random":
            head.lm_head.weight.copy_(teacher.weight[tokens])
    return head


def _attend_to_self(head: Head) -> None:
    """EAGLE-3 sees the newest token only through attention, and a random layer takes long to find it there.

    With queries equal to keys, a row's best match is itself; and the values start as the embedding alone.
    """
    config, attention = head.config, head.layer.self_attn
    width, group = config.hidden_size, config.num_attention_heads // config.num_key_value_heads
    keys = attention.k_proj.weight.normal_(0, 2 / (2 * width) ** 0.5)
    attention.q_proj.weight.copy_(keys.unflatten(0, (-1, config.head_dim)).repeat_interleave(group, 0).flatten(0, 1))
    attention.v_proj.weight.zero_()[:, :width] = torch.nn.init.orthogonal_(torch.empty(len(keys), width))


def _warm(settings: TrainSettings, corpus: Corpus) -> Head:
    """Any head of the right shape will do, since training binds it anew. It keeps its vocabulary map."""
    head, _ = load_head(str(settings.warm_start))
    config, target = head.config, corpus.source.config.get_text_config()
    if (config.hidden_size, config.vocab_size) != (target.hidden_size, target.vocab_size):
        raise EagleError(
            f"{settings.warm_start} has width {config.hidden_size} and vocabulary {config.vocab_size}, "
            "but the target has "
            f"{target.hidden_size} and {target.vocab_size}. Leave out warm_start=."
        )
    if not set(config.taps) <= set(corpus.manifest.taps):
        raise EagleError(
            f"{settings.warm_start} reads taps {list(config.taps)}, which the store lacks. Capture with those taps=."
        )
    progress.say(f"Starting from {settings.warm_start}, whose architecture and draft vocabulary are kept.")
    return head

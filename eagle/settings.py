"""The options of each command, as types and checks. Their defaults and meanings are in `configs/`."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from eagle.errors import EagleError, first_line

DRAFTERS = ("auto", "head", "ngram", "model", "none")
ENGINES = ("vllm", "sglang", "speculators", "official")

_CHOICES = {
    "answers": ("target", "given"),
    "precision": ("bf16", "int8", "fp32", "none"),
    "drafter": DRAFTERS,
    "format": ENGINES,
    "optimizer": ("muon", "adamw"),
    "lm_head": ("frozen", "trained", "random"),
    "mixed_precision": ("auto", "bf16", "no"),
    "kind": ("eagle1", "eagle3"),
}
_MAY_BE_ZERO = {
    *("seed", "temperature", "answer_temperature", "draft_temperature", "top_k", "min_p", "port", "server_retries"),
    *("feature_weight", "token_weight", "feature_noise", "weight_decay", "warmup", "max_steps", "pointing_weight"),
}


@dataclass
class Checked:
    """Numbers are positive unless they are listed above, and some words come from a list."""

    def __post_init__(self) -> None:
        for name, value in ((field.name, getattr(self, field.name)) for field in fields(self)):
            if name in _CHOICES and value not in _CHOICES[name]:
                raise EagleError(f"{name} is {value!r}; expected one of: {', '.join(_CHOICES[name])}.")
            if type(value) in (int, float) and not (0 < value < float("inf") or (value == 0 and name in _MAY_BE_ZERO)):
                raise EagleError(
                    f"{name} is {value}; expected {'zero or more' if name in _MAY_BE_ZERO else 'a positive number'}."
                )


@dataclass
class TargetSettings(Checked):
    target: str | None
    device: str | None
    dtype: str | None
    trust_remote_code: bool


@dataclass
class DataSettings(TargetSettings):
    data: list[str]
    split: str
    columns: dict[str, str]
    chat_template: str | None
    template_args: dict[str, Any]
    max_length: int

    def template_text(self) -> str | None:
        try:
            return Path(self.chat_template).read_text(encoding="utf-8-sig") if self.chat_template else None
        except (OSError, ValueError) as error:
            raise EagleError(f"chat_template should name a Jinja file in UTF-8: {first_line(error)}") from error


@dataclass
class PreviewSettings(DataSettings):
    json: bool
    limit: int | None


@dataclass
class CaptureSettings(DataSettings):
    out: str
    max_tokens: int | None
    capture_minutes: float | None
    answers: str
    answer_tokens: int
    answer_temperature: float
    taps: list[int] | None
    precision: str
    capture_batch: int
    shard_mb: float
    seed: int
    server: str | None
    server_model: str | None
    server_concurrency: int
    server_timeout: float
    server_retries: int


@dataclass
class Architecture(Checked):
    kind: str
    fc_norm: bool
    norm_output: bool


@dataclass
class Recipe(Checked):
    optimizer: str
    lr: float | None
    weight_decay: float
    warmup: float
    clip: float
    clip_by_value: bool
    unroll: int
    unroll_decay: float
    token_weight: float
    teacher_temperature: float
    feature_weight: float
    pointing_weight: float
    feature_noise: float
    lm_head: str
    scale_inputs: bool
    attend_to_self: bool
    attend_to_repeats: bool
    draft_vocab: int | None


@dataclass
class TrainSettings(CaptureSettings):
    features: str | None
    arch: Architecture
    recipe: Recipe
    warm_start: str | None
    epochs: int
    max_steps: int | None
    max_minutes: float | None
    batch_tokens: int | None
    micro_tokens: int
    mixed_precision: str
    checkpointing: bool
    save_every: int
    keep_checkpoints: int
    validate_every: int
    wandb: str | None
    push: str | None
    private: bool


@dataclass
class CheckSettings(TargetSettings):
    head: str | None
    draft_model: str | None


@dataclass
class DecodeSettings(CheckSettings):
    drafter: str
    compile: bool
    max_new_tokens: int
    temperature: float
    seed: int

    def generate_options(self) -> dict[str, Any]:
        sampling = {"temperature": self.temperature} if self.temperature else {}
        return {"max_new_tokens": self.max_new_tokens, "do_sample": bool(sampling), **sampling}


@dataclass
class GenerateSettings(DecodeSettings):
    prompt: str
    system: str | None


@dataclass
class DemoSettings(DecodeSettings):
    host: str
    port: int


@dataclass
class EvalSettings(DecodeSettings):
    out: str
    questions: list[str]
    split: str
    columns: dict[str, str]
    limit: int | None
    turns: int | None
    batch_size: int
    compare: list[str]
    breakdown: bool


@dataclass
class AdoptSettings(TargetSettings):
    head: str
    out: str
    taps: list[int] | None
    questions: list[str]
    limit: int
    max_new_tokens: int


@dataclass
class ExportSettings(TargetSettings):
    head: str
    format: str
    out: str


@dataclass
class PushSettings(Checked):
    head: str
    repo: str
    private: bool
    revision: str | None
    report: str | None
    base_model: str | None

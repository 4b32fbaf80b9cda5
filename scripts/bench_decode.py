"""Is speculation ever slower? Each case times its contenders in turn on the same prompts, and prints their ratios.

python scripts/bench_decode.py useless batch lookup --head runs/quickstart/head
python scripts/bench_decode.py assisted --target BIG --draft-model SMALL
python scripts/bench_decode.py temperature --head runs/quickstart/head      (or --target and --draft-model)
python scripts/bench_decode.py ties --head runs/quickstart/head --dtype bfloat16
python scripts/bench_decode.py passes --shape 8b      (random weights, so it needs no download)
"""

import argparse
import time
from dataclasses import replace
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from eagle.conversations.reading import Data
from eagle.decode.costs import Costs
from eagle.evaluate import figures, machine, timing
from eagle.evaluate.questions import read_questions
from eagle.evaluate.ties import near_tie
from eagle.head.module import Head
from eagle.loading import Parts
from eagle.model import Model
from eagle.target.forward import Target
from eagle.target.source import pick_device

SHAPES = {"135m": (576, 1536, 30, 9, 3, 49152), "8b": (4096, 14336, 32, 32, 8, 128256)}
_SHAPE_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)


def in_step(models: dict[str, Model], prompts: list[list[int]], options: dict[str, Any]) -> dict[str, timing.Timed]:
    """Takes turns pass by pass, so that even a machine whose speed drifts by the second shows small differences."""
    runs, seconds = {}, dict.fromkeys(models, 0.0)
    for name, model in models.items():
        ids, mask = timing.padded(prompts, options["pad_token_id"], model.device)
        runs[name] = model._begin(ids, options | {"attention_mask": mask}, 0)
    while going := [name for name, (batch, _) in runs.items() if any(row.room for row in batch.all)]:
        name = min(going, key=lambda name: sum(len(row.drafted) for row in runs[name][0].all))
        start = time.perf_counter()
        next(runs[name][1])
        seconds[name] += time.perf_counter() - start
    return {name: timing.Timed.of(batch, seconds[name], 0) for name, (batch, _) in runs.items()}


def compare(contenders: dict[str, Any], prompts: list[list[int]], options: dict[str, Any], rows: int = 1) -> None:
    """The first contender is the baseline. Our own models race pass by pass, and others answer by answer."""

    def race(at: int, options: dict[str, Any]) -> dict[str, timing.Timed]:
        if all(isinstance(contender, Model) for contender in contenders.values()):
            return in_step(contenders, prompts[at : at + rows], options)
        return timing.race(contenders, prompts[at : at + rows], options, at // rows)

    race(0, options | {"max_new_tokens": 2})
    rounds = [race(at, options) for at in range(0, len(prompts), rows)]
    work = {name: np.array([(sum(map(len, r[name].answers)), r[name].seconds) for r in rounds]) for name in contenders}
    baseline = next(iter(contenders))
    for name in contenders:
        ratio, interval = figures.ratio(work[name], work[baseline])
        same = sum(a == b for r in rounds for a, b in zip(r[name].answers, r[baseline].answers, strict=True))
        length = figures.acceptance_length([steps for r in rounds for steps in r[name].steps])
        print(
            f"  {name:<30} {work[name][:, 0].sum() / work[name][:, 1].sum():6.1f} tokens/s  {ratio:.2f}x "
            f"{np.round(interval or [], 2)}  acceptance length {length:.3f}  identical {same}/{len(prompts)}",
            flush=True,
        )


def ties(parts: Parts, prompts: list[list[int]], options: dict[str, Any]) -> None:
    """How often drafted and plain decoding part, in how many tokens, and whether rounding explains it."""
    plain, drafted = parts.model("none"), timing.ours(parts.model("head" if parts.head else "ngram", chain=2))
    tokens = parted = tied = 0
    for prompt in prompts:
        (one,), (other,) = (decoder([prompt], options).answers for decoder in (timing.ours(plain), drafted))
        tokens += len(commonprefix([one, other])) + (one != other)
        parted, tied = (
            parted + (one != other),
            tied + (one != other and near_tie(plain, prompt, one, other, options, 0)),
        )
    print(f"  {parted} of {len(prompts)} answers part within {tokens:,} tokens, {tied} of them at a near-tie")


def run(case: str, parts: Parts, prompts: list[list[int]], options: dict[str, Any]) -> None:
    model, plain = parts.target.model, parts.model("none")
    if case == "useless" and parts.head:
        useless = replace(parts, head=Head(parts.head.config))
        compare({"plain": plain, "random head": useless.model("head")}, prompts, options)
    elif case == "batch":
        compare({"plain": plain, "auto": parts.model("auto")}, prompts, options, rows=8)
    elif case == "lookup":
        theirs = {f"transformers, lookup of {n}": timing.stock(model, prompt_lookup_num_tokens=n) for n in (3, 10)}
        compare(theirs | {"ngram": timing.ours(parts.model("ngram"))}, prompts, options)
    elif case == "assisted" and parts.draft:
        theirs = {"transformers, assisted": timing.stock(model, assistant_model=parts.draft.model)}
        compare(theirs | {"plain": timing.ours(plain), "model": timing.ours(parts.model("model"))}, prompts, options)
    elif case == "temperature":
        chain = parts.model("head" if parts.head else "model", chain=1)
        contenders = {f"draft_temperature={t}": timing.ours(chain, draft_temperature=t) for t in (0, 0.4, 0.7, 1, 1.5)}
        compare(contenders, prompts, options | {"do_sample": True, "temperature": 1.0}, rows=len(prompts))
    elif case == "ties":
        ties(parts, prompts, options)
    else:
        raise SystemExit(f"The case {case} needs --head or --draft-model.")


@torch.inference_mode()
def passes(shape: str) -> None:
    """Milliseconds for a pass over k tokens after a short prompt: what verifying a tree of k costs."""
    device = pick_device()
    with device:
        model = AutoModelForCausalLM.from_config(
            LlamaConfig(**dict(zip(_SHAPE_FIELDS, SHAPES[shape], strict=True))), dtype=torch.bfloat16
        )
    model = (model.float() if device.type == "cpu" else model).eval()
    print(machine.hardware(device), model.dtype)

    def stock(size: int) -> float:
        ids = torch.zeros(1, 32 + size, dtype=torch.int64, device=device)
        output = model(ids[:, :32])
        output.logits[0, 0, 0].item()
        name, start = "cache" if "cache" in output else "past_key_values", time.perf_counter()
        model(ids[:, 32:], **{name: output[name]}).logits[0, 0, 0].item()
        return time.perf_counter() - start

    sizes = np.array([1, 2, 4, 8, 16, 32])
    print("  k        ", sizes)
    print("  stock    ", np.round([1000 * min(stock(size) for _ in range(4)) for size in sizes], 1))
    for name in ["tuned", *["compiled"] * (device.type != "cpu")]:
        print(f"  {name:<9}", np.round(1000 * Costs(Target(model, compile=name == "compiled")).of(sizes, 0), 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "cases", nargs="+", choices=["useless", "batch", "lookup", "assisted", "temperature", "ties", "passes"]
    )
    for name in ("--head", "--target", "--draft-model", "--questions", "--dtype"):
        parser.add_argument(name)
    parser.add_argument("--limit", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--shape", choices=SHAPES, default="135m")
    args = parser.parse_args()
    if "passes" in args.cases:
        passes(args.shape)
    if cases := [case for case in args.cases if case != "passes"]:
        parts = Parts.load(args.head, args.target, args.draft_model, dtype=args.dtype)
        assert parts.template
        questions = read_questions(Data([args.questions]) if args.questions else None, args.limit)
        prompts = [parts.template.prompt(question.messages[:1]) for question in questions]
        print(parts.source.name, machine.hardware(parts.target.device), parts.target.model.dtype)
        for case in cases:
            print(case)
            run(case, parts, prompts, parts.template.stopping | {"do_sample": False, "max_new_tokens": args.tokens})


if __name__ == "__main__":
    main()

"""Runs an evaluation, a batch of questions at a time. Each batch is saved as it ends, so a rerun resumes."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from eagle import files, progress
from eagle.conversations.reading import Data
from eagle.conversations.shapes import Conversation
from eagle.decode.costs import Costs
from eagle.errors import EagleError
from eagle.evaluate import documents, figures, machine, timing
from eagle.evaluate.chains import chain_acceptance
from eagle.evaluate.figures import DRAFTED, PLAIN, STOCK
from eagle.evaluate.questions import read_questions
from eagle.evaluate.ties import near_tie
from eagle.evaluate.verdict import verdict
from eagle.head.folder import head_digest
from eagle.loading import Parts
from eagle.model import Model
from eagle.settings import EvalSettings
from eagle.target.template import Message

FORMAT_VERSION = 1
LONGEST_CHAIN = 7


def evaluate(settings: EvalSettings) -> dict[str, Any]:
    data = Data(settings.questions, settings.split, settings.columns) if settings.questions else None
    questions = read_questions(data, settings.limit)
    if not Path(settings.out, "measurements").exists():
        files.require_unused(Path(settings.out))
    return Evaluation(settings, Parts.of(settings), questions).run()


class Evaluation:
    def __init__(
        self, settings: EvalSettings, parts: Parts, questions: Sequence[Conversation], drafted: Model | None = None
    ) -> None:
        if parts.template is None:
            raise EagleError(f"{parts.source.name} has no tokenizer, so it cannot be asked questions.")
        self.settings, self.parts, self.questions, self.template = settings, parts, questions, parts.template
        self.folder, self.options = Path(settings.out), settings.generate_options() | self.template.stopping
        self.plain = parts.model("none")
        models = {PLAIN: self.plain}
        if settings.breakdown and settings.drafter == "auto" and (parts.head or parts.draft):
            models |= {name: parts.model(name) for name in ("ngram", "head" if parts.head else "model")}
        models[DRAFTED] = drafted or parts.model(settings.drafter)
        models |= {f"{DRAFTED} {name}": parts.with_head(name).model(settings.drafter) for name in settings.compare}
        self.contenders = {STOCK: timing.stock(parts.target.model, settings.seed)}
        self.contenders |= {name: timing.ours(model, settings.seed) for name, model in models.items()}

    def run(self) -> dict[str, Any]:
        self._open()
        size, rounds, warm = self.settings.batch_size, [], False
        with progress.bar("Evaluating", len(self.questions), "question") as bar:
            for number, start in enumerate(range(0, len(self.questions), size)):
                path, group = self.folder / "measurements" / f"{number:05d}.json", self.questions[start : start + size]
                if not path.exists():
                    if not warm:
                        greeting, warm = self.template.prompt([{"role": "user", "content": "Hello!"}]), True
                        timing.race(self.contenders, [greeting] * size, self.options | {"max_new_tokens": 8}, 0)
                    files.write_json(path, {"rounds": self._ask(group, number)})
                rounds += files.read_json(path)["rounds"]
                bar.update(len(group))
        if not rounds:
            raise EagleError("No question leaves room for an answer in the target's context. Lower max_new_tokens.")
        report = self._report(rounds)
        documents.write(self.folder, report, rounds)
        return report

    def _open(self) -> None:
        settings, path = self.settings, self.folder / "measurements" / "settings.json"
        decisive = {name: value for name, value in asdict(settings).items() if name not in ("out", "head", "target")}
        decisive["questions"] = hashlib.sha256(repr(self.questions).encode()).hexdigest()[:16]
        decisive["heads"] = [head_digest(name) for name in (settings.head, *settings.compare) if name]
        decisive["target"] = None if settings.head else self.parts.source.name  # a head vouches for its own
        if path.exists():
            files.require_same_settings(self.folder, files.read_json(path, FORMAT_VERSION), decisive)
        else:
            files.write_json(path, {"format_version": FORMAT_VERSION, **decisive})

    def _ask(self, group: Sequence[Conversation], number: int) -> list[dict[str, Any]]:
        """A round for each turn. Every contender continues from plain decoding's earlier answers."""
        histories: list[list[Message]] = [
            [m for m in question.messages[:1] if m["role"] == "system"] for question in group
        ]
        turns = [[m for m in question.messages if m["role"] == "user"][: self.settings.turns] for question in group]
        rounds = []
        for turn in range(max(map(len, turns))):
            prompts = {}
            for i, question in enumerate(group):
                if turn < len(turns[i]):
                    histories[i].append(turns[i][turn])
                    prompts[i] = self.template.prompt(histories[i], question.tools)
                    if len(prompts[i]) + self.settings.max_new_tokens > self.parts.target.limit:
                        progress.say(
                            f"Question {question.question_id} ends before turn {turn + 1}: the context is full."
                        )
                        del prompts[i], turns[i][turn:]
            if not prompts:
                break
            results = timing.race(self.contenders, list(prompts.values()), self.options, number + turn)
            for i, answer in zip(prompts, results[PLAIN].answers, strict=True):
                histories[i].append(self.template.message(self.template.said(answer)))
            rows = [
                {"question": group[i].question_id, "category": group[i].category, "prompt": prompt}
                | self._compare(prompt, {name: timed.answers[row] for name, timed in results.items()})
                for row, (i, prompt) in enumerate(prompts.items())
            ]
            timings = {
                name: asdict(timed) | {"texts": [self.template.said(a) for a in timed.answers]}
                for name, timed in results.items()
            }
            rounds.append({"turn": turn, "rows": rows, "results": timings})
        return rounds

    def _compare(self, prompt: list[int], answers: dict[str, list[int]]) -> dict[str, list[str]]:
        """Who differs from plain decoding? Transformers samples with other noise, so it counts only when greedy."""
        compared = [name for name in answers if name != STOCK or not self.settings.temperature]
        differing = [name for name in compared if answers[name] != answers[PLAIN]]
        tied = {
            name: near_tie(self.plain, prompt, answers[PLAIN], answers[name], self.options, self.settings.seed)
            for name in differing
        }
        return {"differing": differing, "beyond_near_tie": [name for name in differing if not tied[name]]}

    def _report(self, rounds: list[dict[str, Any]]) -> dict[str, Any]:
        settings, parts = self.settings, self.parts
        report = {"format_version": FORMAT_VERSION, **figures.summarise(rounds)}
        if parts.head and parts.binding and settings.head:
            texts = [
                (row["prompt"], answer)
                for r in rounds
                for row, answer in zip(r["rows"], r["results"][PLAIN]["answers"], strict=True)
            ]
            acceptance = chain_acceptance(
                parts.head, parts.target, progress.each("Chains", texts, "answer"), LONGEST_CHAIN
            )
            weights = [sum(p.numel() for p in module.parameters()) for module in (parts.head, parts.target.model)]
            report["head"] = figures.of_head(acceptance, weights[0] / weights[1]) | {
                "digest": head_digest(settings.head),
                "in_training": (parts.binding.training or {}).get("validation"),
            }
        report["verification_cost"] = (parts.costs or Costs(parts.target)).growth(settings.batch_size, 4)
        report["setup"] = {
            "target": parts.source.name,
            "questions": [Path(name).name for name in settings.questions] or ["the shipped set"],
            **{name: getattr(settings, name) for name in ("drafter", "max_new_tokens", "temperature", "batch_size")},
            "hardware": machine.hardware(parts.target.device),
            "dtype": str(parts.target.model.dtype).removeprefix("torch."),
            "kernels": next(iter(parts.target.forms), "plain"),
            "versions": machine.versions(),
        }
        return report | {"verdict": verdict(report)}

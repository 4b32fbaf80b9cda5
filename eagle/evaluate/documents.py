"""A report as JSON, as Markdown and for the terminal, and the answers in the official scripts' format."""

import json
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from eagle import files
from eagle.evaluate import plots
from eagle.evaluate.figures import DRAFTED, PLAIN, STOCK

Table = list[list[str]]

DEFINITION = "Acceptance length: new tokens for each pass of the target after the prompt's. Plain decoding has 1.00."
_ROLES = {
    STOCK: "transformers",
    PLAIN: "tuned pass alone",
    "ngram": "+ n-gram lookup",
    "head": "+ head",
    "model": "+ draft model",
}


def write(folder: Path, report: dict[str, Any], rounds: Sequence[dict[str, Any]]) -> None:
    for number, name in enumerate(report["contenders"]):
        file = name if name.isalpha() else f"{DRAFTED}-{number}"  # a compared head is named by its path
        lines = (json.dumps(answer) + "\n" for answer in _answers(rounds, name))
        files.write_text(folder / "answers" / f"{file}.jsonl", "".join(lines))
    plots.speed(folder / "speed.png", {_role(name): figures for name, figures in report["contenders"].items()})
    plots.acceptance(folder / "acceptance.png", report)
    body = _text(report, _markdown_table, markdown_text)
    files.write_text(
        folder / "report.md", f"# Evaluation\n\n{body}\n\n![Speed](speed.png)\n\n![Acceptance](acceptance.png)\n"
    )
    files.write_json(folder / "report.json", report)


def terminal(report: dict[str, Any]) -> str:
    return _text(report, _aligned, plots.printable)


def markdown_text(text: str) -> str:
    """Text from a file or a user stays text."""
    return re.sub(r"[\\`*_\[\]<>|&!#~$]", lambda match: f"&#{ord(match[0])};", plots.printable(text))


def _text(report: dict[str, Any], table: Callable[[Table], str], escape: Callable[[str], str]) -> str:
    setup, head, verdict = report["setup"], report.get("head"), report["verdict"]
    speeds = [["Decoder", "Tokens/s", "First token", "Acceptance length", "vs plain (95%)", "vs transformers (95%)"]]
    for name, found in report["contenders"].items():
        speeds.append(
            [
                escape(_role(name)),
                f"{found['tokens_per_second']:.1f}",
                f"{found['first_token_seconds'] * 1000:.0f} ms",
                f"{found['acceptance_length']:.2f}",
                _ratio(found, "speedup"),
                _ratio(found, "speedup_vs_transformers"),
            ]
        )
    compared = "plain decoding" if setup["temperature"] else "plain decoding and to transformers"
    ties = (
        "" if report["identical"] == 1 or report["beyond_near_tie"] else " The others part at floating-point near-ties."
    )
    advice = ["What would make it faster:"] if verdict["causes"] and verdict["grade"] == "good" else []
    parts = [
        "\n".join([" ".join([verdict["summary"], *advice]), *(f"- {cause}" for cause in verdict["causes"].values())]),
        table(speeds),
        f"Identical to {compared}: {report['identical']:.1%} of {report['answers']} answers.{ties}",
        DEFINITION,
        table(
            [["Category", "Acceptance length"], *([escape(n), f"{v:.2f}"] for n, v in report["by_category"].items())]
        ),
    ]
    if head:
        chains = [
            ["The head alone, as a greedy chain of", *(str(n + 1) for n in range(len(head["acceptance_by_depth"])))],
            ["Accepted at that depth", *(f"{share:.0%}" for share in head["acceptance_by_depth"])],
            ["Acceptance length", *(f"{length:.2f}" for length in head["chain_acceptance_length"])],
        ]
        suggestion = (
            f"For vLLM, which drafts chains, start from num_speculative_tokens={head['num_speculative_tokens']}."
        )
        parts += [table(chains), f"The draft vocabulary covers {head['coverage']:.1%} of the answers. {suggestion}"]
    versions = ", ".join(f"{name} {version}" for name, version in setup["versions"].items())
    parts.append(
        f"{escape(setup['target'])} on {escape(', '.join(setup['questions']))}: "
        f"up to {setup['max_new_tokens']} new tokens, "
        f"temperature {setup['temperature']:g}, batch {setup['batch_size']}, drafter {setup['drafter']}.\n"
        f"{setup['hardware']}; {setup['dtype']}, {setup['kernels']} kernels; {versions}."
    )
    return "\n\n".join(parts)


def _role(name: str) -> str:
    return _ROLES.get(name, name)


def _ratio(found: dict[str, Any], key: str) -> str:
    interval = found[f"{key}_interval"]
    return f"{found[key]:.2f}x" + (
        f" ({interval[0]:.2f}-{interval[1]:.2f})" if interval and interval[0] < interval[1] else ""
    )


def _markdown_table(rows: Table) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def _aligned(rows: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(cell.ljust(w) for cell, w in zip(row, widths, strict=True)).rstrip() for row in rows)


def _answers(rounds: Sequence[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    """With the fields of both the official EAGLE scripts and Spec-Bench. `idxs` counts later passes from zero."""
    answers: list[dict[str, Any]] = []
    for one in rounds:
        result = one["results"][name]
        for row, text, steps in zip(one["rows"], result["texts"], result["steps"], strict=True):
            if one["turn"] == 0:
                opening = {
                    "question_id": row["question"],
                    "category": row["category"],
                    "answer_id": f"{name}-{len(answers)}",
                }
                answers.append(opening | {"model_id": name, "tstamp": time.time(), "choices": [{"index": 0}]})
            choice = next(answer for answer in reversed(answers) if answer["question_id"] == row["question"])[
                "choices"
            ][0]
            turn = {
                "turns": text,
                "idxs": max(len(steps) - 2, 0),
                "new_tokens": sum(steps),
                "wall_time": result["seconds"],
            }
            for key, value in (turn | {"decoding_steps": len(steps) - 1}).items():
                choice.setdefault(key, []).append(value)
            choice.setdefault("accept_lengths", []).extend(steps[1:])
    return answers

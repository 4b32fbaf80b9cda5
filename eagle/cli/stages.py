"""`eagle run`, `capture` and `train`. Each stage is a process, so its memory is free again before the next begins."""

import ctypes
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import eagle
from eagle import settings
from eagle.cli import entry, options
from eagle.errors import EagleError

_ROOT = Path(eagle.__file__).resolve().parent.parent
# By path, since under -m a train.py in the user's folder would run in place of ours.
_PROGRAMS = {
    "capture": [str(_ROOT / "data_gen")],
    "train": [str(_ROOT / "train")],
    "eval": ["-P", "-m", "eagle", "eval"],
}
_EVAL_OPTIONS = ("questions", "limit", "max_new_tokens", "breakdown")


def main(command: str, arguments: Sequence[str]) -> None:
    with entry.plain_errors():
        if entry.wants_help(arguments):
            print(options.describe(command))
            return
        stages = _divide(arguments) if command == "run" else {command: list(arguments)}
        for stage, own in stages.items():  # a mistake in the last stage's options must not wait for the first two
            parsed = options.parse(stage, entry.SCHEMAS[stage], own)
            _require_questions(getattr(parsed, "questions", []))
        for number, (stage, own) in enumerate(stages.items(), 1):
            if len(stages) > 1:
                print(f"\nStage {number} of {len(stages)}: {stage}", file=sys.stderr, flush=True)
            _start(stage, own)


def _divide(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Hands each option of `eagle run` to the stages that take it."""
    shared, capture = options.names(settings.TargetSettings), options.names(settings.CaptureSettings)
    train = [name for name in options.names(settings.TrainSettings) if name not in (*capture, "features")]
    known = [*capture, *train, *_EVAL_OPTIONS]
    for argument in arguments:
        if options.option_name(argument) not in known:
            raise options.unknown_option("run", argument, known)

    def only(*names: str) -> list[str]:
        return [argument for argument in arguments if options.option_name(argument) in names]

    if missing := [name for name in ("target", "out") if not only(name)]:
        raise EagleError(f"{missing[0]}= is missing. See: eagle run --help")
    out = Path(options.parse("capture", settings.CaptureSettings, only(*capture)).out)
    return {
        "capture": [*only(*capture), f"out={out / 'features'}"],
        "train": [*only(*shared, *train, "seed"), f"features={out / 'features'}", f"out={out}"],
        "eval": [
            "limit=8",
            "max_new_tokens=64",
            *only(*shared, *_EVAL_OPTIONS),
            f"head={out / 'head'}",
            f"out={out / 'eval'}",
        ],
    }


def _require_questions(sources: list[str]) -> None:
    if sources:
        from eagle.conversations.reading import Data

        Data(sources)


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(1, int(signal.SIGTERM))  # PR_SET_PDEATHSIG: a killed `eagle run` leaves no stage behind


def _start(stage: str, arguments: Sequence[str]) -> None:
    process = subprocess.Popen(
        [sys.executable, *_PROGRAMS[stage], *arguments],
        preexec_fn=_end_with_parent if sys.platform == "linux" else None,
    )
    handler = signal.signal(signal.SIGTERM, lambda *_: process.terminate())  # training saves before it ends
    try:
        status = process.wait()
    except KeyboardInterrupt:  # the stage got it too, and says so itself
        status = process.wait()
    finally:
        signal.signal(signal.SIGTERM, handler)
    if status < 0:
        hint = " If memory ran out, lower capture_batch or micro_tokens." if -status == signal.SIGKILL else ""
        entry.fail(
            f"The {stage} stage was ended by {signal.Signals(-status).name}.{hint} Repeat the command to go on.",
            128 - status,
        )
    if status:
        raise SystemExit(status)

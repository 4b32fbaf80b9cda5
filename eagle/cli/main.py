"""The `eagle` command."""

import difflib
import sys
from collections.abc import Sequence
from importlib import metadata

from eagle.cli import entry, stages

COMMANDS = {
    "run": ("Capture, train and evaluate: from a chat model to a faster one", None),
    "generate": ("Stream an answer, with drafted tokens coloured", "eagle.cli.generate:main"),
    "demo": ("A chat page on this machine", "eagle.cli.demo:main"),
    "eval": ("Measure a head, and say why if it is slow", "eagle.cli.evaluate:main"),
    "check": ("Does this head, or draft model, fit this target?", "eagle.cli.check:main"),
    "preview": ("Show the tokens that would be trained on", "eagle.cli.preview:main"),
    "capture": ("Conversations to a feature store", None),
    "train": ("A feature store to a head", None),
    "export": ("Write a head for vLLM, SGLang, speculators or the official code", "eagle.cli.publish:export"),
    "adopt": ("Measure another tool's head on a target, and bind it if it works", "eagle.cli.publish:adopt"),
    "push": ("Upload a head to the Hugging Face Hub", "eagle.cli.publish:push"),
}
HELP = """\
eagle makes a chat model generate the same text faster. It trains a small draft head that guesses the next few
tokens, and the model checks all the guesses in one pass.

  eagle run target=HuggingFaceTB/SmolLM2-135M-Instruct out=runs/mine
  eagle generate head=runs/mine/head "Why is the sky blue?"

Commands:
{}

Options are written name=value. For a command's own: eagle COMMAND --help"""


def main(arguments: Sequence[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("--help", "-h", "help"):
        print(HELP.format("\n".join(f"  {name:<10} {job}" for name, (job, _) in COMMANDS.items())))
    elif command == "--version":
        print(metadata.version("eagle-heads"))
    elif command not in COMMANDS:
        close = difflib.get_close_matches(command, COMMANDS, 1)
        entry.fail(
            f"eagle has no command {command!r}. " + (f"Did you mean {close[0]}?" if close else "See: eagle --help")
        )
    elif function := COMMANDS[command][1]:
        entry.run_command(command, function, rest)
    else:
        stages.main(command, rest)

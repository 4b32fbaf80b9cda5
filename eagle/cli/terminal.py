"""Colour on stdout, where it is wanted."""

import os
import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def coloured() -> bool:
    return not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR")))


def paint(text: str, yellow: bool) -> str:
    """Text from a model or a file must not steer the terminal, so its control characters are spelt out."""
    text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
    return f"\x1b[33m{text}\x1b[0m" if yellow else text

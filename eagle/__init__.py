"""Generate the same text faster, with an EAGLE draft head: `eagle.load("runs/quickstart/head")`."""

from typing import TYPE_CHECKING, Any

from eagle.errors import EagleError, MismatchError

if TYPE_CHECKING:
    from eagle.loading import load

__all__ = ["EagleError", "MismatchError", "load"]


def __getattr__(name: str) -> Any:
    if name == "load":  # on first use, so that `eagle --help` does not wait for torch
        from eagle.loading import load

        return load
    raise AttributeError(f"module 'eagle' has no attribute {name!r}")

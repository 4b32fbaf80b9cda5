"""Errors that a user can mend. The commands print them without a traceback."""


class EagleError(ValueError):
    """Says what was found, what was expected, and what to do."""


class MismatchError(EagleError):
    """A head, store or draft model does not belong with this target."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)

"""The records of one text file, with their line numbers, however the file was saved. Nothing is read whole."""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any

from eagle import progress
from eagle.conversations.shapes import MAX_DEPTH, BadRow, key
from eagle.errors import EagleError

Records = Iterator[tuple[int, Any]]  # a line number, and the record or the BadRow that stands in its place

MAX_ROW = 4_000_000  # characters
JSON, TABLES, TEXT = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".txt",)

_TOO_LONG = f"it is longer than {MAX_ROW:,} characters"
_UNDECODED = re.compile("[\udc80-\udcff]")
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
_DECODER = json.JSONDecoder(strict=False)


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read(path: Path, columns: Collection[str]) -> Records:
    """`columns` are the names that mark a table's header."""
    with _open(path) as stream:
        start = stream.read(1 << 16)
        stream.seek(0)
        if "\0" in start:
            raise EagleError(f"{path} is not a text file. Save it as JSON, JSONL, CSV, Parquet or text.")
        repair = _repairer(path)
        kind = suffix(path)
        if kind in TABLES:
            yield from _table(path, _lines(stream, repair), columns)
        elif kind in JSON and not _one_per_line(start):
            yield from _json_values(path, stream, repair)
        else:
            is_json = kind in JSON or _one_per_line(start)
            for number, line in enumerate(_lines(stream, repair), 1):
                if line is None:
                    yield number, BadRow(_TOO_LONG)
                elif line := line.strip(" \t\n\ufeff\x1a"):
                    yield from _unwrapped(number, _json_line(line) if is_json else line)


def _open(path: Path) -> IO[str]:
    raw: Any = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
    start = raw.read(64)
    raw.seek(0)
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif len(start) > 1 and start.count(0) > len(start) // 3:
        encoding = "utf-16-be" if start[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    return io.TextIOWrapper(raw, encoding, errors="surrogateescape")


def _repairer(path: Path) -> Callable[[str], str]:
    """Text with no valid UTF-8 beyond ASCII, but other bytes, was saved by Windows as "ANSI"."""
    told = False

    def repair(text: str) -> str:
        nonlocal told
        if not _UNDECODED.search(text) or not _UNDECODED.sub("", text).isascii():
            return text
        if not told:
            told = True
            progress.say(f"{path} is not UTF-8; reading it as Windows-1252. If that is wrong, save it as UTF-8.")
        return text.encode(errors="surrogateescape").decode("cp1252", errors="surrogateescape")

    return repair


def _lines(stream: IO[str], repair: Callable[[str], str]) -> Iterator[str | None]:
    """None stands for a line that is too long."""
    while line := stream.readline(MAX_ROW + 1):
        yield repair(line) if len(line) <= MAX_ROW else None
        while len(line) > MAX_ROW and not line.endswith("\n"):
            line = stream.readline(MAX_ROW + 1)


def _one_per_line(start: str) -> bool:
    """Judged by the content, since JSONL is often named .json, and the reverse."""
    lines = [line.strip() for line in start.split("\n") if line.strip()][:5]
    if not lines or lines[0] == "{":
        return False
    if lines[0].startswith("["):
        return len(lines) > 1 and lines[0].endswith("]") and lines[1].startswith("[")
    if any(line.startswith("{") and isinstance(_json_line(line), dict) for line in lines):
        return True
    return lines[0].startswith('{"') and (len(lines) == 1 or lines[1].startswith("{"))


def _json_line(line: str) -> Any:
    try:
        return _DECODER.decode(line.removesuffix(","))
    except RecursionError:
        return BadRow(f"it is nested more than {MAX_DEPTH} deep")
    except ValueError:
        return BadRow("it is not valid JSON")


def _json_values(path: Path, stream: IO[str], repair: Callable[[str], str]) -> Records:
    """The items of one array, or values that follow each other."""
    text = repair(stream.read(2 * MAX_ROW))
    in_array = text.lstrip().startswith("[")
    at = text.index("[") + 1 if in_array else 0
    line, counted = 1, 0
    while True:
        at = _GAP.match(text, at).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if len(text) - at < MAX_ROW and (more := stream.read(MAX_ROW)):
            text, at, counted = text[at:] + repair(more), 0, 0
            continue
        if at == len(text) and in_array:
            raise EagleError(f"{path} is cut short: its list is still open at line {line}.")
        if at == len(text):
            return
        if text[at] == "]" and in_array:
            at, in_array = at + 1, False
            continue
        try:
            value, end = _DECODER.raw_decode(text, at)
        except RecursionError:
            raise EagleError(f"{path}, line {line}: nested more than {MAX_DEPTH} deep.") from None
        except json.JSONDecodeError as error:
            problem = _TOO_LONG if len(text) - at >= MAX_ROW and stream.read(1) else f"not valid JSON ({error.msg})"
            raise EagleError(
                f"{path}, line {line + text.count(chr(10), at, error.pos)}: {problem}. Mend it, or save the file "
                "as JSONL, where a bad row can be skipped."
            ) from None
        yield from _unwrapped(line, value if end - at <= MAX_ROW else BadRow(_TOO_LONG))
        at = end


def _unwrapped(line: int, value: Any) -> Records:
    """An object such as {"data": [...]} holds the rows, unless its list is one conversation's messages."""
    lists = [item for item in value.values() if isinstance(item, list)] if isinstance(value, dict) else []
    rows = (
        lists[0] if len(lists) == 1 and value.keys() & {"data", "rows", "items", "records", "examples", "train"} else []
    )
    if rows and all(isinstance(row, dict) and not {"role", "from"} & set(map(key, row)) for row in rows):
        yield from ((line, row) for row in rows)
    else:
        yield line, value


def _table(path: Path, lines: Iterator[str | None], columns: Collection[str]) -> Records:
    """The header is the first line that names a known column; what is above it is a title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    for above, line in enumerate(itertools.islice(lines, 20)):  # noqa: B007
        splits = {
            mark: [key(cell) for cell in next(csv.reader([line or ""], delimiter=mark), [])] for mark in "\x1f,;\t|"
        }
        if found := [mark for mark, cells in splits.items() if set(cells) & set(columns)]:
            break
    else:
        raise EagleError(
            f"{path} has no header with a known column, such as prompt or messages. Add one, "
            "or name it with columns.prompt=."
        )
    delimiter = max(found, key=lambda mark: len(splits[mark]))  # \x1f, that is none, for a single column
    header = splits[delimiter]
    if twice := [name for name in header if name in columns and header.count(name) > 1]:
        raise EagleError(f"{path} has two columns named {twice[0]}. Rename one.")
    reader = csv.reader(
        ("\0\n" if line is None else line for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    while True:
        number = above + reader.line_num + 2
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield number, BadRow(f"its quotes are not balanced ({error})")
            continue
        if any("\0" in cell for cell in cells):
            yield number, BadRow(_TOO_LONG)
        elif any(cell.strip() for cell in cells[len(header) :]):
            yield number, BadRow("it has more cells than the header")
        elif any(cell.strip("\x1a \t") for cell in cells) and [key(cell) for cell in cells] != header:
            yield number, dict(zip(header, cells, strict=False))

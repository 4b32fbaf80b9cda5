"""Files that are whole or absent, whenever the process dies, and that say which format they are in."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from eagle.errors import EagleError, first_line

PARTIAL = ".partial"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary name for a file or folder, which becomes `path` only if the block succeeds."""
    path = path.absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        yield temporary
        publish(temporary, path)
    finally:
        remove(temporary)


def publish(temporary: Path, path: Path) -> None:
    """Flushes before renaming: otherwise a power cut can leave an empty file under the final name."""
    for file in [temporary, *temporary.rglob("*")]:
        if file.is_file():
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
    temporary.replace(path)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Clears what a killed process left half written."""
    for path in folder.glob(f".*{PARTIAL}"):
        remove(path)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keeps a second run out of the folder, where the system can lock one. The lock ends with the process."""
    if sys.platform == "win32" or os.environ.get("RANK", "0") != "0":
        yield
        return
    import fcntl

    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise EagleError(f"Another process is writing to {folder}. Wait for it, or end it.") from None
        except OSError:  # some network file systems have no locks
            pass
        yield
    finally:
        os.close(handle)
        with suppress(OSError):  # a run that wrote nothing leaves nothing
            for path in created:
                path.rmdir()


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(not p.name.endswith(PARTIAL) for p in folder.iterdir())):
        raise EagleError(f"{folder} already exists and is not an empty folder. Choose another out=, or delete it.")


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path, version: int | None = None) -> dict[str, Any]:
    """Reads a JSON object. With `version`, it must carry a `format_version` no newer than that."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise EagleError(f"Cannot read {path}: {first_line(error)}") from error
    if not isinstance(value, dict):
        raise EagleError(f"{path} is damaged: expected a JSON object.")
    found = value.get("format_version")
    if version is not None and not (isinstance(found, int) and 1 <= found <= version):
        raise EagleError(
            f"{path} has format version {found}, and this release reads up to {version}. Upgrade eagle-heads."
        )
    return value


def require_same_settings(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Work resumes only under the settings that it began with. Options added since then are not compared."""
    now = json.loads(json.dumps(now))
    changed = [
        f"  {key}: was {before[key]!r}, now {now[key]!r}" for key in now if before.get(key, now[key]) != now[key]
    ]
    if changed:
        raise EagleError(
            "\n".join([f"{folder} was begun with other settings:", *changed, "Repeat those, or choose another out=."])
        )

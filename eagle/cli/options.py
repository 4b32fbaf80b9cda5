"""From the command line to a settings dataclass, through Hydra.

Hydra's grammar rejects commas, spaces, brackets and more, and expands `${...}`. Options that hold text therefore go
round it, and arrive as typed; all others are ordinary overrides.
"""

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from eagle.errors import EagleError, first_line

T = TypeVar("T")

_PACKAGE = Path(__file__).resolve().parent.parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel, or checkout

_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.]*)=(.*)", re.DOTALL)
_PATHS = ("out", "features", "head", "warm_start", "chat_template", "report")


def option_name(argument: str) -> str | None:
    match = _OVERRIDE.fullmatch(argument)
    return match[1].partition(".")[0] if match else None


def parse(command: str, schema: type[T], arguments: Sequence[str]) -> T:
    types = get_type_hints(schema)
    texts: dict[str, Any] = {}
    overrides = []
    for argument in arguments:
        name = option_name(argument)
        if name is None or name not in types:
            if (
                "prompt" in types
                and "prompt" not in texts
                and not argument.startswith("--")
                and not _is_typo(argument, types)
            ):
                texts["prompt"] = argument
                continue
            raise unknown_option(command, argument, list(types))
        key, _, value = argument.lstrip("+").partition("=")
        if name == "columns" and key != name:
            texts.setdefault(name, {})[key.partition(".")[2]] = _unquoted(value)
        elif types[name] == list[str]:
            texts.setdefault(name, []).extend(_listed(value))
        elif types[name] in (str, str | None):
            text = os.path.expanduser(_unquoted(value)) if name in _PATHS else _unquoted(value)
            if not text:
                raise EagleError(f"{name}= has no value.")
            texts[name] = None if value == "null" and types[name] is not str else text
        else:
            overrides.append(f"++{key}={value}" if name in ("template_args", "columns") else f"{key}={value}")
    try:
        with initialize_config_dir(str(CONFIGS), version_base=None):
            config = compose(command, overrides)
        if missing := [name for name in types if OmegaConf.is_missing(config, name) and name not in texts]:
            raise EagleError(f"{missing[0]}= is missing. See: eagle {command} --help")
        for name in texts:
            if types[name] is str and OmegaConf.is_missing(config, name):
                config[name] = texts[name] if name == "format" else "given"
        settings: Any = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), config))
    except MissingConfigException as error:
        raise EagleError(f"{first_line(error)}. Expected one of: {', '.join(error.options or [])}.") from error
    except (HydraException, OmegaConfBaseException) as error:
        where = f"{error.full_key}: " if getattr(error, "full_key", None) else ""  # type: ignore[union-attr]
        raise EagleError(f"{where}{first_line(error)} See: eagle {command} --help") from error
    return replace(settings, **texts)


def names(schema: Any) -> list[str]:
    return [field.name for field in fields(schema)]


def unknown_option(command: str, argument: str, known: Sequence[str]) -> EagleError:
    name = argument.lstrip("-+").partition("=")[0].replace("-", "_")
    close = difflib.get_close_matches(name, known, 1)
    hint = f"Did you mean {close[0]}=...?" if close else "Options are written name=value."
    return EagleError(f"eagle {command} does not take {argument[:60]!r}. {hint} See: eagle {command} --help")


def describe(command: str, seen: set[str] | None = None) -> str:
    """The command's config files are its help: every option, its default, and the comment beside it."""
    text = (CONFIGS / f"{command}.yaml").read_text()
    top, seen = seen is None, {"features"} if command == "run" else set() if seen is None else seen
    lines = []
    for line in text.splitlines():
        if top and line.startswith("#"):
            lines.append(line[2:])
        elif (option := re.fullmatch(r"(?:  - )?(\w+): (.*?) +# (.*)", line)) and option[1] not in seen:
            seen.add(option[1])
            default = {"???": "(required)", "null": "", "[]": "", "{}": ""}.get(option[2], option[2])
            lines.append(f"  {option[1] + '=' + default:<26} {option[3]}")
    included = [name for name in yaml.safe_load(text).get("defaults", []) if isinstance(name, str) and name != "_self_"]
    return "\n".join(filter(None, ["\n".join(lines), *(describe(name, seen) for name in included)]))


def _is_typo(argument: str, known: Any) -> bool:
    """A prompt may look like an option (`x=2, so what is 3x?`), but a single such word is a mistyped one."""
    return " " not in argument and bool(difflib.get_close_matches(option_name(argument) or "", known, 1))


def _unquoted(value: str) -> str:
    """Those who know Hydra quote a value for it."""
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" and value[0] not in value[1:-1]
    return value[1:-1] if quoted and not os.path.exists(value) else value


def _listed(value: str) -> list[str]:
    if value.startswith("[") and value.endswith("]") and not os.path.exists(value):
        return [_unquoted(item.strip()) for item in re.findall(r"""\s*('[^']*'|"[^"]*"|[^,]+)""", value[1:-1])]
    if not value:
        raise EagleError("An option that names files has no value.")
    return [] if value == "null" else [_unquoted(value)]

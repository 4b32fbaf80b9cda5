"""One record, in any of the shapes that data sets have, to one conversation."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from eagle.errors import EagleError

Message = dict[str, Any]

MAX_DEPTH = 32

# The names under which each part is looked for, in this order. The `columns` option overrides them.
COLUMNS = {
    "messages": ("messages", "conversations", "conversation", "turns", "dialog", "dialogue", "chat", "data"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "human", "input", "text"),
    "input": ("input", "context"),
    "response": ("response", "output", "completion", "answer", "solution", "assistant", "chosen"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
}
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}


class BadRow(EagleError):
    """One row cannot be used. The text is the reason under which it is counted."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # as transformers takes them: text content, tool arguments as objects
    tools: list | None = None
    category: str = ""
    question_id: Any = None


def key(name: object) -> str:
    return str(name).strip().lower().replace(" ", "_")


def parse(record: Any, columns: Mapping[str, str]) -> Conversation:
    _require_shallow(record)
    if isinstance(record, str | list):
        record, columns = {"prompt" if isinstance(record, str) else "messages": record}, {}
    if not isinstance(record, dict):
        raise BadRow(f"it is a {type(record).__name__}, not an object, list or text")
    fields = _fields(record)

    def take(part: str) -> Any:
        names = [key(columns[part])] if part in columns else COLUMNS[part]
        return next((fields.pop(name) for name in names if name in fields), None)

    questions_only = "turns" in fields  # MT-bench; other lists of strings alternate between user and assistant
    if "prompt" not in columns and (turns := take("messages")) is not None:
        messages = _turns(_unquoted(turns), questions_only)
    elif (prompt := take("prompt")) is not None:
        context, response = take("input"), take("response")
        if isinstance(prompt, list):
            messages = _turns(prompt, questions_only=True)
        else:
            messages = [{"role": "user", "content": _text(prompt) + (f"\n\n{_text(context)}" if context else "")}]
        if isinstance(response, list) and all(isinstance(turn, dict) and "role" in turn for turn in response):
            messages += _turns(response, questions_only=False)[-1:]
        elif response is not None:
            messages.append({"role": "assistant", "content": _text(response)})
    else:
        raise BadRow(
            f"it has no prompt or messages among {sorted(map(str, record))[:8]}; name one with columns.prompt="
        )

    if (system := take("system")) and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(system)})
    start = next((i for i, message in enumerate(messages) if message["role"] == "user"), None)
    if start is None or not any(message["content"].strip() for message in messages if message["role"] == "user"):
        raise BadRow("it has no question")
    opening = [message for message in messages[:start] if message["role"] == "system"]  # a greeting answers nothing
    return Conversation(
        opening + messages[start:], _tools(take("tools")), str(fields.get("category", "")), fields.get("question_id")
    )


def _fields(record: dict) -> dict[str, Any]:
    return {key(name): value for name, value in record.items() if value is not None and value != ""}


def _turns(turns: Any, questions_only: bool) -> list[Message]:
    if not isinstance(turns, list):
        raise BadRow("its messages are not a list")
    if all(isinstance(turn, str) for turn in turns):
        roles = ("user", "user" if questions_only else "assistant")
        return [{"role": roles[i % 2], "content": _text(turn)} for i, turn in enumerate(turns)]
    return [_message(turn) for turn in turns]


def _message(turn: Any) -> Message:
    fields = _fields(turn) if isinstance(turn, dict) else {}
    speaker = key(fields.get("role", fields.get("from", "")))
    if speaker not in _ROLES:
        raise BadRow(f"a message has the unknown role {speaker[:20]!r}" if speaker else "a message has no role")
    content = next((fields[name] for name in ("content", "value", "text") if name in fields), "")
    if fields.keys() & {"images", "image", "audio"}:
        raise BadRow("it has images or other media")
    if _ROLES[speaker] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": _ROLES[speaker], "content": _text(content)}
    calls = fields.get("tool_calls", fields.get("function_call"))
    if speaker == "function_call":
        calls, message["content"] = content, ""
    if calls := _unquoted(calls):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning := next(
        (fields[name] for name in ("reasoning_content", "reasoning", "thinking") if name in fields), None
    ):
        message["reasoning_content"] = message["thinking"] = _text(reasoning)  # templates read one name or the other
    return message | {name: fields[name] for name in ("name", "tool_call_id") if name in fields}


def _call(call: Any) -> dict[str, Any]:
    call = _fields(call) if isinstance(call, dict) else {}
    function = _fields(call["function"]) if isinstance(call.get("function"), dict) else call
    arguments = _unquoted(function.get("arguments", function.get("parameters", {})))  # or they are encoded twice
    if not isinstance(function.get("name"), str) or not isinstance(
        arguments, dict | str
    ):  # text, if the JSON was broken
        raise BadRow("a tool call has no name, or its arguments are not a JSON object")
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tools(tools: Any) -> list | None:
    tools = _unquoted(tools) or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("its tools are not a list of objects")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def _text(content: Any) -> str:
    if isinstance(content, list):
        parts = [_fields(part) if isinstance(part, dict) else {"text": part} for part in content]
        if any(
            key(part.get("type", "text")) not in ("text", "input_text", "output_text")
            or part.keys() & {"image", "image_url"}
            for part in parts
        ):
            raise BadRow("it has images or other media")
        return "\n".join(_text(part.get("text", "")) for part in parts)
    if not isinstance(content, str | int | float):
        raise BadRow(f"a {type(content).__name__} stands where text should")
    try:
        return str(content).encode().decode()
    except UnicodeError:
        raise BadRow("it has bytes that are not valid text") from None


def _unquoted(value: Any) -> Any:
    """Spreadsheets and some data sets hold lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value, strict=False)
    except (ValueError, RecursionError):
        return value
    _require_shallow(value)
    return value


def _require_shallow(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return
        level = [child for container in containers for child in container]
    raise BadRow(f"it is nested more than {MAX_DEPTH} deep")

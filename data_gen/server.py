"""Answers from an OpenAI-compatible server."""

import http.client
import json
import os
import time
import urllib.error
import urllib.request
from typing import Any

from eagle.conversations.shapes import BadRow, Conversation, parse
from eagle.errors import EagleError, first_line
from eagle.settings import CaptureSettings
from eagle.target.template import Message

_PASSING = (408, 409, 429, 500, 502, 503, 504)


class Server:
    def __init__(self, settings: CaptureSettings) -> None:
        self.settings = settings
        base = str(settings.server).rstrip("/")
        if not base.startswith(("http://", "https://")):
            raise EagleError(f"server is {base}; expected an address such as http://localhost:8000/v1.")
        self.url = f"{base.removesuffix('/v1')}/v1/chat/completions"

    def answer(self, conversation: Conversation, history: list[Message], seed: int, temperature: float) -> Message:
        body: dict[str, Any] = {
            "model": self.settings.server_model or self.settings.target,
            "messages": [_on_the_wire(message) for message in history],
            "max_tokens": self.settings.answer_tokens,
            "temperature": temperature,
            "seed": seed % 2**31,
        }
        body |= {"tools": conversation.tools} if conversation.tools else {}
        body |= {"chat_template_kwargs": self.settings.template_args} if self.settings.template_args else {}
        reply = self._post(body)
        try:
            choice = reply["choices"][0]
            message = parse([{"role": "user", "content": "?"}, choice["message"]], {}).messages[-1]
        except (KeyError, IndexError, TypeError) as error:
            raise EagleError(f"{self.url} did not reply with a chat completion: {str(reply)[:200]}") from error
        return message | ({"cut_short": True} if choice.get("finish_reason") == "length" else {})

    def _post(self, body: dict[str, Any]) -> Any:
        request = urllib.request.Request(self.url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        if key := os.environ.get("EAGLE_SERVER_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        for attempt in range(self.settings.server_retries + 1):
            time.sleep(min(0.25 * (2**attempt - 1), 30))
            try:
                with urllib.request.urlopen(request, timeout=self.settings.server_timeout) as response:
                    return json.load(response)
            except urllib.error.HTTPError as error:
                problem = f"HTTP {error.code}: {error.read(200).decode(errors='replace')}"
                if error.code in (400, 413, 422):
                    raise BadRow(f"the server refuses it ({problem[:120]})") from error
                if error.code not in _PASSING:
                    break
            except (OSError, ValueError, http.client.HTTPException) as error:
                problem = first_line(error)
        raise EagleError(
            f"No answer from {self.url} ({problem}). Check server=, server_model= and EAGLE_SERVER_KEY, "
            "then repeat the command: it resumes."
        )


def _on_the_wire(message: Message) -> Message:
    wire = {key: value for key, value in message.items() if key not in ("cut_short", "thinking")}
    for index, call in enumerate(wire.pop("tool_calls", [])):
        arguments = call["function"]["arguments"]
        function = call["function"] | {"arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
        wire.setdefault("tool_calls", []).append({"id": f"call{index:05d}", **call, "function": function})
    return wire

"""Conversations to token ids and loss masks, by the target's own template.

The context of an answer is always its generation prompt, as serving renders it. Answers share a row only while each
prompt begins with the row so far; where a template rewrites earlier turns, each answer gets a row of its own.
"""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from eagle.conversations.shapes import BadRow, Conversation
from eagle.target.template import MARK, Message, Template, TemplateError

OPEN, CLOSE = "<think>", "</think>"


@dataclass
class Text:
    ids: list[int]
    mask: list[bool]  # the tokens that are trained on

    def append_to(self, texts: list["Text"]) -> bool:
        """Takes over the last of `texts` if it continues that one, and says whether it did."""
        last = texts[-1] if texts else None
        continues = (
            last is not None and self.mask.index(True) >= len(last.ids) and self.ids[: len(last.ids)] == last.ids
        )
        if last and continues:
            self.mask[: len(last.mask)] = texts.pop().mask
        texts.append(self)
        return continues


def answered(prompt: list[int], answer: list[int]) -> Text:
    return Text(prompt + answer, [False] * len(prompt) + [True] * len(answer))


def given_answers(template: Template, conversation: Conversation, max_length: int) -> list[Text]:
    """Every answer of a conversation that `fit` returned, cut at `max_length`."""
    messages, texts = conversation.messages, list[Text]()
    if template.plain and len(messages) == 1:  # a document, for a model that does not chat
        ids = template.prompt(messages)[:max_length]
        return [answered(ids[:1], ids[1:])]
    turns = [turn for turn, message in enumerate(messages) if _is_answer(message)]
    for turn in turns:
        if text := last_answer(template, replace(conversation, messages=messages[: turn + 1]), max_length):
            text.append_to(texts)
    if not texts:
        raise BadRow(
            f"the prompt alone has max_length={max_length} tokens or more"
            if turns
            else "it has no answer, which answers=given needs"
        )
    return texts


def last_answer(template: Template, conversation: Conversation, max_length: int) -> Text | None:
    """The last message after its prompt; None if it is empty, or if the prompt leaves it no room."""
    *history, message = conversation.messages
    prompt = template.render(history, conversation.tools, prompt=True)
    ids = template.encode(prompt)
    if len(ids) >= max_length or not _is_answer(message):
        return None
    text = _answer_text(template, conversation, prompt)
    if message.get("cut_short"):  # by a server's limit, so the model did not choose to stop there
        text = text.removesuffix(template.ending)
    answer = _continuation(template, prompt, ids, text)[: max_length - len(ids)]
    return answered(ids, answer) if answer else None


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and any(message.get(part) for part in ("content", "tool_calls", "thinking"))


def fit(template: Template, conversation: Conversation) -> Conversation:
    """The first spelling of a conversation that the template renders whole. Templates disagree on several details."""
    problem = None
    for spelling in _spellings(conversation):
        try:
            _require_whole(template, spelling)
        except (TemplateError, BadRow) as error:
            problem = problem or error
        else:
            return spelling
    raise BadRow(str(problem))


def _spellings(conversation: Conversation) -> Iterator[Conversation]:
    first, *rest = conversation.messages
    openings = [conversation.messages]
    if first["role"] == "system" and rest[0]["role"] == "user":  # with no system role, it opens the first question
        openings.append([{**rest[0], "content": f"{first['content']}\n\n{rest[0]['content']}"}, *rest[1:]])
    for messages in openings:
        yield replace(conversation, messages=messages)
        if any("tool_calls" in message for message in messages):
            yield replace(conversation, messages=[_with_short_ids(message) for message in messages])
            yield replace(conversation, messages=[_with_json_arguments(message) for message in messages])


def _with_short_ids(message: Message) -> Message:
    def short(call_id: object) -> str:
        return f"c{zlib.crc32(str(call_id).encode()):08x}"

    if message["role"] == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id"))}
    calls = [{**call, "id": short(call.get("id"))} for call in message.get("tool_calls", [])]
    return {**message, "tool_calls": calls} if calls else message


def _with_json_arguments(message: Message) -> Message:
    def encoded(function: dict) -> dict:
        arguments = function["arguments"]
        return function | {
            "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        }

    calls = [{**call, "function": encoded(call["function"])} for call in message.get("tool_calls", [])]
    return {**message, "content": None, "tool_calls": calls} if calls else message


def _require_whole(template: Template, conversation: Conversation) -> None:
    """Many templates skip what they do not know, without an error. A marker put in each such part must come out."""
    messages, tools = conversation.messages, conversation.tools
    template.render(messages, tools)
    if messages[0]["role"] == "system" and MARK not in template.render(
        [{**messages[0], "content": MARK}, messages[1]], prompt=True
    ):
        raise BadRow("the chat template drops system prompts")
    for turn, message in enumerate(messages):
        if message["role"] == "tool" and not _shows(
            template, [*messages[:turn], {**message, "content": MARK}], tools, 1
        ):
            raise BadRow("the chat template cannot render tool results")
        if calls := message.get("tool_calls"):
            marked = [{**call, "function": {**call["function"], "name": MARK}} for call in calls]
            if not _shows(template, [*messages[:turn], {**message, "tool_calls": marked}], tools, len(calls)):
                raise BadRow("the chat template cannot render its tool calls")


def _shows(template: Template, messages: list[Message], tools: list | None, times: int) -> bool:
    return template.render(messages, tools).count(MARK) >= times


def _answer_text(template: Template, conversation: Conversation, prompt: str) -> str:
    """What the model would have to write after `prompt`, up to and including its stop token."""
    history, message, tools = conversation.messages[:-1], conversation.messages[-1], conversation.tools
    opening, bare = _split_reasoning(message)
    thinking_is_off = prompt.rstrip().endswith(CLOSE)

    def rendered(answer: Message) -> str:
        whole = template.render([*history, answer], tools)
        if whole.startswith(prompt):
            return whole.removeprefix(prompt)
        start = template.render([*history, {"role": "assistant", "content": MARK}], tools).find(MARK)
        return whole[start - len(template.lead) :]

    text = rendered(bare if thinking_is_off else message)
    if opening and not thinking_is_off and opening.removeprefix(OPEN).rpartition(CLOSE)[0].strip() not in text:
        text = opening + rendered(bare).lstrip("\n")  # the template drops reasoning, which the model does write
    if prompt.rstrip().endswith(OPEN) and text.lstrip().startswith(OPEN):
        text = text.lstrip().removeprefix(OPEN).lstrip("\n")
    return text.removesuffix(template.closing) + template.ending if text.endswith(template.closing) else text.rstrip()


def _split_reasoning(message: Message) -> tuple[str, Message]:
    """A message's reasoning, as a block in tags, and the message without it."""
    bare = {key: value for key, value in message.items() if key not in ("reasoning_content", "thinking")}
    if "reasoning_content" in message:
        return f"{OPEN}\n{message['reasoning_content']}\n{CLOSE}\n\n", bare
    content = message["content"] or ""
    if CLOSE not in content:
        return "", bare
    rest = content.rpartition(CLOSE)[2].lstrip("\n")
    return content[: len(content) - len(rest)], {**bare, "content": rest}


def _continuation(template: Template, prompt: str, prompt_ids: list[int], answer: str) -> list[int]:
    """The answer's tokens. The prompt's stay as served, even where the joined text would merge across the seam."""
    joined = template.encode(prompt + answer)
    if joined[: len(prompt_ids)] == prompt_ids:
        return joined[len(prompt_ids) :]
    alone = template.encode(answer)
    if template.decode(prompt_ids + alone) == template.decode(joined):
        return alone
    return template.encode("\n" + answer)[len(template.encode("\n")) :]  # this tokenizer opens any text with a space

"""Every field of a row is used, known to be irrelevant or reported, in every shape and format."""

import csv
import itertools
import json
import random

import datasets
import pytest

from eagle.data import masking
from eagle.data.sources import Data, Part
from eagle.data.tally import Tally
from eagle.targets.template import Template
from tests.support import commands, tiny
from tests.support.runs import rows_of

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|{{ 'user' if m.role == 'tool' else m.role }}|>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{{ '!' if brief }}{% endif %}"
)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def gpt(messages):
    return [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in messages]


def reply(message):
    return {"id": "c1", "choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": {"total": 1}}


def alpaca(s, m):
    pairs = [[one["content"], other["content"]] for one, other in zip(m[:-2:2], m[1:-2:2], strict=True)]
    return {"system": s["content"], "history": pairs, "instruction": m[-2]["content"], "output": m[-1]["content"]}


def items(s, m):
    output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": m[-1]["content"]}]}]
    return {"request": {"instructions": s["content"], "input": m[:-1]}, "response": {"output": output}}


SHAPES = {
    "OpenAI": lambda s, m: {"messages": [s, *m]},
    "TRL's completion": lambda s, m: {"prompt": [s, m[0]], "completion": m[1:]},
    "TRL's preference": lambda s, m: {"prompt": [s, *m[:-1]], "chosen": m[-1:], "rejected": m[1:2]},
    "TRL's implicit prompt": lambda s, m: {"chosen": [s, *m], "rejected": [s, *m[:2]]},
    "a prompt that is repeated": lambda s, m: {"prompt": m[0]["content"], "chosen": [s, *m]},
    "Alpaca with history": alpaca,
    "ShareGPT": lambda s, m: {"system": s["content"], "conversations": gpt(m), "kto_tag": True},
    "ShareGPT's preference": lambda s, m: {"system": s["content"], "conversations": gpt(m[:-1]), "chosen": gpt(m)[-1]},
    "OpenAI's preference": lambda s, m: {"input": {"messages": [s, *m[:-1]]}, "preferred_output": m[-1:]},
    "a batch": lambda s, m: {"custom_id": "1", "body": {"messages": [s, *m[:-1]]}, "response": {"body": reply(m[-1])}},
    "a log": lambda s, m: {"request": json.dumps({"model": "m", "messages": [s, *m[:-1]]}), "response": reply(m[-1])},
    "the Responses API": items,
}


def write(path, rows):
    if path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)
    elif path.suffix == ".parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    elif path.suffix == ".arrow":
        datasets.Dataset.from_list(rows).save_to_disk(path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        tiny.write_rows(path, rows)
    return path


def read(path, **columns):
    """Each conversation's rows, with what is trained in brackets; and the tally."""
    template, tally = Template(tiny.tokenizer(TEMPLATE)), Tally()

    def rendered(conversation):
        own = template.with_arguments(conversation.template_args)
        (text,) = masking.given_answers(own, masking.fit(own, masking.admitted(own, conversation, 9999, True)), 9999)
        runs = itertools.groupby(zip(text.ids, text.mask, strict=True), lambda pair: pair[1])
        return "".join(("[{}]" if flag else "{}").format(own.decode([t for t, _ in run])) for flag, run in runs)

    return list(Data([str(path)], columns=columns).read(rendered, tally)), tally


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet", "arrow"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_in_every_format_gives_the_same_tokens(shape, suffix, tmp_path):
    rng, words = random.Random(shape + suffix), ["é", "a, b", '"q"', "\n", "0", "{x}", "null", "[1]", "日本", ";"]

    def text():
        return "T" + " ".join(rng.choices(words, k=3)) + "."

    talks = [
        (turn("system", text()), [turn(role, text()) for role in ("user", "assistant") * rng.randint(1, 3)])
        for _ in range(6)
    ]
    expected = [
        f"<|system|>{s['content']}<|end|>\n"
        + "\n".join(
            f"<|user|>{q['content']}<|end|>\n<|assistant|>[{a['content']}<|end|>]"
            for q, a in zip(m[::2], m[1::2], strict=True)
        )
        for s, m in talks
    ]
    found, tally = read(write(tmp_path / f"data.{suffix}", [SHAPES[shape](*talk) for talk in talks]))
    assert (found, tally.fields) == (expected, {})


Q, A = turn("user", "Q"), turn("assistant", "A")
ASKED = "<|user|>Q<|end|>\n<|assistant|>"


def call(**arguments):
    return turn("assistant", "", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": arguments}}])


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Q", "input": float("nan"), "output": "A"}, f"{ASKED}[A<|end|>]"),
        ({"messages": [Q, A], "chat_template_kwargs": {"brief": True}}, f"{ASKED}![A<|end|>]"),
        ({"messages": [Q, A | {"weight": 0}, Q, A]}, f"{ASKED}A<|end|>\n{ASKED}[A<|end|>]"),
        ({"prompt": "Q", "completions": ["A", "B"]}, f"{ASKED}[A\nB<|end|>]"),
        ({"question": "Q", "reasoning": "R", "answer": "A<|end|>"}, f"{ASKED}[<think>R</think>A<|end|>]"),
        (
            {
                "messages": [
                    Q,
                    turn("assistant", [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]),
                ]
            },
            f"{ASKED}[<think>R</think>A<|end|>]",
        ),
        (
            {"prompt": [Q], "completion": [call(a=1), turn("tool", "Q"), A]},
            f'{ASKED}[f({{"a": 1}})<|end|>]\n{ASKED}[A<|end|>]',
        ),
        ({"messages": {"role": ["user", "assistant"], "content": ["Q", "A"]}}, f"{ASKED}[A<|end|>]"),
    ],
)
def test_what_changes_the_text_is_honoured(row, expected, tmp_path):
    assert read(tiny.write_rows(tmp_path / "data.jsonl", [row]))[0] == [expected]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"image": "a.jpg", "conversations": gpt([Q, A])}, "media"),
        ({"videos": ["a.mp4"], "messages": [Q, A]}, "media"),
        ({"text": f"{ASKED}A<|end|>"}, "already holds the rendered"),
        ({"messages": [Q, turn("assistant", "A<|end|>B")]}, "special token <|end|>"),
        ({"input_ids": [1, 2]}, "already tokenised"),
        ({"prompt": "Q", "completion": "A", "label": False}, "no answer"),
        ({"messages": [Q, turn("assistant", [{"type": "tool_use", "name": "f"}])]}, "tool_use"),
    ],
)
def test_what_cannot_be_honoured_is_counted_with_its_cause(row, reason, tmp_path):
    (found,) = read(tiny.write_rows(tmp_path / "data.jsonl", [row]))[1].skipped
    assert reason in found


def test_other_fields_are_reported_once_by_name(base, tmp_path):
    row = {"id": 1, "messages": [A, Q, A | {"mood": 1}], "persona": "x", "chat_template_kwargs": {"odd": 1}}
    data = tiny.write_rows(tmp_path / "data.jsonl", [row] * 3)
    said = commands.eagle("capture", target=base, data=data, answers="given", out=tmp_path / "f").err
    (line,) = (line for line in said.splitlines() if "Not used" in line)
    assert [line.count(name) for name in ("persona (3 rows)", "mood", "odd", "greeting", "id (")] == [1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": [Q, A], "tools": [{"name": "f"}]}, "tools, for the template"),
        ({"messages": [Q | {"name": "caller"}, A]}, "name, for the template"),
        ({"messages": [Q, A, turn("system", "Now"), Q, A]}, "a later system message"),
        ({"request": {"messages": [Q]}, "response": {"choices": [{"message": A}] * 2}}, "choices after the first"),
        ({"question": "Which?", "choices": ["a", "b"]}, "choices, which is neither"),
        ({"url": "/v1/embeddings", "body": {"input": "Hi"}}, "something other than text"),
    ],
)
def test_what_the_template_or_the_reader_has_no_place_for_is_named(row, named, base, tmp_path):
    (template := tmp_path / "own.jinja").write_text(
        "{% for m in messages if m.role != 'system' %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )
    data = tiny.write_rows(tmp_path / "data.jsonl", [{"messages": [Q, A]}] * 2 + [row])
    assert commands.eagle("preview", target=base, data=data, chat_template=template).err.count(named) == 1


def test_a_nested_field_is_reached_with_its_companions(tmp_path):
    row = {"log": {"sent": {"chat": [Q], "tools": [{"name": "f"}]}, "got": [{"text": "A"}]}}
    path = tiny.write_rows(tmp_path / "data.jsonl", [row])
    (found,), _ = read(path, messages="log.sent.chat", response="log.got.0.text")
    assert found == f'[{{"type": "function", "function": {{"name": "f"}}}}]{ASKED}[A<|end|>]'


@pytest.mark.parametrize("as_json", [False, True])
def test_arrows_null_keys_and_json_type_leave_no_trace(as_json, tmp_path):
    rows = [{"messages": [Q, call(a=1)]}, {"messages": [Q, call(b="x")]}]
    features = datasets.Features({"messages": datasets.List(datasets.Json())}) if as_json else None
    table = datasets.Dataset.from_list(rows, features)
    table.to_parquet(tmp_path / "data.parquet")
    table.save_to_disk(tmp_path / "saved")
    expected = read(write(tmp_path / "data.jsonl", rows))[0]
    assert read(tmp_path / "data.parquet")[0] == read(tmp_path / "saved")[0] == expected


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_used_and_skipped_rows_add_up_to_the_files(seed, suffix, tmp_path):
    rng = random.Random(seed)
    good, bad = {
        "csv": (["Q,A", '"Q, too","A\nB"'], ['"Hello,A', "Q,A,B", ",A"]),
        "jsonl": (['{"prompt": "Q", "response": "A"}'], ['{"prompt": "Q', "[]", "7", '{"messages": [null]}']),
    }[suffix]
    lines = [rng.choice(bad if rng.random() < 0.2 else good) for _ in range(100)]
    (path := tmp_path / f"data.{suffix}").write_text("prompt,response\n" * (suffix == "csv") + "\n".join(lines) + "\n")
    found, tally = read(path)
    assert (len(found), tally.skipped.total()) == (sum(own in good for own in lines), sum(own in bad for own in lines))


def test_a_large_wrapped_file_and_a_bad_opening_are_read_whole(tmp_path):
    (tmp_path / "wrapped.json").write_text(json.dumps({"version": 1, "data": [{"prompt": "x" * 2000}] * 3000}))
    tiny.write_rows(tmp_path / "late.jsonl", [{"odd": 1}] * 1000 + [{"prompt": "x"}] * 4000)
    for name, count in (("wrapped.json", 3000), ("late.jsonl", 4000)):
        assert sum(Data([str(tmp_path / name)]).read(lambda _: 1, Tally())) == count


def test_preview_shows_prompts_alone_and_a_missing_split_is_refused(base, tmp_path):
    tiny.write_rows(tmp_path / "train.jsonl", ["Q"])
    assert ASKED in commands.eagle("preview", target=base, data=tmp_path).out
    assert "no split named validation" in commands.refusal("preview", target=base, data=tmp_path, split="validation")


def test_a_template_that_wants_arguments_as_text_and_content_too(tmp_path):
    text = TEMPLATE.replace("{{ c.function.arguments | tojson }}", "{{ m.content + '' + c.function.arguments }}")
    template, tally = Template(tiny.tokenizer(text)), Tally()
    path = tiny.write_rows(tmp_path / "data.jsonl", [{"messages": [Q, call(a=1)]}])
    (fitted,) = Data([str(path)]).read(lambda row: masking.fit(template, row), tally)
    assert template.render(fitted.messages).endswith('f({"a": 1})<|end|>\n')


def test_a_question_that_cannot_follow_its_answer_is_counted(tmp_path):
    picky = "{{ raise_exception('no') if messages[1:2] and messages[1].content == 'I' }}"
    model = tiny.model()
    model.generation_config.suppress_tokens = [n for n in range(tiny.VOCAB) if n != 40]
    base = tiny.save(tmp_path / "base", model, tiny.tokenizer(picky + tiny.TEMPLATE))
    data = tiny.write_rows(tmp_path / "data.jsonl", [{"turns": ["One", "Two"]}])
    said = commands.eagle("capture", target=base, data=data, answer_tokens=1, out=tmp_path / "f").err
    assert "In 1 of the rows, later questions were left out" in said


def test_turns_beyond_max_length_are_never_rendered(base, tmp_path, monkeypatch):
    render, sizes = Template.render, []
    monkeypatch.setattr(Template, "render", lambda self, m, *a, **k: sizes.append(len(m)) or render(self, m, *a, **k))
    for count in (200, 2000):
        data = tiny.write_rows(tmp_path / f"{count}.jsonl", [{"messages": [turn("user", "Why?" * 5), A] * count}])
        commands.eagle("capture", target=base, data=data, answers="given", max_length=64, out=tmp_path / str(count))
    assert max(sizes) < 20
    assert rows_of(tmp_path / "200") == rows_of(tmp_path / "2000")


def test_a_hub_stream_is_shuffled_and_keeps_its_revision(base, tmp_path, monkeypatch):
    asked, stream = [], datasets.Dataset.from_dict({"prompt": [f"{n:03d}" for n in range(500)]}).to_iterable_dataset()
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **options: asked.append(options["revision"]) or stream)
    for revision, tokens in (("monday", 20), ("friday", 40)):
        monkeypatch.setattr(Part, "newest_revision", lambda _, own=revision: own)
        commands.eagle("capture", target=base, data="them/set", answer_tokens=2, max_tokens=tokens, out=tmp_path)
    prompts = [int(tiny.tokenizer().decode(ids[1:4])) for _, ids, _ in rows_of(tmp_path)]
    assert set(asked) == {"monday"}
    assert 20 <= len(set(prompts)) == len(prompts) < max(prompts)

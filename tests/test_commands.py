"""The command line, from the checkout and from a wheel."""

import json
import re
import shutil
import zipfile

import pytest

import eagle
from eagle.cli import entry, options
from eagle.cli.main import COMMANDS
from eagle.settings import GenerateSettings, TrainSettings
from tests.support import commands
from tests.support.commands import ROOT, finish, start


@pytest.mark.parametrize("command", COMMANDS)
def test_help_explains_every_option(command):
    text = commands.eagle(command, "--help").out
    assert f"eagle {command}" in text
    assert command in commands.eagle("--help").out
    assert all(
        re.search(rf"^  {name}=\S* +\w", text, re.MULTILINE)
        for name in options.names(entry.SCHEMAS.get(command, TrainSettings))
        if name != "features"
    )


@pytest.mark.parametrize(
    "prompt", ["Hi, you [there]!", "x=2, so 3x?", "${HOME} und Größe 你好", "a=b", "'quoted' and not", "- a list"]
)
def test_prompts_arrive_as_typed(prompt):
    for argument in (prompt, f"prompt={prompt}"):
        assert options.parse("generate", GenerateSettings, ["head=a, b [c]/${d}", argument]).prompt == prompt
    assert options.parse("generate", GenerateSettings, ["head=a, b [c]/${d}", prompt]).head == "a, b [c]/${d}"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "Did you mean train?"),
        (["run", "target=m"], "out= is missing"),
        (["run", "target=m", "out=o", "max_step=3"], "Did you mean max_steps"),
        (["run", "target=m", "out=o", "limit=many"], "limit"),
        (["run", "target=m", "out=o", "questions=absent.jsonl"], "no data at"),
        (["run", "--target", "m"], "Did you mean target="),
        (["train", "features=f", "out=o", "arch=eagle9"], "eagle3.1"),
        (["train", "features=f", "out=o", "recipe.lr=-1"], "positive"),
        (["train", "features=absent", "out=o"], "not a feature store"),
        (["capture", "target=/absent/model", "out=o"], "no model at"),
        (["export", "head=h", "format=onnx", "out=o"], "vllm, sglang"),
        (["generate", "head=h"], "prompt= is missing"),
        (["generate", "Hello"], "Nothing to load"),
        (["check"], "Nothing to check"),
    ],
)
def test_a_mistake_gets_a_short_message(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in commands.refusal(*words)
    assert not list(tmp_path.iterdir())


def test_generate_streams_the_answer_and_colours_drafts(head, monkeypatch):
    expected = eagle.load(head, device="cpu").chat("Q37?", max_new_tokens=24)
    result = commands.eagle("generate", "Q37?", head=head, max_new_tokens=24, device="cpu")
    assert result.out == expected + "\n"
    assert "acceptance length" in result.err
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[33m" in commands.eagle("generate", "Q37?", head=head, max_new_tokens=24, device="cpu").out


def test_the_library_imports_no_heavy_extra():
    heavy = {"hydra", "datasets", "wandb", "deepspeed", "gradio", "train", "data_gen"}
    program = f"import sys, eagle; eagle.load; print({heavy} & set(sys.modules))"
    assert finish(start("-c", program)).endswith("set()\n")


def test_the_literal_accelerate_launch(store, tmp_path):
    assert "The head is in" in finish(commands.launch(None, "train", features=store, max_steps=2, out=tmp_path))


def test_eagle_run_from_a_wheel_outside_the_checkout(base, prompts, tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "tests", "*.egg-info")
    )
    finish(start("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source))
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    work = tmp_path / "work, [1]"
    work.mkdir()
    (work / "train.py").write_text("raise SystemExit('the wrong train')")
    words = [
        "-P",
        "-m",
        "eagle",
        "run",
        f"target={base}",
        f"data={prompts}",
        "answer_tokens=8",
        "max_steps=3",
        "limit=2",
        "max_new_tokens=8",
        "out=my run, é",
    ]
    assert str(tmp_path / "site") in finish(
        start(
            "-P", "-c", "import eagle.cli.options as o; print(o.CONFIGS)", cwd=work, PYTHONPATH=str(tmp_path / "site")
        )
    )
    assert "Identical to plain decoding" in finish(start(*words, cwd=work, PYTHONPATH=str(tmp_path / "site")))
    assert json.loads((work / "my run, é" / "eval" / "report.json").read_text())["identical"] == 1
    assert (tmp_path / "site" / "eagle" / "configs" / "accelerate" / "zero2.yaml").exists()

"""`generate` takes what transformers' does, and means the same by it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import eagle
from eagle.evaluate.timing import padded
from eagle.target.forward import Target
from tests.support import scripted, tiny
from tests.support.scripted import Oracle, decoder

IDS, MASK = padded([tiny.chat_ids(text)[0].tolist() for text in ("a", "longer one", "aaaa")], tiny.END, "cpu")


class EveryThird(transformers.LogitsProcessor):
    """It keeps state, so it must be called once for each token, in order, with the text so far."""

    def __init__(self):
        self.seen = []

    def __call__(self, ids, scores):
        self.seen.append(ids.tolist())
        return scores.scatter(1, (ids[:, -1:] + 1) % 256, 99.0) if len(self.seen) % 3 == 0 else scores


class Collector:
    def __init__(self):
        self.pieces, self.ends = [], 0

    def put(self, value):
        self.pieces.append(value.tolist())

    def end(self):
        self.ends += 1


def compare(target, rows, **options):
    ids, mask = IDS[rows], MASK[rows]
    options = {"attention_mask": mask, "max_new_tokens": 30, **options}
    expected = target.model.generate(ids, **options)
    output = decoder(target, Oracle(scripted.texts_of(expected, mask)), chain=3).generate(
        ids, return_dict_in_generate=True, **options
    )
    assert torch.equal(output.sequences, expected)
    assert output.acceptance_length > 2
    return expected


@pytest.mark.parametrize("rows", [[1], [0, 1, 2]])
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.8},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": list(range(100))},
        {"begin_suppress_tokens": list(range(250))},
        {"sequence_bias": [[[7], 3.0], [[7, 9], 30.0]]},
        {"bad_words_ids": [[token] for token in range(160)]},
        {"min_new_tokens": 9, "eos_token_id": list(range(120))},
        {"forced_eos_token_id": 3},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_apply_to_drafted_tokens_too(target, rows, options):
    assert compare(target, rows, **options).tolist() != compare(target, rows).tolist()


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_k": 0, "top_p": 1e-6}, {"min_p": 1.0}, {"temperature": 1e-4}])
def test_sampling_settings_apply_to_drafted_tokens_too(target, options):
    assert torch.equal(compare(target, [1], do_sample=True, **options), compare(target, [1]))


@pytest.mark.parametrize("rows", [[1], [0, 1, 2]])
def test_stop_strings(target, rows):
    words = tiny.tokenizer()
    answer = [words.decode([token]) for token in compare(target, [1])[0, IDS.shape[1] :].tolist()]
    stop = next(piece for piece in answer[8:] if piece.isascii() and piece.isprintable() and piece not in answer[:8])
    stopped = compare(target, rows, stop_strings=[stop], tokenizer=words)
    assert stopped.tolist() != compare(target, rows).tolist()


def test_the_models_generation_config_is_the_default():
    model = tiny.model()
    plain = model.generate(IDS[1:2], max_new_tokens=17)
    model.generation_config.update(repetition_penalty=1.8, max_new_tokens=17)
    found = decoder(Target(model), lookup=True).generate(IDS[1:2])
    assert torch.equal(found, model.generate(IDS[1:2]))
    assert not torch.equal(found, plain)


@pytest.mark.parametrize("rows", [[1], [0, 1, 2]])
def test_a_users_processor_sees_what_it_would_in_transformers(target, rows):
    theirs, ours = EveryThird(), EveryThird()
    options = {"attention_mask": MASK[rows], "max_new_tokens": 20}
    expected = target.model.generate(IDS[rows], logits_processor=[theirs], **options)
    model = decoder(target, Oracle(scripted.texts_of(expected, MASK[rows])), chain=3)
    assert torch.equal(model.generate(IDS[rows], logits_processor=[ours], **options), expected)
    assert ours.seen == theirs.seen


@pytest.mark.parametrize("rows", [[1], [0, 1, 2]])
@pytest.mark.parametrize("plugged_in", [False, True])
def test_streamers_and_custom_generate(target, rows, plugged_in):
    theirs, ours = Collector(), Collector()
    options = {"attention_mask": MASK[rows], "max_new_tokens": 20, "eos_token_id": list(range(25))}
    expected = target.model.generate(IDS[rows], streamer=theirs, **options)
    model = decoder(target, Oracle(scripted.texts_of(expected, MASK[rows]), lambda position: position % 3 or None))
    generate, extra = (
        (target.model.generate, {"custom_generate": model.custom_generate}) if plugged_in else (model.generate, {})
    )
    assert torch.equal(generate(IDS[rows], streamer=ours, **options, **extra), expected)
    assert (ours.pieces, ours.ends) == (theirs.pieces, 1)


def test_custom_generate_takes_a_seed(target):
    model, options = decoder(target, lookup=True), {"do_sample": True, "seed": 4, "max_new_tokens": 12}
    assert torch.equal(
        target.model.generate(IDS[1:2], custom_generate=model.custom_generate, **options),
        model.generate(IDS[1:2], **options),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"penalty_alpha": 0.5},
        {"prompt_lookup_num_tokens": 3},
        {"output_scores": True, "return_dict_in_generate": True},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(target, options):
    streamer = Collector()
    with pytest.raises(eagle.EagleError, match=next(iter(options))):
        decoder(target).generate(IDS[1:2], max_new_tokens=4, streamer=streamer, **options)
    assert streamer.ends == 1


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        (IDS.flip(1), MASK.flip(1), "padded on the right"),
        (IDS + 500, MASK, "outside the target's vocabulary"),
        ("text", None, "use chat"),
        (IDS[:, :0], None, "empty"),
    ],
)
def test_bad_prompts(target, ids, mask, message):
    with pytest.raises(eagle.EagleError, match=message):
        decoder(target).generate(ids, attention_mask=mask, max_new_tokens=4)


def test_without_a_seed_torchs_generator_decides(target):
    def sample(seed):
        torch.manual_seed(seed)
        return decoder(target).generate(IDS[1:2], do_sample=True, num_return_sequences=2, max_new_tokens=12).tolist()

    assert sample(1) == sample(1) != sample(2)
    assert sample(1)[0] != sample(1)[1]


def test_a_prompt_without_the_template_gets_one_warning(head, recwarn):
    model = eagle.load(head, device="cpu")
    for ids, count in ((IDS[1:2], 0), (torch.tensor([[1, 2, 3]]), 1), (torch.tensor([[4, 5]]), 1)):
        model.generate(ids, max_new_tokens=2)
        assert sum("chat template" in str(warning.message) for warning in recwarn) == count


def test_chat_applies_the_template(head, target):
    ids = tiny.chat_ids("Q74??")
    expected = tiny.tokenizer().decode(
        target.model.generate(ids, max_new_tokens=16)[0, ids.shape[1] :], skip_special_tokens=True
    )
    assert eagle.load(head, device="cpu").chat([{"role": "user", "content": "Q74??"}], max_new_tokens=16) == expected


def test_calls_may_overlap(head):
    model, gate = eagle.load(head, device="cpu"), threading.Barrier(3)

    def answer(text, wait=True):
        if wait:
            gate.wait()
        return model.chat(text, max_new_tokens=24)

    texts = ["Q0", "Q37?", "Q74??"]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, texts)) == [answer(text, wait=False) for text in texts]

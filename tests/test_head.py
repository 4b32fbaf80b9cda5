"""The head computes in training just what it computes in decoding."""

import pytest
import torch

import eagle
from eagle.decode.batch import Batch
from eagle.decode.networks import HeadNetwork
from eagle.decode.rules import Rules
from eagle.decode.tree import Node
from eagle.features.shard import Row
from eagle.features.store import Store
from eagle.head import unroll as unrolling
from eagle.head.config import HeadConfig
from eagle.head.module import Head
from eagle.head.unroll import pack, unroll
from tests.support import commands, tiny

STORED = [2, 3, 4, -1]
VARIANTS = {
    "eagle1": ("eagle1", {"bias": True}),
    "eagle3": ("eagle3", {}),
    "eagle3.1": ("eagle3", {"fc_norm": True, "norm_output": True}),
    "speculators": ("eagle3", {"norm_before_fc": True, "norm_before_residual": True}),
}


def random_head(config, variant, vocabulary=100, taps=(2, 3, 4)):
    kind, flags = VARIANTS[variant]
    torch.manual_seed(0)
    head = Head(HeadConfig.for_target(config, kind, taps, vocabulary, **flags))
    for parameter in head.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    if head.third:
        head.set_vocabulary(torch.randperm(config.vocab_size)[:vocabulary])
    return head


def row_of(target, length, prompt, seed=0):
    ids = torch.randint(256, (length,), generator=torch.Generator().manual_seed(seed))
    return Row(0, ids, torch.arange(length) >= prompt, target.features([ids.tolist()], STORED)[0].clone())


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_draft_logits_in_training_equal_those_in_cached_decoding(target, variant):
    head, row, depth = random_head(target.config, variant), row_of(target, 20, 6), 4
    batch = pack([row], STORED, head.config.taps)
    outputs = unroll(head, target.model.get_input_embeddings().weight, batch, depth)
    trained = (head.lm_head if head.third else target.model.lm_head)(outputs)

    state = Batch(row.ids[None, :7], torch.ones(1, 7), Rules(), 1, 0)
    network, read = HeadNetwork(head, target).begin(state), 0
    for known in (7, 8, 11, 15):  # as after passes that accepted different numbers of drafts
        state.rows[0].tokens[:] = row.ids[:known].tolist()
        network.accept([batch.features[read : known - 1]])
        node, read = Node(int(row.ids[known - 1]), ()), known - 1
        frontier = [node]
        for step in range(depth):
            logits = network.expand([frontier])[0, -1]
            assert torch.allclose(logits, trained[step, batch.rows.tolist().index(known - 2)], atol=1e-3), (known, step)
            frontier = [node.child(5, 1), node := node.child(int(row.ids[known + step]), 1)]  # beside a wrong sibling


@pytest.mark.parametrize("kept_keys", [512, 16])
def test_packed_equals_unpacked(target, monkeypatch, kept_keys):
    monkeypatch.setattr(unrolling, "KEPT_KEYS", kept_keys)
    head, embedding = random_head(target.config, "eagle3"), target.model.get_input_embeddings().weight.detach()
    rows = [row_of(target, length, prompt, length) for length, prompt in ((30, 5), (200, 20), (9, 7), (90, 1))]

    def run(groups, recompute):
        batches = [pack(group, STORED, head.config.taps) for group in groups]
        outputs = torch.cat(
            [
                unroll(head, embedding, b, 3, recompute) * (b.reach > torch.arange(3)[:, None])[..., None]
                for b in batches
            ],
            1,
        )
        return outputs, torch.autograd.grad(outputs.sin().sum(), head.fc.weight)[0]

    for packed, alone in zip(run([rows], True), run([[row] for row in rows], False), strict=True):
        assert (packed - alone).norm() < 1e-4 * alone.norm()


@pytest.mark.parametrize("arch", ["eagle3", "eagle3.1", "eagle1"])
def test_a_head_overfitted_on_four_answers_reaches_nearly_depth_plus_one(base, tmp_path, arch):
    data = tiny.prompts(tmp_path / "data.jsonl", 4)
    commands.eagle(
        "capture", target=base, data=data, answer_tokens=17, answer_temperature=0, device="cpu", out=tmp_path / "f"
    )
    recipe = {"recipe__lr": 0.02, "recipe__unroll": 3, "recipe__teacher_temperature": 0.02}
    commands.eagle(
        "train", features=tmp_path / "f", arch=arch, max_steps=120, device="cpu", out=tmp_path / "run", **recipe
    )
    model, store = eagle.load(tmp_path / "run" / "head", drafter="head", chain=3, device="cpu"), Store(tmp_path / "f")
    for row in (store[index] for index in range(4)):
        output = model.generate(row.ids[~row.mask][None], max_new_tokens=17, return_dict_in_generate=True)
        assert output.sequences[0].tolist() == row.ids.tolist()
        assert output.acceptance_length >= 3.2


def test_memory_kept_for_the_backward_pass_grows_in_proportion_to_length(target):
    head, embedding = random_head(target.config, "eagle3"), target.model.get_input_embeddings().weight.detach()

    def kept(length):
        row = Row(
            0, torch.zeros(length, dtype=torch.int64), torch.ones(length, dtype=torch.bool), torch.randn(length, 128)
        )
        storages = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda t: storages.setdefault(id(t), t), lambda t: t):
            unroll(head, embedding, pack([row], STORED, head.config.taps), 3)
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in storages.values()}.values())

    assert kept(2048) < 2.1 * kept(1024)

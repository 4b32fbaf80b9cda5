"""Runs in speculators' own environment.

check HEAD CASE    its forward pass must give the draft logits in CASE
time HEAD SHAPES   times its forward and backward pass on random weights, for bench_train.py
"""

import json
import os
import resource
import sys
import time
from typing import Any

import psutil
import torch
from safetensors.torch import load_file

os.environ["TORCHDYNAMO_DISABLE"] = "1"


def config_of(head: str) -> Any:
    from speculators.models.eagle3 import Eagle3SpeculatorConfig

    config = Eagle3SpeculatorConfig.from_pretrained(head)
    config.transformer_layer_config._attn_implementation = "sdpa"
    return config


@torch.no_grad()
def check(head: str, case_file: str) -> None:
    from speculators.models.eagle3 import Eagle3DraftModel

    model, case, logits = (
        Eagle3DraftModel.from_pretrained(head, config=config_of(head)).float().eval(),
        load_file(case_file),
        [],
    )
    model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0]))
    ids = case["ids"][None, 1:]
    model(case["features"][None, :-1], ids, torch.zeros_like(ids), ttt_steps=len(case["logits"]))
    errors = [
        (found[case["rows"]] - ours)[case["reach"] > step].abs().max()
        for step, (found, ours) in enumerate(zip(logits, case["logits"], strict=True))
    ]
    print(f"speculators: draft logits differ by at most {max(errors):.1e} over {len(errors)} steps")
    sys.exit(not max(errors) < 1e-3)


def measure(head: str, shapes: str) -> None:
    from speculators.losses import resolve_loss_config
    from speculators.models.eagle3 import Eagle3DraftModel

    model, rows = Eagle3DraftModel(config_of(head)), json.loads(shapes)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    total, width = sum(length for length, _ in rows), model.hidden_size
    inputs = {
        "hidden_states": torch.randn(1, total, 3 * width),
        "input_ids": torch.randint(1000, (1, total)),
        "document_ids": torch.cat([torch.full((length,), number) for number, (length, _) in enumerate(rows)])[None],
        "loss_mask": torch.cat([torch.arange(length) >= prompt for length, prompt in rows])[None],
        "verifier_last_hidden_states": torch.randn(1, total, width),
    }
    before, seconds = psutil.Process().memory_info().rss, []
    for _ in range(2):
        start = time.perf_counter()
        model(**inputs, ttt_steps=3, loss_config=resolve_loss_config("kl_div", "eager"))[1].backward()
        seconds.append(time.perf_counter() - start)
    print(
        json.dumps(
            {"seconds": min(seconds), "bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before}
        )
    )


if __name__ == "__main__":
    {"check": check, "time": measure}[sys.argv[1]](*sys.argv[2:])

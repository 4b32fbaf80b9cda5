"""The one decoding loop. A chain is a tree of width one, and plain decoding is the root alone."""

import time
from collections.abc import Callable, Iterator

import torch

from eagle.decode.batch import Batch
from eagle.decode.drafter import Drafter
from eagle.decode.planner import Plan
from eagle.decode.tree import Node, Tree
from eagle.target.forward import Target


@torch.inference_mode()
def decode(target: Target, batch: Batch, drafter: Drafter, planner: Callable[[Batch], Plan]) -> Iterator[None]:
    """Writes into `batch`, and yields after every pass of the target."""
    cache = target.new_cache(len(batch.rows), max(len(row.tokens) + min(row.room, 256) for row in batch.rows) + 16)
    logits, prompt_features = target.prefill([row.tokens for row in batch.rows], cache, drafter.taps)
    batch.follow(Tree([[Node(row.tokens[-1], ())] for row in batch.rows], 1), logits[:, None])
    drafter.accept(prompt_features)
    yield

    while going := [i for i, row in enumerate(batch.rows) if row.room]:
        if len(going) < len(batch.rows):
            batch.rows = [batch.rows[i] for i in going]
            cache.select(going)
            drafter.select(going)
        plan = planner(batch)
        tree = drafter.propose(plan)

        start = time.perf_counter()
        logits, features = target.verify(tree.tokens, tree.parents, cache, drafter.taps)  # each [rows, nodes, ...]
        paths = batch.follow(tree, logits)
        plan.learn(paths, batch, time.perf_counter() - start)

        kept = [[node.index for node in path] for path in paths]
        cache.commit(kept)
        drafter.accept([features[row, indices] for row, indices in enumerate(kept)])
        for row in batch.rows:
            row.passes += 1
        yield

"""The rows that a run trains on: from a store, or with their features computed live."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from data_gen.capture import Capture
from eagle import launch
from eagle.errors import EagleError
from eagle.features.shard import Row
from eagle.features.store import Store, held_out
from eagle.head.unroll import reach
from eagle.settings import TrainSettings
from eagle.target.forward import Target
from eagle.target.source import Source


class Corpus:
    def __init__(self, settings: TrainSettings, accelerator: Any) -> None:
        if settings.features and settings.data:
            raise EagleError("features= and data= exclude each other: a store has its own conversations.")
        if not settings.features and not settings.target:
            raise EagleError("features= is missing. Name a store, or give target= and data= to compute features live.")
        folder = Path(settings.features or Path(settings.out, "rows"))
        if not settings.features:  # capture as usual, but keep the token ids alone
            Capture(replace(settings, precision="none"), accelerator, folder).run()
        self.store = Store(folder)
        self.manifest = manifest = self.store.manifest
        self.source = Source(settings.target or manifest.target, trust_remote_code=settings.trust_remote_code)
        manifest.fingerprint.require(
            self.source.fingerprint(manifest.fingerprint),
            f"{folder} holds features of {manifest.target}, but {self.source.name} differs:",
            "Train with the model that they came from, or capture again from this one.",
        )
        live = manifest.precision == "none"
        self.target = (
            Target(self.source.load(launch.place(accelerator, settings.device), settings.dtype)) if live else None
        )
        self.lengths = self.store.lengths
        self.token_counts = torch.zeros(self.source.config.get_text_config().vocab_size, dtype=torch.int64)
        labels: dict[tuple[Path, int], int] = {}
        for shard in self.store.shards:
            answers = []
            for index, (ids, mask) in enumerate(shard.texts()):
                labels[shard.path, index] = int(reach(mask).count_nonzero())
                answers.append(ids[mask & (not held_out(shard.conversations[index]))])
            self.token_counts += torch.cat(answers).bincount(minlength=len(self.token_counts))
        self.labels = [labels[shard.path, index] for shard, index in self.store.places]  # trained positions in each row
        usable = [row for row, count in enumerate(self.labels) if count]
        self.validation = [row for row in usable if held_out(self.store.conversations[row])]
        self.training = [row for row in usable if not held_out(self.store.conversations[row])]
        if not self.training:
            raise EagleError(
                f"{folder} has nothing to train on: no answer has two tokens or more. Look at it with eagle preview."
            )

    def read(self, indices: Sequence[int]) -> list[Row]:
        rows = [self.store[index] for index in indices]
        for row in rows if self.target else ():
            row.features = self.target.features([row.ids.tolist()], self.manifest.taps)[0].cpu().clone()  # type: ignore[union-attr]
        return rows

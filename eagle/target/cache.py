"""A key-value cache for trees.

Every slot of every row records the position of the token that it holds, or that it is free. That one fact covers
ragged batches (padding is never committed), rejected drafts (their slots are used again, so nothing is compacted) and
sliding windows (a mask on positions). The bookkeeping is on the host, and never waits for the device.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

FREE = -1
CHUNK = 512  # prompt tokens in one pass, which bounds the size of its mask

Layers = dict[int, tuple[Tensor, Tensor]]  # keys and values, each [rows, kv heads, capacity, head_dim]


@dataclass
class Pass:
    """What attention needs for one forward pass over some new tokens."""

    layers: Layers
    capacity: int
    positions: Tensor  # [rows, new]
    slots: Tensor  # [rows, new]
    visible: Tensor  # [rows, new, width], bool
    slot_positions: Tensor  # [rows, width]
    shared: dict[tuple, Any] = field(default_factory=dict)  # masks and indices that one layer builds for the others

    def at(self, index: Tensor) -> "Pass":
        """The same pass, with queries for token `index[row]` of each row alone."""
        return replace(self, positions=pick(self.positions, index), visible=pick(self.visible, index), shared={})


def pick(values: Tensor, index: Tensor) -> Tensor:
    """[rows, n, ...] -> [rows, 1, ...]"""
    return values[torch.arange(len(index), device=values.device), index.to(values.device)].unsqueeze(1)


class KVCache:
    """Tokens are first staged, as a forest under each row's last committed token; then one path is committed."""

    def __init__(self, rows: int, device: torch.device, capacity: int = 128, static: bool = False) -> None:
        self.device = device
        self.static = static  # attend over the whole capacity, so that a compiled pass sees few shapes
        self.layers: Layers = {}
        self.positions = np.full((rows, capacity), FREE)
        self.lengths = np.zeros(rows, dtype=np.int64)
        self.discard()

    @property
    def staged(self) -> int:
        return self._slots.shape[1]

    def discard(self) -> None:
        rows = len(self.lengths)
        self._slots = np.zeros((rows, 0), dtype=np.int64)
        self._lineage = np.zeros((rows, 0, 0), dtype=bool)  # [row, token, other]: other is token or its ancestor

    def stage(self, parents: np.ndarray) -> Pass:
        """`parents[row, i]` indexes the row's staged tokens, these included. -1 is its last committed token."""
        rows, new = parents.shape
        old, every = self.staged, np.arange(rows)
        lineage = np.zeros((rows, old + new + 1, old + new), dtype=bool)  # the spare last line is parent -1
        lineage[:, :old, :old] = self._lineage
        for i in range(new):
            lineage[:, old + i] = lineage[every, parents[:, i]]
            lineage[:, old + i, old + i] = True
        self._lineage = lineage[:, :-1]

        self._reserve(int(self.lengths.max()) + old + new)
        taken = self.positions != FREE
        self._slots = np.argsort(taken, axis=1, kind="stable")[:, : old + new]  # the lowest free slots
        self._staged_positions = self.lengths[:, None] + self._lineage.sum(2) - 1
        slot_positions = self.positions.copy()
        slot_positions[every[:, None], self._slots] = self._staged_positions
        width = taken.shape[1] if self.static else int(np.flatnonzero((slot_positions != FREE).any(0))[-1]) + 1
        visible = np.repeat(taken[:, None, :width], new, axis=1)
        visible[every[:, None], :, self._slots] = self._lineage[:, old:].transpose(0, 2, 1)
        positions, slots = self.tensor(self._staged_positions[:, old:]), self.tensor(self._slots[:, old:])
        return Pass(
            self.layers, taken.shape[1], positions, slots, self.tensor(visible), self.tensor(slot_positions[:, :width])
        )

    def commit(self, paths: Sequence[Sequence[int]]) -> None:
        """Keeps the staged tokens on each row's path, and frees the others."""
        for row, path in enumerate(paths):
            self.positions[row, self._slots[row, path]] = self._staged_positions[row, path]
            self.lengths[row] += len(path)
        self.discard()

    def extend(self, counts: Sequence[int]) -> Iterator[tuple[list[slice], Pass]]:
        """Stages, yields and commits `counts[row]` tokens of plain text, in chunks that are padded on the right.

        The slices say which of its tokens each row puts in the chunk. Every row ends in the last chunk.
        """
        for after in range((max(counts) - 1) // CHUNK * CHUNK, -1, -CHUNK):
            spans = [slice(max(count - after - CHUNK, 0), max(count - after, 0)) for count in counts]
            sizes = np.array([span.stop - span.start for span in spans])
            index = np.arange(sizes.max())
            yield spans, self.stage(np.where(index < sizes[:, None], index - 1, -1))
            self.commit([list(range(size)) for size in sizes])

    def select(self, rows: Sequence[int]) -> None:
        """Keeps, reorders or repeats rows."""
        self.positions, self.lengths = self.positions[list(rows)], self.lengths[list(rows)]
        for layer, (keys, values) in self.layers.items():
            self.layers[layer] = keys[list(rows)], values[list(rows)]
        self.discard()

    def assign(self, rows: Sequence[int], other: "KVCache") -> None:
        """Overwrites some rows with all the rows of another cache."""
        rows, width = list(rows), int(np.flatnonzero((other.positions != FREE).any(0))[-1]) + 1
        self._reserve(width)
        self.positions[rows] = FREE
        self.positions[rows, :width], self.lengths[rows] = other.positions[:, :width], other.lengths
        for layer, pair in other.layers.items():
            if layer not in self.layers:
                self.layers[layer] = allocate(*pair, *self.positions.shape)
            for mine, theirs in zip(self.layers[layer], pair, strict=True):
                mine[rows, :, :width] = theirs[:, :, :width]

    def tensor(self, values: np.ndarray | list) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.device)

    def padded(self, rows: Sequence[Sequence[int]]) -> Tensor:
        width = max(map(len, rows))
        return self.tensor([[*row, *[0] * (width - len(row))] for row in rows])

    def _reserve(self, needed: int) -> None:
        capacity = self.positions.shape[1]
        if needed <= capacity:
            return
        extra = (1 << (needed - 1).bit_length() if self.static else needed + needed // 4) - capacity
        self.positions = np.pad(self.positions, ((0, 0), (0, extra)), constant_values=FREE)
        for layer, (keys, values) in self.layers.items():
            self.layers[layer] = F.pad(keys, (0, 0, 0, extra)), F.pad(values, (0, 0, 0, extra))


def allocate(keys: Tensor, values: Tensor, rows: int, capacity: int) -> tuple[Tensor, Tensor]:
    """Zeros, since a NaN left in a masked slot would still reach the output."""
    return (
        keys.new_zeros(rows, keys.shape[1], capacity, keys.shape[3]),
        values.new_zeros(rows, values.shape[1], capacity, values.shape[3]),
    )

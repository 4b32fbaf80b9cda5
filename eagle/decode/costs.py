"""What a pass of the target costs on this device, by the number of tokens in it."""

import time

import numpy as np

from eagle.target.forward import Target

REPEATS = 4
HOST_SECONDS = 2e-5  # for each node, in Python


class Costs:
    def __init__(self, target: Target, largest: int = 256) -> None:
        cache = target.new_cache(1)
        target.prefill([[0] * min(32, target.limit // 2)], cache)

        def seconds(size: int) -> float:
            start = time.perf_counter()
            logits, _ = target.verify(np.zeros((1, size), dtype=np.int64), np.arange(size)[None] // 2 - 1, cache)
            logits[0, 0, 0].item()  # waits for the device
            cache.discard()
            return time.perf_counter() - start + size * HOST_SECONDS

        # Once the cost has tripled it grows in proportion, and need not be measured further.
        best: dict[int, float] = {}
        for size in (1, 2, 4, 8, 16, 32, 64, 128, 256)[: 7 if target.static else None]:
            for _ in range(3 if target.static else size == 1):
                seconds(size)  # the first passes allocate, or compile
            best[size] = seconds(size)
            if size >= largest or (size >= 16 and best[size] > 3 * min(best.values())):
                break
        deadline = time.perf_counter() + 3
        for _ in range(REPEATS - 1):
            if time.perf_counter() < deadline:
                best = {size: min(before, seconds(size)) for size, before in best.items()}
        self.sizes = np.array(list(best))
        self.seconds = np.minimum.accumulate(np.array(list(best.values()))[::-1])[::-1]  # more never costs less
        self.slope = (self.seconds[-1] - self.seconds[-3]) / (self.sizes[-1] - self.sizes[-3])
        # Attention's share of the arithmetic for each token of context, doubled as it runs less efficiently.
        weights = sum(parameter.numel() for parameter in target.model.parameters())
        self.attention = 4 * target.config.num_hidden_layers * target.config.hidden_size / weights

    def of(self, tokens: np.ndarray, context: int) -> np.ndarray:
        beyond = np.maximum(tokens - self.sizes[-1], 0)
        return np.interp(tokens, self.sizes, self.seconds) + self.slope * (beyond + tokens * context * self.attention)

    def growth(self, rows: int, tokens: int) -> float:
        """The cost of so many tokens in each row, in passes of one."""
        one, several = self.of(np.array([rows, rows * tokens]), context=128)
        return float(several / one)

"""The order of the rows in each epoch."""

from typing import Any

import numpy as np

from schuss.ir.primitives import Array

_FEW_ROWS, _MANY_ROWS = 256, 1 << 20


class Sampler:
    """`rows` as they are, or, given a seed, in a new random order each time."""

    def __init__(self, rows: Array, seed: int | None, frugal: bool = False) -> None:
        """`frugal` shuffles very many rows in place, which is slower but takes a quarter of the memory."""
        self._in_place = frugal and len(rows) > _MANY_ROWS and seed is not None
        self._rows = rows.copy() if self._in_place else rows
        self._random = None if seed is None else np.random.default_rng(seed)
        self._permutation: Array | None = None

    def next(self) -> Array:
        if self._random is None:
            return self._rows
        if self._in_place:
            self._random.shuffle(self._rows)
            return self._rows
        if len(self._rows) <= _FEW_ROWS:
            return self._random.permutation(self._rows)
        # A full shuffle would cost a tenth of an on-line epoch. So cut the last order at a random place, as
        # one cuts cards, and pass it through one random permutation. Each order is still uniformly random.
        if self._permutation is None:
            self._permutation = self._random.permutation(len(self._rows))
        cut = int(self._random.random() * len(self._rows))
        self._rows = np.concatenate((self._rows[cut:], self._rows[:cut])).take(self._permutation)
        return self._rows

    def state(self) -> dict[str, Any]:
        if self._random is None:
            return {}
        return {"random": self._random.bit_generator.state, "rows": self._rows, "mixer": self._permutation}

    def resume(self, state: dict[str, Any]) -> None:
        if self._random is not None:
            self._random.bit_generator.state = state["random"]
            self._rows, self._permutation = state["rows"].copy(), state["mixer"]


class ShardSampler(Sampler):
    """One rank's own rows. The state names none of them, so a run may resume with other shards."""

    def __init__(self, rows: Array, seed: int, rank: int) -> None:
        self._rows, self._seed, self._rank, self._epoch = rows, seed, rank, 0

    def next(self) -> Array:
        self._epoch += 1
        return np.random.default_rng([self._seed, self._rank, self._epoch]).permutation(self._rows)

    def state(self) -> dict[str, Any]:
        return {"seed": self._seed, "turn": self._epoch}

    def resume(self, state: dict[str, Any]) -> None:
        self._seed, self._epoch = state["seed"], state["turn"]

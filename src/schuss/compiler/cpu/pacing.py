"""Decides, by timing real steps, whether a program's shares run on threads of their own or in turn on one.

Threads lose when other processes take their cores, or when a short step's data must cross between cores that
share no cache. Both come and go. The results are the same either way.
"""

import math
from collections.abc import Callable
from time import perf_counter

_TRIAL_SECONDS = 0.002
_SHORTEST_SPELL = 0.01
_MOST_PATIENCE = 256  # a spell over what a trial loses
_SLOWED = 1.4  # a spell ends early once its steps take this much longer than at its best


class Pacer:
    """Alternates long spells of the faster way with short trials of the other."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._together, self._on_trial = True, False
        self._pace = self._best = math.inf  # seconds a step in this spell: lately, and at best
        self._left = math.inf  # seconds of this spell
        self._patience = _MOST_PATIENCE
        self._seconds, self._steps = 0.0, 0  # since the last judgement

    def run(self, steps: int, run_steps: Callable[[int, bool], bool]) -> None:
        """`run_steps(count, together)` says whether to go on."""
        while steps:
            seconds = _TRIAL_SECONDS if self._on_trial else _SHORTEST_SPELL
            pace = self._seconds / self._steps if self._steps else self._pace
            count = min(steps, max(1, math.ceil((seconds - self._seconds) / pace)))
            start = perf_counter()
            if not run_steps(count, self._together != self._on_trial):
                return
            self._seconds += perf_counter() - start
            self._steps += count
            steps -= count
            if self._seconds >= seconds:
                self._judge(self._seconds, self._seconds / self._steps)
                self._seconds, self._steps = 0.0, 0

    def _judge(self, seconds: float, pace: float) -> None:
        if self._on_trial:
            self._on_trial = False
            self._patience = min(4 * self._patience, _MOST_PATIENCE)
            if pace < self._pace:
                self._patience = 1  # it may have been a passing disturbance
                self._together, self._pace, pace = not self._together, pace, self._pace
            loss = max(_TRIAL_SECONDS, pace) * (1 - self._pace / pace)
            self._left, self._best = self._patience * loss, self._pace
            return
        if self._left == math.inf:
            # The longer a step, the longer it takes until a trial costs little in comparison.
            self._left = self._patience * pace * (self._threads - 1)
        self._pace, self._best = pace, min(self._best, pace)
        self._left -= seconds
        self._on_trial = self._left <= 0 or (self._together and pace > _SLOWED * self._best)

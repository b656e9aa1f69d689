"""Decides, by timing real steps, whether a program's shares run on threads of their own or in turn on one.

Threads lose when other processes take their cores, or when a short step's data must cross between cores that
share no cache. Both come and go. The results are the same either way.
"""

import math
from collections.abc import Callable
from time import perf_counter

_TRIAL_SECONDS = 0.003  # after as long again to wake the workers and refill the caches
_LONG_STEP = 0.02  # seconds; it hides that warm-up
_SAMPLE_SECONDS = 0.01
# A spell lasts this many times what a trial of the other way loses. Being wrong alone costs more.
_MOST_PATIENCE = {True: 256, False: 128}
_UPSET = 1.4  # a pace that moves by this factor says that the last trial is out of date


class Pacer:
    """Alternates long spells of the faster way, together or alone, with short trials of the other."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._together, self._on_trial, self._warm = True, False, False
        self._pace = self._other_pace = self._pace_at_trial = math.inf  # seconds a step
        self._patience = _MOST_PATIENCE[False]
        self._left = 0.0  # seconds of this spell
        self._seconds, self._steps = 0.0, 0  # of this sample

    def run(self, steps: int, run_steps: Callable[[int, bool], bool]) -> None:
        """`run_steps(count, together)` says whether to go on."""
        while steps:
            seconds = _TRIAL_SECONDS if self._on_trial else _SAMPLE_SECONDS
            count = 1 if steps == 1 else min(steps, self._steps_until(seconds))
            start = perf_counter()
            if not run_steps(count, self._together != self._on_trial):
                return
            self._seconds += perf_counter() - start
            self._steps += count
            steps -= count
            if self._seconds >= seconds:
                judge = self._judge_trial if self._on_trial else self._judge_spell
                judge(self._seconds / self._steps)
                self._seconds, self._steps = 0.0, 0

    def _steps_until(self, seconds: float) -> int:
        """That the sample needs in order to last so long."""
        expected = self._other_pace if self._on_trial else self._pace
        pace = self._seconds / self._steps if self._steps else expected
        return max(1, math.ceil((seconds - self._seconds) / pace))

    def _judge_spell(self, pace: float) -> None:
        if self._other_pace == math.inf:
            self._other_pace, self._pace_at_trial = pace * self._threads, pace
            self._left = self._patience * (self._other_pace - pace)
        self._left -= self._seconds
        least, most = sorted((pace, self._pace))  # one odd sample is a passing disturbance
        upset = least > self._pace_at_trial * _UPSET or most < self._pace_at_trial / _UPSET
        self._on_trial = self._left <= 0 or least > self._other_pace or upset
        self._pace = pace

    def _judge_trial(self, pace: float) -> None:
        self._other_pace = pace
        self._warm = self._on_trial = pace < _LONG_STEP and not self._warm
        if self._on_trial:
            return
        if pace < self._pace:
            self._together, self._patience = not self._together, 1
            self._pace, self._other_pace = pace, self._pace
        else:
            self._patience = min(4 * self._patience, _MOST_PATIENCE[self._together])
        self._pace_at_trial = self._pace
        self._left = self._patience * max(_TRIAL_SECONDS, self._other_pace - self._pace)

"""Decides, by timing real steps, whether a program's partitions run in parallel or in turn on one thread.

Threads lose when other processes take their cores, or when a short step's data must cross between cores that
share no cache. Both come and go. The results are the same either way.
"""

import math
from collections.abc import Callable
from time import perf_counter

from schuss.compiler.cpu.cost_model import CpuCostModel


class ThreadTuner:
    """Keeps to the faster mode, parallel or serial, and tries the other, with exponential back-off."""

    def __init__(self, threads: int, costs: CpuCostModel, cycles: float = math.inf) -> None:
        """A step of few `cycles` starts serial if it comes alone, since the workers may sleep in between."""
        self._threads, self._costs, self._is_short = threads, costs, cycles < costs.short_step_cycles
        self._parallel, self._on_trial, self._warm = True, False, False
        self._time = self._other_time = self._time_at_trial = math.inf  # seconds a step
        self._backoff = costs.max_serial_backoff
        self._left = 0.0  # seconds until the next trial
        self._seconds, self._steps = 0.0, 0  # of this sample

    def run(self, steps: int, run_steps: Callable[[int, bool], bool]) -> None:
        """`run_steps(count, parallel)` says whether to go on."""
        if self._time == math.inf and not self._steps:
            self._parallel = steps > 1 or not self._is_short
        while steps:
            seconds = self._costs.trial_seconds if self._on_trial else self._costs.sample_seconds
            count = 1 if steps == 1 else min(steps, self._steps_until(seconds))
            start = perf_counter()
            if not run_steps(count, self._parallel != self._on_trial):
                return
            self._seconds += perf_counter() - start
            self._steps += count
            steps -= count
            if self._seconds >= seconds:
                judge = self._judge_trial if self._on_trial else self._judge_sample
                judge(self._seconds / self._steps)
                self._seconds, self._steps = 0.0, 0

    def _steps_until(self, seconds: float) -> int:
        """How many more steps make the sample last so long."""
        expected = self._other_time if self._on_trial else self._time
        time = self._seconds / self._steps if self._steps else expected
        return max(1, math.ceil((seconds - self._seconds) / time))

    def _judge_sample(self, time: float) -> None:
        if self._other_time == math.inf:
            self._other_time = time * self._threads if self._parallel else time / self._threads
            self._time_at_trial = time
            self._left = self._backoff * (self._other_time - time)
        self._left -= self._seconds
        least, most = sorted((time, self._time))  # one odd sample is a passing disturbance
        stale = max(least / self._time_at_trial, self._time_at_trial / most) > self._costs.stale_ratio
        self._on_trial = self._left <= 0 or least > self._other_time or stale
        self._time = time

    def _judge_trial(self, time: float) -> None:
        self._other_time = time
        self._warm = self._on_trial = time < self._costs.long_run_seconds and not self._warm
        if self._on_trial:
            return
        if time < self._time:
            self._parallel, self._backoff = not self._parallel, 1
            self._time, self._other_time = time, self._time
        else:
            most = self._costs.max_parallel_backoff if self._parallel else self._costs.max_serial_backoff
            self._backoff = min(4 * self._backoff, most)
        self._time_at_trial = self._time
        self._left = self._backoff * max(self._costs.trial_seconds, self._other_time - self._time)

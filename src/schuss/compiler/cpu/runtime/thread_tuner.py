"""Decides, by timing real steps, how many threads share a program's partitions.

More threads lose when other processes take their cores, when two are hyperthreads of one core, or when a
short step's data must cross between cores that share no cache. Such things come and go. The results are the
same for any team.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from schuss.compiler.cpu.cost_model import CpuCostModel
from schuss.compiler.intmath import ceil_div


@dataclass
class _Rival:
    """A team that is tried now and then. Times are in seconds a step."""

    team: int
    time: float  # at its last trial, or a guess
    time_to_beat: float  # the current team's, then
    backoff: int
    due_in: float  # seconds


class ThreadTuner:
    """Keeps to the fastest team. With exponential back-off it tries half as many, twice as many, and all."""

    def __init__(self, threads: int, costs: CpuCostModel, cycles: float = math.inf) -> None:
        """A step of few `cycles` starts serial if it comes alone, since the workers may sleep in between."""
        self._teams = [ceil_div(threads, 1 << n) for n in range((threads - 1).bit_length() + 1)]
        self._costs, self._is_short = costs, cycles < costs.short_step_cycles
        self._team, self._time = threads, math.inf
        self._rivals: list[_Rival] = []
        self._on_trial: _Rival | None = None
        self._warm = False
        self._seconds, self._steps = 0.0, 0  # of this sample

    def run(self, steps: int, run_steps: Callable[[int, int], bool]) -> None:
        """`run_steps(count, team)` says whether to go on."""
        if self._time == math.inf and not self._steps and self._is_short and steps == 1:
            self._team = 1
        while steps:
            rival = self._on_trial
            seconds = self._costs.trial_seconds if rival else self._costs.sample_seconds
            count = 1 if steps == 1 else min(steps, self._steps_until(seconds))
            start = perf_counter()
            if not run_steps(count, rival.team if rival else self._team):
                return
            self._seconds += perf_counter() - start
            self._steps += count
            steps -= count
            if self._seconds >= seconds:
                if rival:
                    self._judge_trial(rival, self._seconds / self._steps)
                else:
                    self._judge_sample(self._seconds / self._steps)
                self._seconds, self._steps = 0.0, 0

    def _steps_until(self, seconds: float) -> int:
        """How many more steps make the sample last so long."""
        expected = max(self._time, self._on_trial.time if self._on_trial else 0)
        time = self._seconds / self._steps if self._steps else expected
        return max(1, math.ceil((seconds - self._seconds) / time))

    def _judge_sample(self, time: float) -> None:
        self._rivals = self._rivals or self._guess_rivals(time, self._costs.first_backoff)
        least, most = sorted((time, self._time))  # one odd sample is a passing disturbance
        for rival in self._rivals:
            rival.due_in -= self._seconds
            stale = max(least / rival.time_to_beat, rival.time_to_beat / most) > self._costs.stale_ratio
            if rival.due_in <= 0 or least > rival.time or stale:
                self._on_trial = rival
        self._time = time

    def _judge_trial(self, rival: _Rival, time: float) -> None:
        rival.time = time
        self._warm = time < self._costs.long_run_seconds and not self._warm
        if self._warm:
            return
        if time < self._time:
            beaten, beaten_time, self._team, self._time = self._team, self._time, rival.team, time
            others = [each for each in self._guess_rivals(time, 1) if each.team != beaten]
            rival = _Rival(beaten, beaten_time, time, 1, 0)
            self._rivals = [rival, *others]
        else:
            rival.backoff, rival.time_to_beat = min(4 * rival.backoff, self._costs.max_backoff), self._time
        rival.due_in = rival.backoff * max(self._costs.trial_seconds, rival.time - self._time)
        self._on_trial = None

    def _guess_rivals(self, time: float, backoff: int) -> list[_Rival]:
        place = self._teams.index(self._team)
        teams = sorted({self._teams[0], *self._teams[max(0, place - 1) : place + 2]} - {self._team})
        times = {team: time * self._team / team for team in teams}
        return [_Rival(team, own, time, backoff, backoff * (own - time)) for team, own in times.items()]

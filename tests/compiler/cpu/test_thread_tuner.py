"""The choice of a team of threads, on a simulated clock."""

import numpy as np
import pytest

from schuss.compiler.cpu.cost_model import CpuCostModel
from schuss.compiler.cpu.runtime import thread_tuner


@pytest.mark.parametrize("calls", [1, 2000])
def test_the_tuner_follows_whichever_mode_is_faster(calls, monkeypatch):
    tuner, clock = thread_tuner.ThreadTuner(2, CpuCostModel()), [0.0]
    monkeypatch.setattr(thread_tuner, "perf_counter", lambda: clock[0])

    def seconds_for(steps, times):
        def run_steps(count, team):
            clock[0] += count * times[team]
            return True

        start = clock[0]
        for _ in range(calls):
            tuner.run(steps // calls, run_steps)
        return clock[0] - start

    for times in ({2: 1e-4, 1: 2e-4}, {2: 3e-3, 1: 2e-4}, {2: 1e-4, 1: 2e-4}):
        assert seconds_for(200_000, times) < 1.05 * 200_000 * min(times.values())


@pytest.mark.parametrize(("cycles", "steps"), [(1e4, 1), (1e4, 5), (1e7, 1)])
def test_only_a_short_lone_step_starts_on_one_thread(cycles, steps, monkeypatch):
    tuner, clock, modes = thread_tuner.ThreadTuner(2, CpuCostModel(), cycles), [0.0], []
    monkeypatch.setattr(thread_tuner, "perf_counter", lambda: clock[0])

    def run_steps(count, team):
        clock[0] += count * (3e-5 if team > 1 else 5e-5)
        modes.extend([team > 1] * count)
        return True

    for _ in range(10_000 // steps):
        tuner.run(steps, run_steps)
    assert modes[0] == ((cycles, steps) != (1e4, 1))
    assert np.mean(modes) > 0.8  # which is faster here


def test_the_tuner_is_misled_neither_by_a_cold_start_nor_by_an_old_trial(monkeypatch):
    tuner, clock, modes = thread_tuner.ThreadTuner(2, CpuCostModel()), [0.0], [2]
    monkeypatch.setattr(thread_tuner, "perf_counter", lambda: clock[0])

    def mean_time(steps, times):
        def run_steps(count, team):
            clock[0] += count * times[team] + 8e-4 * (team != modes[-1])
            modes.append(team)
            return True

        start = clock[0]
        tuner.run(steps, run_steps)
        return (clock[0] - start) / steps

    mean_time(5000, {2: 50e-6, 1: 90e-6})  # other processes have the cores
    assert mean_time(20_000, {2: 24e-6, 1: 13e-6}) < 15e-6
    assert mean_time(200_000, {2: 10e-6, 1: 13e-6}) < 10.7e-6
    mean_time(1000, {2: 9e-3, 1: 1.5e-3})
    assert mean_time(20_000, {2: 0.8e-3, 1: 1.5e-3}) < 0.87e-3


@pytest.mark.parametrize("step", [1e-4, 0.05])
def test_the_tuner_finds_the_best_team_between_one_and_all(step, monkeypatch):
    tuner, clock = thread_tuner.ThreadTuner(16, CpuCostModel()), [0.0]
    monkeypatch.setattr(thread_tuner, "perf_counter", lambda: clock[0])

    for free_cores in (16, 4, 8, 1, 16):

        def run_steps(count, team, free_cores=free_cores):
            clock[0] += count * step * max(team / free_cores, free_cores / team)
            return True

        start = clock[0]
        tuner.run(20_000, run_steps)
        assert clock[0] - start < 1.15 * 20_000 * step

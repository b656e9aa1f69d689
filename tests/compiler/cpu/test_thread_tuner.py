"""The choice between parallel and serial runs, on a simulated clock."""

import pytest

from schuss.compiler.cpu.cost_model import CpuCostModel
from schuss.compiler.cpu.runtime import thread_tuner


@pytest.mark.parametrize("calls", [1, 2000])
def test_the_tuner_follows_whichever_mode_is_faster(calls, monkeypatch):
    tuner, clock = thread_tuner.ThreadTuner(2, CpuCostModel()), [0.0]
    monkeypatch.setattr(thread_tuner, "perf_counter", lambda: clock[0])

    def seconds_for(steps, times):
        def run_steps(count, parallel):
            clock[0] += count * times[parallel]
            return True

        start = clock[0]
        for _ in range(calls):
            tuner.run(steps // calls, run_steps)
        return clock[0] - start

    for times in ({True: 1e-4, False: 2e-4}, {True: 3e-3, False: 2e-4}, {True: 1e-4, False: 2e-4}):
        assert seconds_for(200_000, times) < 1.05 * 200_000 * min(times.values())


@pytest.mark.parametrize(("seconds", "stays_parallel"), [(2e-5, False), (2e-4, True)])
def test_short_steps_that_come_one_at_a_time_start_on_one_thread(seconds, stays_parallel, monkeypatch):
    tuner, modes = thread_tuner.ThreadTuner(2, CpuCostModel()), []
    monkeypatch.setattr(thread_tuner, "perf_counter", lambda: len(modes) * seconds)
    for _ in range(20):
        tuner.run(1, lambda _, parallel: modes.append(parallel) or True)
    assert modes == [True] + [stays_parallel] * 19


def test_the_tuner_is_misled_neither_by_a_cold_start_nor_by_an_old_trial(monkeypatch):
    tuner, clock, modes = thread_tuner.ThreadTuner(2, CpuCostModel()), [0.0], [True]
    monkeypatch.setattr(thread_tuner, "perf_counter", lambda: clock[0])

    def mean_time(steps, times):
        def run_steps(count, parallel):
            clock[0] += count * times[parallel] + 8e-4 * (parallel != modes[-1])
            modes.append(parallel)
            return True

        start = clock[0]
        tuner.run(steps, run_steps)
        return (clock[0] - start) / steps

    mean_time(5000, {True: 50e-6, False: 90e-6})  # other processes have the cores
    assert mean_time(20_000, {True: 24e-6, False: 13e-6}) < 15e-6
    assert mean_time(200_000, {True: 10e-6, False: 13e-6}) < 10.7e-6
    mean_time(1000, {True: 9e-3, False: 1.5e-3})
    assert mean_time(20_000, {True: 0.8e-3, False: 1.5e-3}) < 0.87e-3

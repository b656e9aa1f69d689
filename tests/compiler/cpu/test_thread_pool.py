"""Who runs which partition of a task."""

import threading
from contextlib import suppress

from schuss.compiler.cpu.runtime.thread_pool import ThreadPool


def test_each_partition_runs_once_within_the_team_and_the_first_on_the_caller(fork_join):
    for partitions, team in [(2, 2), (16, 5), (3, 6), (7, 2), (40, 3), (2, 6)] * 5:
        runs = []
        fork_join(
            lambda *numbers, runs=runs: runs.append((*numbers, threading.get_ident())), partitions, team
        )
        assert sorted(partition for partition, _, _ in runs) == list(range(partitions))
        assert max(thread for _, thread, _ in runs) < team
        assert (0, 0, threading.get_ident()) in runs


def test_a_slow_threads_other_partitions_are_stolen(fork_join):
    threads, others_done = {}, threading.Event()

    def task(partition, thread):
        threads[partition] = thread
        if len(threads) == 6:
            others_done.set()
        if partition == 0:
            others_done.wait(60)

    fork_join(task, partitions=6, team=2)
    assert threads == {0: 0} | dict.fromkeys(range(1, 6), 1)


def test_ctrl_c_as_a_worker_starts_never_starts_it_twice(monkeypatch):
    pool, started = ThreadPool(), []

    def spawn(number):
        started.append(number)
        raise KeyboardInterrupt

    monkeypatch.setattr(pool, "_spawn_worker", spawn)
    for _ in range(4):
        with suppress(KeyboardInterrupt):
            pool.team_of(4)
    assert started == [1, 2, 3]

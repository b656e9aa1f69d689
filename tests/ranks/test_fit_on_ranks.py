"""Real MPI ranks, started by the launcher that does not listen on the network."""

import os
import pickle
import runpy
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import schuss
from schuss.train.batching import Batching, from_shards

SCRIPT = Path(__file__).with_name("rank_jobs.py")
Job = runpy.run_path(str(SCRIPT))["Job"]

LIKE_ONE_PROCESS = {
    2: ["ignored_labels_and_a_transform", "a_summed_loss_and_accumulation", "lbfgs", "an_automatic_rate"],
    3: ["a_common_source", "shards", "sharded_sources"],
    4: [],
}


def launch(ranks, folder, *jobs):
    launcher = Path(sys.executable).with_name("mpiexec.gforker")
    command = [launcher, "-n", str(ranks), sys.executable, SCRIPT, folder, *jobs]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def finished(ranks, folder, *jobs):
    """Each rank's results, and what the job printed."""
    job = launch(ranks, folder, *jobs)
    assert job.returncode == 0, job.stderr
    return pickle.loads((folder / "results").read_bytes()), job.stdout + job.stderr


@cache
def alone(name, folder=None):
    return getattr(Job(folder), name)()


def assert_like_one_process(results, name, folder=None):
    for key, expected in alone(name, folder).items():
        np.testing.assert_allclose(results[0][name][key], expected, atol=1e-9, err_msg=f"{name}: {key}")
    for other in results[1:]:
        np.testing.assert_equal(other[name], results[0][name])


@pytest.mark.parametrize("ranks", LIKE_ONE_PROCESS)
def test_ranks_end_within_rounding_of_one_process(ranks, tmp_path):
    names = ["common_rows", *LIKE_ONE_PROCESS[ranks]]
    results, _ = finished(ranks, tmp_path, *names)
    for name in names:
        assert_like_one_process(results, name)
    assert len(results[0]["common_rows"]["loss"]) == 4


def test_a_killed_job_resumes_with_other_ranks(tmp_path):
    job = launch(2, tmp_path, "resumed_shards", "killed")
    assert "Killed" in job.stderr and not (tmp_path / "results").exists()
    saved = schuss.train.archive.read(tmp_path / "shards")["history"]["loss"].tolist()
    results, printed = finished(3, tmp_path, "resumed", "resumed_shards")
    assert_like_one_process(results, "resumed", tmp_path / "unbroken")
    assert printed.count("epoch 4/4") == 1
    assert results[0]["resumed_shards"]["loss"][:-1] == saved


def test_an_error_on_one_rank_ends_the_job_with_its_cause(tmp_path):
    for name in "raising", "raising_between_fits":
        job = launch(2, tmp_path, name)
        assert job.returncode != 0
        assert "ZeroDivisionError" in job.stderr


def test_an_error_on_every_rank_is_raised_on_each_and_they_go_on(tmp_path):
    results, _ = finished(2, tmp_path, "resumed", "refusals", "threads")
    expected = [
        "differ in their model: rank 0 has (0): Linear(4, 5, bias=False), and rank 1 has (0): Linear(4, 5)",
        "differ in their model, loss, transform",
        "pass sharded=True",
        "differ in their epochs",
        "IndexError",
        "CheckpointMismatchError",
        "DivergenceError",
    ]
    for result in results:
        for words, message in zip(expected, result["refusals"], strict=True):
            assert words in message
        within, afterwards = result["threads"]
        assert within <= afterwards == schuss.get_num_threads()
        assert within == 1 or 2 * within <= os.cpu_count()


def test_comm_is_checked():
    model, data = schuss.nn.Linear(1, 1), np.ones((2, 1))
    for options, error in ({"comm": "world"}, TypeError), ({"sharded": True}, ValueError):
        with pytest.raises(error, match="comm"):
            schuss.fit(model, data, data, loss=schuss.nn.MSELoss(), **options)


def test_shards_fill_every_batch_exactly_and_use_each_row_once():
    random = np.random.default_rng(0)
    for _ in range(300):
        shards = random.integers(1, 60, random.integers(2, 6)).tolist()
        batching = Batching.of(sum(shards), int(random.integers(2, 40)), least=2)
        sizes = np.zeros((len(shards), batching.total), int)
        for rank, rows in enumerate(shards):
            used = []
            for batches, start, stride, portion in from_shards(batching, rank, shards):
                assert portion.first == sizes[:rank, batches[0]].sum()
                sizes[rank, batches] = portion.own
                used += [start + k * stride + row for k in range(len(batches)) for row in range(portion.own)]
            assert used == list(range(rows))
            assert len(set(sizes[rank])) <= 3  # each is a program
        assert sizes.sum(0).tolist() == [batching.size] * batching.whole + [batching.last] * bool(
            batching.last
        )

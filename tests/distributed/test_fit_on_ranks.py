"""Real MPI ranks, started by the launcher that does not listen on the network."""

import os
import pickle
import platform
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import schuss
from schuss.train.checkpoint import format
from schuss.train.data.batch_plan import BatchPlan, from_shards

SCRIPT = Path(__file__).with_name("rank_jobs.py")
Job = runpy.run_path(str(SCRIPT))["Job"]


def launch(ranks, folder, *jobs, through=()):
    launcher = Path(sys.executable).with_name("mpiexec.gforker")
    command = [launcher, "-n", str(ranks), sys.executable, *through, SCRIPT, folder, *jobs]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def finished(ranks, folder, like_one_process, others=(), through=()):
    """Holds the first jobs against one process. Returns each rank's results, and what was printed."""
    job = launch(ranks, folder, *like_one_process, *others, through=through)
    assert job.returncode == 0, job.stderr
    results = pickle.loads((folder / "results").read_bytes())
    for name in like_one_process:
        for key, expected in getattr(Job(folder / "alone"), name)().items():
            np.testing.assert_allclose(results[0][name][key], expected, atol=1e-9, err_msg=f"{name}: {key}")
        for other in results[1:]:
            np.testing.assert_equal(other[name], results[0][name])
    return results, job.stdout + job.stderr


def test_two_ranks_train_as_one_process_and_raise_their_errors_together(tmp_path):
    jobs = ["ignored_labels_and_a_transform", "a_summed_loss_and_accumulation", "lbfgs", "an_automatic_rate"]
    results, _ = finished(2, tmp_path, ["common_rows", *jobs], ["resumed_shards", "refusals", "threads"])
    expected = [
        "rank 0 has a rate of 0, and rank 1 has a rate of 0.001",
        "sources gave different batches",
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
        assert within <= max(1, os.cpu_count() // 2) and afterwards == schuss.get_num_threads()


def test_three_ranks_train_as_one_process_and_resume_a_killed_job_of_two(tmp_path):
    killed = launch(2, tmp_path, "resumed_shards", "killed")
    assert "Killed" in killed.stderr and not (tmp_path / "results").exists()
    saved = {name: format.read(tmp_path / name)["history"]["loss"].tolist() for name in ("run", "shards")}
    jobs = ["resumed", "a_common_source", "shards", "sharded_sources"]
    results, printed = finished(3, tmp_path, jobs, ["resumed_shards"])
    assert 0 < len(saved["run"]) < 4 and printed.count("epoch 4/4") == 1
    assert results[0]["resumed_shards"]["loss"][:-1] == saved["shards"]


def test_four_ranks_train_as_one_process_and_stop_together(tmp_path):
    results, _ = finished(4, tmp_path, ["common_rows"])
    assert len(results[0]["common_rows"]["loss"]) == 4


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The simulated grid needs x86-64.")
def test_ranks_on_gpus_train_as_one_process_on_the_cpu_and_fail_together(tmp_path):
    through = [SCRIPT.parents[1] / "support" / "ranks_on_gpus.py"]
    jobs = os.environ.get("GPU_JOBS", "shards").split()
    (first, second), _ = finished(2, tmp_path, jobs, ["one_bad_index"], through)
    assert "another rank" in first["one_bad_index"] and "99" in second["one_bad_index"]


@pytest.mark.parametrize("name", ["raising", "raising_before_fit"])
def test_an_error_on_one_rank_ends_the_job_with_its_cause(name, tmp_path):
    job = launch(2, tmp_path, name)
    assert job.returncode != 0
    assert "ZeroDivisionError" in job.stderr


def test_comm_is_checked():
    model, data = schuss.nn.Linear(1, 1), np.ones((2, 1))
    for options, error in ({"comm": "world"}, TypeError), ({"sharded": True}, ValueError):
        with pytest.raises(error, match="comm"):
            schuss.fit(model, data, data, loss=schuss.nn.MSELoss(), **options)


def test_shards_fill_every_batch_exactly_and_use_each_row_once():
    random = np.random.default_rng(0)
    for _ in range(300):
        shards = random.integers(1, 60, random.integers(2, 6)).tolist()
        batching = BatchPlan.of(sum(shards), int(random.integers(2, 40)), least=2)
        sizes = np.zeros((len(shards), batching.total), int)
        for rank, rows in enumerate(shards):
            used = []
            for batches, start, stride, rank_slice in from_shards(batching, rank, shards):
                assert rank_slice.first == sizes[:rank, batches[0]].sum()
                sizes[rank, batches] = rank_slice.own
                used += [
                    start + k * stride + row for k in range(len(batches)) for row in range(rank_slice.own)
                ]
            assert used == list(range(rows))
            assert len(set(sizes[rank])) <= 3  # each is a program
        assert sizes.sum(0).tolist() == [batching.size] * batching.whole + [batching.last] * bool(
            batching.last
        )

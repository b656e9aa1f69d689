"""The examples and the benchmark run, at tiny sizes."""

import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


def run(script, *arguments):
    command = [sys.executable, ROOT / script, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_transformer_follows_pytorch(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog\n" * 30)
    sizes = "--steps", 60, "--context", 8, "--width", 16, "--layers", 1, "--sample", 20
    shown = run("examples/char_transformer.py", tmp_path / "text", *sizes, "--torch")
    ours, theirs = map(float, re.findall(r"validation loss (\S+)", shown))
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert ours < 0.75 * np.log(28)


def test_the_image_example_learns_from_files_in_its_format(tmp_path):
    labels = np.arange(256, dtype=np.uint8) % 10
    images = np.zeros((256, 28, 28), np.uint8)
    images[np.arange(256), labels] = 255
    for part in ("train", "t10k"):
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    assert "test accuracy 100.00%" in run("examples/fashion_mlp.py", "--data", tmp_path)


RATINGS = """
import numpy as np, pandas

def data(package, name):
    user, film = np.random.default_rng(0).integers(50, size=(2, 5000))
    return pandas.DataFrame({"userId": user, "movieId": 7 * film, "rating": 3.0 + (-1.0) ** (user + film)})
"""


def test_the_recommender_finds_tastes(tmp_path, monkeypatch):
    (tmp_path / "rdatasets.py").write_text(RATINGS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert float(re.search(r"s +test RMSE (\S+)", run("examples/recommender.py"))[1]) < 0.3


LOOPBACK_ONLY = """
import sys

def refuse_other_hosts(event, arguments):
    if event in ("socket.bind", "socket.connect") and isinstance(address := arguments[1], tuple):
        if address[0] not in ("127.0.0.1", "::1"):
            raise SystemExit(f"{event} to {address}")

sys.addaudithook(refuse_other_hosts)
"""


def test_a_search_runs_on_a_dask_cluster_that_stays_on_loopback(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(LOOPBACK_ONLY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    shown = run("examples/dask_search.py")
    assert int(re.search(r"2 workers ran (\d+) tasks", shown)[1]) > 1
    assert float(re.search(r"accuracy is (\S+)%", shown)[1]) > 92


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark sets the CPU affinity")
def test_the_benchmark_prints_a_lead():
    options = "--suite", "row", "--peers", "numpy:predict", "--rounds", 1
    shown = run("benchmarks/measure.py", *options, "mlp:5,7,3:1:10")
    assert re.search(r"\| Geometric mean [| ]+ \d+\.\d\dx", shown)

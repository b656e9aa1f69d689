import argparse
import collections
import io
import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import schuss
from schuss import files, nn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.pt"


def described(value):
    """Equal for two values that have the same types, order and numbers, in either library."""
    if hasattr(value, "tolist"):
        inside = str(value.dtype).removeprefix("torch."), value.tolist(), getattr(value, "requires_grad", 0)
    elif isinstance(value, dict | argparse.Namespace):
        inside = [described(pair) for pair in (value if isinstance(value, dict) else vars(value)).items()]
    else:
        inside = list(map(described, value)) if isinstance(value, list | tuple) else repr(value)
    return type(value).__name__, inside


def settings(lib):
    return {
        "z": collections.OrderedDict(b=lib.ones(2, requires_grad=True), a=lib.nn.Parameter(lib.zeros(1))),
        1: [lib.arange(3), (2, 0.1, None, True, float("inf"), "ü")],
        "1": [lib.tensor(0.5), lib.ones(2, 3).shape[:0] == (), b"\0\xff"],
        (0, "key"): {np.int64(4): np.float32(0.1), "array": np.arange(4, dtype=np.uint16)[::-2]},
        "args": argparse.Namespace(lr=0.1, layers=[2, 3], best=np.float64(0.25)),
        "counts": collections.Counter("aab"),
    }


def test_nested_values_come_back_as_they_were(path):
    saved = settings(schuss) | {
        "__metadata__": schuss.ones(1),
        "rest": [{1, 2}, Path("a/b"), collections.deque([1], 5), schuss.float64, schuss.ones(2).shape],
        "generators": (random.getstate(), np.random.get_state(), schuss.get_rng_state()),
    }
    schuss.save(saved, path)
    assert described(schuss.load(path, map_location="cpu", weights_only=True)) == described(saved)


@pytest.mark.parametrize(
    "value", [schuss.ones(2), np.eye(2), 3, None, [], {"b": schuss.ones(1), "a": schuss.ones(2)}]
)
def test_any_value_passes_through_an_open_file(value):
    buffer = io.BytesIO()
    schuss.save(value, buffer)
    buffer.seek(0)
    assert described(schuss.load(buffer, lambda storage, location: storage)) == described(value)


def test_training_resumes_from_a_checkpoint_bit_for_bit(path):
    def made(seed):
        schuss.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
        optimizer = schuss.optim.AdamW(model.parameters(), 0.1)
        return model, optimizer, schuss.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)

    def train(model, optimizer, schedule):
        for _ in range(3):
            optimizer.zero_grad()
            model(schuss.arange(15.0).reshape(5, 3).sin()).exp().sum().backward()
            optimizer.step()
            schedule.step()
        return described(model.state_dict())

    first, second = made(0), made(1)
    train(*first)
    schuss.save([part.state_dict() for part in first], path)
    for part, state in zip(second, schuss.load(path), strict=True):
        part.load_state_dict(state)
    assert train(*second) == train(*first)


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorchs_files_open(path, zipped):
    saved = settings(torch)
    torch.save(
        saved | {"half": torch.ones(1, dtype=torch.bfloat16)}, path, _use_new_zipfile_serialization=zipped
    )
    loaded = schuss.load(path)
    assert loaded.pop("half").dtype == schuss.float32 and isinstance(loaded["z"]["a"], nn.Parameter)
    assert described(loaded) == described(saved)


def test_no_code_in_a_pickle_runs(path):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("made")),)

    for value in (Folder(), torch.nn.Linear(1, 1)):
        torch.save(value, path)
        with pytest.raises(files.FileFormatError, match="state_dict"):
            schuss.load(path, weights_only=False)
    assert not path.with_name("made").exists()


def test_a_pickle_that_cannot_be_opened_says_why(path, monkeypatch):
    torch.save(torch.ones(99), path)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(files.FileFormatError, match="damaged"):
        schuss.load(path)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(files.FileFormatError, match="Install torch"):
        schuss.load(path)


@pytest.mark.parametrize("tree", [{"tensor": "absent"}, {"eval": "1"}, {"dict": 3}, {}])
def test_a_header_that_does_not_fit_is_damage(path, tree):
    safetensors.numpy.save_file({}, path, {"schuss": json.dumps({"version": 2, "metadata": 0, "tree": tree})})
    with pytest.raises(files.FileFormatError, match="damaged"):
        schuss.load(path)

import json
import os
import sys

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import schuss
from schuss import files, nn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def network(lib, classes=3):
    nn = lib.nn
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, classes))


def values(model):
    return {key: value.tolist() for key, value in model.state_dict().items()}


def test_any_strides_and_types_load_back_equal(path):
    grid = np.arange(24.0).reshape(4, 6)
    arrays = {"transposed": grid.T, "backward": grid[::-1, ::2], "repeated": np.broadcast_to(grid[0], (2, 6))}
    arrays |= {"swapped": grid.astype(">f4"), "scalar": np.array(3), "empty": grid[:0], "flags": grid > 5}
    schuss.save({**arrays, "tensor": schuss.tensor(grid).T}, path)
    loaded = schuss.load(path)
    for name, array in {**arrays, "tensor": grid.T}.items():
        assert (loaded[name].shape, loaded[name].tolist()) == (array.shape, array.tolist())
        assert loaded[name].dtype.name == array.dtype.name


def test_loaded_tensors_are_writable_and_apart_from_the_file(path):
    schuss.save({"x": schuss.ones(3)}, path)
    assert schuss.load(path)["x"].add_(1).tolist() == [2, 2, 2]
    assert schuss.load(path)["x"].tolist() == [1, 1, 1]


def test_metadata_is_one_json_value(path):
    schuss.save({}, path, metadata={"classes": ["a", "ü"]})
    assert files.load_metadata(path) == {"classes": ["a", "ü"]}
    safetensors.numpy.save_file({}, path, {"format": "pt"})
    assert files.load_metadata(path) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_files_pass_to_and_from_pytorch(path, dtype):
    peer, model, x = network(torch), network(schuss), torch.randn(5, 1, 4, 4)
    peer(x)
    safetensors.torch.save_file(peer.to(dtype).state_dict(), path)
    assert str(model.load_state_dict(schuss.load(path))) == "All keys matched."
    expected = peer.float().eval()(x).detach().numpy()
    np.testing.assert_allclose(model.eval()(schuss.tensor(x.numpy())).detach().numpy(), expected, atol=1e-5)
    schuss.save(model.state_dict(), path)
    fresh = network(torch)
    fresh.load_state_dict(safetensors.torch.load_file(path))
    assert values(fresh) == values(peer)


def test_a_partial_load_reports_what_it_skipped_and_a_strict_one_changes_nothing():
    state, model = network(schuss, classes=5).state_dict(), network(schuss)
    state["extra"] = state.pop("0.bias")
    del state["1.num_batches_tracked"]
    before = values(model)
    with pytest.raises(RuntimeError, match=r"(?s)'0\.bias'.*'extra'.*'3\.weight' is \(5, 8\).*\(3, 8\)"):
        model.load_state_dict(state)
    assert values(model) == before
    missing, unexpected = report = model.load_state_dict(state, strict=False)
    assert (missing, unexpected) == (["0.bias"], ["extra"])
    assert report.mismatched_keys == {"3.weight": ((5, 8), (3, 8)), "3.bias": ((5,), (3,))}
    assert values(model) == {**before, "0.weight": state["0.weight"].tolist()}


def test_tied_weights_save_and_need_one_key(path):
    def tied():
        model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4, bias=False))
        model[1].weight = model[0].weight
        return model

    model, other = tied(), tied()
    schuss.save(model.state_dict(), path)
    other.load_state_dict({"1.weight": schuss.load(path)["0.weight"]})
    assert values(other) == values(model) and other[0].weight is other[1].weight


def test_loading_copies_in_place_even_from_the_models_own_tensors():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    first, second = model.state_dict().values()
    before = [first.tolist(), second.tolist()]
    model.load_state_dict({"0.weight": second, "1.weight": first})
    assert [second.tolist(), first.tolist()] == before


@pytest.mark.parametrize("read", [schuss.load, files.load_metadata])
def test_a_bad_file_says_what_is_wrong_with_it(path, read):
    def refused(message):
        with pytest.raises(files.FileFormatError, match=message):
            read(path)

    schuss.save({"x": schuss.ones(100)}, path)
    whole = path.read_bytes()
    for length in (0, 3, 8, 20, len(whole) - 1):
        path.write_bytes(whole[:length])
        refused("truncated")
    path.write_text("a,b\n1,2\n3,4\n")
    refused("not a safetensors file")
    safetensors.numpy.save_file({}, path, {"schuss": json.dumps({"version": 3})})
    refused("newer")
    safetensors.numpy.save_file({}, path, {"schuss": "["})
    refused("damaged")
    safetensors.torch.save_file({"z": torch.zeros(1, dtype=torch.complex64)}, path)
    with pytest.raises(files.FileFormatError, match="'z'"):
        schuss.load(path)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path):
    schuss.save({"x": schuss.ones(1)}, path)
    with pytest.raises(TypeError, match="state_dict"):
        schuss.save(nn.Linear(1, 1), path)
    with pytest.raises(TypeError, match=r"'parts/0'.*AdamW.*load_state_dict"):
        schuss.save({"parts": [schuss.optim.AdamW(nn.Linear(1, 1).parameters())]}, path)
    with pytest.raises(TypeError, match=r"'names'.*tolist"):
        schuss.save({"names": np.array(["a"])}, path)
    with pytest.raises(KeyboardInterrupt), files.atomic_write(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert schuss.load(path)["x"].item() == 1 and list(path.parent.iterdir()) == [path]
    with pytest.raises(FileNotFoundError, match="folder"):
        schuss.save({}, path.parent / "absent" / "model")


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions and links")
def test_permissions_are_ordinary_and_links_survive(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("link")
    ordinary.touch()
    schuss.save({}, path)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o600)
    link.symlink_to(path)
    schuss.save({"x": schuss.ones(1)}, os.fspath(link))
    assert link.is_symlink() and "x" in schuss.load(path) and path.stat().st_mode & 0o777 == 0o600

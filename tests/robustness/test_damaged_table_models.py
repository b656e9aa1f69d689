"""A damaged table model is refused with a message, quickly, and never predicts."""

import copy
import tracemalloc
from pathlib import Path

import pytest

from schuss import files
from schuss.tabular import TabularClassifier

SAMPLES = Path(__file__).parent / "samples"
FIRST, SECOND = (SAMPLES / f"table-model-{version}.safetensors" for version in (1, 2))


def load(contents, folder):
    (folder / "model").write_bytes(contents)
    return TabularClassifier.load(folder / "model")


@pytest.mark.parametrize("sample", [FIRST, SECOND], ids=["version 1", "version 2"])
def test_a_second_half_of_zeros(sample, tmp_path):
    whole = sample.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    with pytest.raises(files.FileFormatError, match="is damaged"):
        load(whole[: (header + len(whole)) // 2].ljust(len(whole), b"\0"), tmp_path)


def test_the_checksum_covers_weights_and_header(tmp_path):
    whole = SECOND.read_bytes()
    one_bit = whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:]
    for damaged in one_bit, whole.replace(b"big", b"bag"):
        with pytest.raises(files.FileFormatError, match="checksum"):
            load(damaged, tmp_path)


@pytest.mark.parametrize(
    "change", [{"hidden": [7000] * 3}, {"folds": 10**9}, {"pieces": 10**8}, {"steps": 10**8}]
)
def test_a_header_cannot_ask_for_more_memory_than_the_weights_take(change, tmp_path):
    metadata = files.load_metadata(FIRST)
    metadata["design"] |= change
    files.save(files.load(FIRST), tmp_path / "model", metadata)
    tracemalloc.start()
    try:
        with pytest.raises(files.FileFormatError, match="weights are missing"):
            TabularClassifier.load(tmp_path / "model")
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def places(value, path=()):
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, child in children:
        yield (*path, key)
        yield from places(child, (*path, key))


@pytest.mark.parametrize("wrong", [[[]], {"a": {}}, float("nan")], ids=repr)
def test_a_value_of_the_wrong_type_is_refused_wherever_it_stands(wrong, tmp_path):
    whole, weights = files.load_metadata(FIRST), files.load(FIRST)
    for *parents, key in (path for path in places(whole) if path[0] != "settings"):
        part = metadata = copy.deepcopy(whole)
        for parent in parents:
            part = part[parent]
        part[key] = wrong
        files.save(weights, tmp_path / "model", metadata)
        with pytest.raises(files.FileFormatError):
            TabularClassifier.load(tmp_path / "model")

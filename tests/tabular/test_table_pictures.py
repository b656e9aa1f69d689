"""Finding and decoding pictures. The command's tests train on them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from schuss.tabular import TableError, read_table
from schuss.tabular.pictures import decoding, paths, weights
from schuss.tabular.sources import folders

GREYS = np.uint8(np.add.outer(np.arange(16) * 3, np.arange(16) * 13))


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    return Image.fromarray(np.rot90(GREYS)), {"exif": exif}


def in_palette():
    picture = Image.fromarray(255 - GREYS)
    picture.putpalette([255 - index for index in range(256) for _ in "rgb"])
    return picture, {}


def on_glass():
    """Black ink that lets white paper through."""
    return Image.fromarray(np.dstack([0 * GREYS, 255 - GREYS])), {}


FORMS = {
    "grey.bmp": (Image.fromarray(GREYS), {}),
    "palette.gif": in_palette(),
    "cmyk.tif": (Image.fromarray(GREYS).convert("CMYK"), {}),
    "16 bits.png": (Image.fromarray(GREYS.astype(np.uint16) * 257), {}),
    "12 bits.tif": (Image.fromarray(GREYS.astype(np.uint16) * 16), {}),
    "floats.tif": (Image.fromarray(GREYS / np.float32(255)), {}),
    "a png.jpg": (Image.fromarray(GREYS), {"format": "PNG"}),
    "turned.png": turned(),
    "turned.tif": turned(),
    "alpha.png": on_glass(),
    "white ink.png": (Image.fromarray(np.dstack([0 * GREYS + 255, GREYS])), {}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_pixels(name, tmp_path):
    picture, options = FORMS[name]
    picture.save(file := tmp_path / name, **options)
    square = decoding.square(file, 16, decoding.look_of([file]).levels)
    np.testing.assert_allclose(square, np.dstack([GREYS] * 3).astype(int), atol=1)


@pytest.mark.parametrize("side", [9000, 100_000])
def test_a_huge_picture_is_refused_by_its_header(side, tmp_path):
    Image.fromarray(GREYS).save(file := tmp_path / "huge.png")
    whole = file.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + whole[24:29]
    file.write_bytes(whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:])
    with pytest.raises(TableError, match=r"huge\.png is too large"):
        decoding.square(file, 16, None)


def touched(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    ("names", "classes", "test_folder"),
    [
        ("a/1.JPG a/Thumbs.db a/._1.JPG .git/2.png __MACOSX/a/1.jpg b/May/1.png loose.png", "a b", None),
        ("pets/images/a/1.png pets/images/b/1.png pets/notes.txt", "a b", None),
        ("car/1.png train/old/1.png van/1.png", "car train van", None),
        ("test/1.png test/2.png train/a/1.png train/b/1.png", "a b", None),
        ("test/unknown/1.png train/a/1.png train/b/1.png", "a b", None),
        ("Test/a/1.png Train/a/1.png Train/b/1.png Val/b/1.png", "a a b b", "Test"),
        ("d/seg_train/seg_train/a/1.png d/seg_train/seg_train/b/1.png d/val/b/1.png", "a b b", "d/val"),
    ],
)
def test_classes_are_found_in_folders_as_they_come(names, classes, test_folder, tmp_path):
    found = folders.read_classes(touched(tmp_path, names.split()))
    assert (found.table["class"].written().tolist(), found.test_folder) == (classes.split(), test_folder)
    assert found.is_test.sum() == bool(test_folder)


def test_a_columns_paths_start_from_one_folder(tmp_path, monkeypatch):
    touched(tmp_path, ["data/in/a.png", "data/in/b.png", "in/a.png", "in/c.png"])
    monkeypatch.chdir(tmp_path)
    for cells, home in [(["in\\a.png", "in/b.png"], tmp_path / "data"), (["in/a.png", "in/c.png"], tmp_path)]:
        (table := tmp_path / "data" / "table.csv").write_text("\n".join(["photo", *cells, "NA"]))
        expected = [home / cell.replace("\\", "/") for cell in cells]
        assert paths.files_of(read_table(table, ["photo"])["photo"], [*cells, "NA"]) == [*expected, None]


def test_a_download_is_announced_and_its_failure_explained(monkeypatch, capsys):
    def offline(*_):
        assert "Downloading" in capsys.readouterr().err
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(TableError, match=r"failed \(ConnectionError\).*--picture-weights"):
        weights.pretrained(None)

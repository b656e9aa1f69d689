"""Pictures, from a folder or a table to predictions."""

import csv
import io
import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from pictures import COLOURS, draw, random_weights

from schuss.tabular import TableError, TabularClassifier, TabularRegressor

pytestmark = pytest.mark.usefixtures("narrow_networks")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return random_weights(tmp_path_factory.mktemp("weights"))


def test_a_folder_is_learned_and_its_model_stands_alone(run, weights, tmp_path):
    for seed in range(40):
        colour = [*COLOURS][seed % 2]
        draw(tmp_path / "data" / ("test" if seed < 10 else "train") / colour / f"{seed}.png", colour, seed)
    draw(tmp_path / "data/test/red/&wrong'.png", "blue", 40)
    shutil.copy("data/test/red/0.png", "data/train/red/leak.png")
    (tmp_path / "data/train/red/cut.png").write_bytes((tmp_path / "data/test/red/0.png").read_bytes()[:200])
    shutil.copytree(weights, "weights")
    trained = run(
        "train", "data", "--picture-weights", "weights", "--out", "model", "--report", "page", "--json"
    )
    shutil.rmtree("weights")
    result = json.loads(trained.out)
    assert (result["split"], result["score"]["accuracy"]) == ("given", pytest.approx(10 / 11))
    assert result["rows"] == {"read": 43, "training": 30, "held_out": 11}
    assert all(name in " ".join(result["notes"]) for name in ("cut.png is damaged", "leak.png"))
    page = (tmp_path / "page").read_text("utf-8")
    assert page.count("data:image/jpeg") == 1 and "red/&amp;wrong&#39;.png" in page

    predicted = run("predict", "model", "data/train")
    rows = list(csv.DictReader(io.StringIO(predicted.out)))
    assert len(rows) == 31 and all(row["file"].startswith(f"{row['prediction']}/") for row in rows)
    assert "cut.png is damaged" in predicted.err
    assert run("predict", "model", "data/test/blue/1.png").predictions == ["blue"]
    assert json.loads(run("evaluate", "model", "data/test", "--json").out)["score"] == result["score"]
    assert "pictures" in run("export", "model").err
    with pytest.raises(TableError, match=r"gone\.png, on row 0, is missing"):
        TabularClassifier.load("model").predict(pd.DataFrame({"file": ["gone.png"]}))


def test_pictures_join_the_other_columns(weights, tmp_path):
    colours, sizes = np.resize([*COLOURS], 120), np.random.default_rng(0).random(120)
    files = [draw(tmp_path / f"{row}.png", colour, row) for row, colour in enumerate(colours)]
    X, y = (
        pd.DataFrame({"photo": [None, files[3], *files[2:]], "size": sizes}),
        (colours == "red") + 3 * sizes,
    )
    model = TabularRegressor(picture_weights=weights, folds=2, max_epochs=20, random_state=0).fit(
        X[:90], y[:90]
    )
    photo = model.columns_[0]
    assert (photo.kind, photo.gaps, "1 duplicate" in photo.details) == ("image", 1, True)
    predictions = model.predict(X[90:])
    assert abs(predictions - y[90:]).mean() < 0.2  # either column alone leaves 0.5
    model.save(tmp_path / "model")
    assert np.array_equal(TabularRegressor.load(tmp_path / "model").predict(X[95:96]), predictions[5:6])
    assert np.array_equal(pickle.loads(pickle.dumps(model)).predict(X[90:]), predictions)

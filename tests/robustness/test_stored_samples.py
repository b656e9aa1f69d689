"""Files of every format version keep loading. Never rewrite a sample: a new version adds one."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import schuss
from schuss import files, nn, optim
from schuss.files import weights
from schuss.nn import functional as F
from schuss.tabular import TabularClassifier
from schuss.tabular import model as table_model
from schuss.train import CheckpointMismatchError
from schuss.train.checkpoint import format
from schuss.utils import data

SAMPLES = Path(__file__).parent / "samples"


def sample_run(epochs, checkpoint=None):
    """The checkpoint samples are this run after three epochs."""
    x = (np.arange(120).reshape(40, 3) * 7 % 11 / 4).astype(np.float32)
    y = (x[:, 0] > x[:, 1]).astype(np.int64)
    schuss.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 2))
    optimizer = optim.Adam(model.parameters(), 0.1)
    options = {"validation": (x, y), "patience": 5, "batch_size": 8, "average": 0.5, "progress": False}
    options |= {"optimizer": optimizer, "schedule": optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}
    history = schuss.fit(model, x, y, loss=F.cross_entropy, epochs=epochs, checkpoint=checkpoint, **options)
    return history, model[0].weight.detach().numpy()


def transposed_run(epochs, padding, checkpoint, dilation=1):
    model = nn.ConvTranspose1d(1, 1, 3, 2, padding, output_padding=[1], dilation=dilation)
    x, y = np.ones((2, 1, 2), np.float32), np.ones((2, 1, 2 + 2 * dilation), np.float32)
    options = {"optimizer": optim.SGD(model.parameters(), 0.1), "checkpoint": checkpoint, "progress": False}
    return schuss.fit(model, x, y, loss=F.mse_loss, epochs=epochs, **options)


def sample_objects():
    """The pickled sample holds these, as the first release made them."""
    schuss.manual_seed(0)
    layer = nn.TransformerEncoderLayer(2, 1, 2, dropout=0.0)
    optimizer = optim.SGD(layer.parameters(), 0.1)
    decay, plateau = optim.lr_scheduler.StepLR(optimizer, 2), optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    decay.step()
    return layer, optimizer, decay, plateau, data.DataLoader(list(range(7)), 2, True, drop_last=True)


@pytest.mark.parametrize("version", range(1, weights.FORMAT_VERSION + 1))
def test_weights(version):
    path = SAMPLES / f"weights-{version}.safetensors"
    contents = schuss.load(path)
    assert version == 1 or contents.pop("rest") == {0: (None, 0.5), "names": ["a"]}
    loaded = {name: (each.dtype, each.tolist()) for name, each in contents.items()}
    assert loaded == {"weight": (np.float32, [[0.5, -2.0]]), "count": (np.int64, 7)}
    assert files.load_metadata(path) == {"classes": ["a", "ü"]}


@pytest.mark.parametrize("version", range(1, format.FORMAT_VERSION + 1))
def test_checkpoints(version, tmp_path):
    path = shutil.copy(SAMPLES / f"checkpoint-{version}.safetensors", tmp_path)
    assert len(sample_run(0, path)[0].loss) == 3
    (history, weight), (unbroken, expected) = sample_run(6, path), sample_run(6)
    # The sample may come from another processor, so the last bits can differ.
    np.testing.assert_allclose(history.val_loss, unbroken.val_loss, rtol=1e-4)
    np.testing.assert_allclose(weight, expected, rtol=1e-4)


@pytest.mark.parametrize("version", range(1, table_model.FORMAT_VERSION + 1))
def test_table_models(version):
    """The sample has learned that a row is "big" if its size is above 50, whatever its colour."""
    classifier = TabularClassifier.load(SAMPLES / f"table-model-{version}.safetensors")
    rows = pd.DataFrame({"size": [5, 95, 10], "colour": ["red", "red", "blue"]})
    assert classifier.predict(rows).tolist() == ["small", "big", "small"]


def test_a_checkpoint_whose_text_lacks_the_paddings_that_were_lists(tmp_path):
    path = shutil.copy(SAMPLES / "checkpoint-1-transposed.safetensors", tmp_path)
    with pytest.raises(CheckpointMismatchError, match="dilation"):
        transposed_run(0, [1], path, dilation=2)
    assert len(transposed_run(0, [1], path).loss) == 1


def test_pickled_layers_schedules_and_loaders():
    def used(layer, optimizer, decay, plateau, loader):
        schuss.manual_seed(1)
        decay.step()
        plateau.step(1.0)
        output = layer(schuss.randn(3, 2)).flatten().tolist()
        return [*output, optimizer.param_groups[0]["lr"], *schuss.cat(list(loader)).tolist()]

    stored = pickle.loads((SAMPLES / "objects-1.pickle").read_bytes())
    np.testing.assert_allclose(used(*stored), used(*sample_objects()), rtol=1e-4)

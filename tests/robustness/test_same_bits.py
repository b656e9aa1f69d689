"""A seed fixes every bit, whatever the threads do."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import schuss
from schuss import core, nn
from schuss.compiler.cpu.runtime import loader, settings, thread_tuner

MODELS = {
    "MLP": ((96,), lambda: [nn.Linear(96, 200), nn.ReLU(), nn.Dropout(0.2), nn.Linear(200, 3)]),
    "convolution": (
        (3, 12, 12),
        lambda: [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(400, 3)],
    ),
    "attention": (
        (8, 16),
        lambda: [nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Flatten(), nn.Linear(128, 3)],
    ),
}


@pytest.fixture
def trained(train, bits):
    def run(name, seed):
        (shape, layers), rng = MODELS[name], np.random.default_rng(0)
        with core.random.using(schuss.Generator(seed)):
            model = nn.Sequential(*layers())
        x, y = rng.standard_normal((256, *shape), np.float32), rng.integers(3, size=256)
        return train(model, x, y, epochs=3, batch_size=128, seed=seed).loss, bits(model)

    return run


@pytest.fixture
def eager_switching():
    """Python changes threads far more often than usual, so that a race shows."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("name", MODELS)
def test_the_thread_count_changes_no_bit(name, trained, monkeypatch):
    monkeypatch.setattr(thread_tuner.ThreadTuner, "run", lambda self, steps, run_steps: run_steps(steps, 3))
    results = []
    for count in (1, 16):
        monkeypatch.setattr(settings, "_threads", count)
        results.append(trained(name, 0))
    assert next(reversed(loader._loaded.values())).executable.threads > 1
    assert results[0] == results[1]


def test_python_threads_train_at_once_as_in_turn(trained, monkeypatch, eager_switching):
    monkeypatch.setattr(settings, "_threads", 3)
    jobs = ["MLP", "convolution", "MLP", "MLP"], [0, 1, 2, 0]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(trained, *jobs))
    assert results == list(map(trained, *jobs))
    assert results[0] != results[2]


def test_a_thread_that_predicts_does_not_end_anothers_evaluation_mode(problem, network):
    class Slow(nn.Module):
        def forward(self, x):
            time.sleep(0.1)
            return x

    def predict_after(seconds):
        time.sleep(seconds)
        return schuss.predict(model, problem[0])

    model = nn.Sequential(Slow(), network())
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(predict_after, [0, 0.05]))
    np.testing.assert_array_equal(results, [schuss.predict(network(), problem[0])] * 2)
    assert all(module.training for module in model.modules())


def test_another_threads_random_numbers_are_not_blamed_on_the_model(problem, network, train, monkeypatch):
    def load_while_another_draws(*arguments, load=loader.load):
        (thread := threading.Thread(target=np.random.rand)).start()
        thread.join()
        return load(*arguments)

    monkeypatch.setattr(loader, "load", load_while_another_draws)
    assert len(train(network(), *problem, epochs=1).loss) == 1

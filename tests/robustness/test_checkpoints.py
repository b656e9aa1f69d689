"""A run that is cut off and resumed ends as an unbroken one does."""

import errno
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import schuss
from schuss import files, nn, optim
from schuss.compiler.cpu.runtime import loader
from schuss.ir.lru import LruCache
from schuss.nn import functional as F
from schuss.optim import lr_scheduler
from schuss.train import CheckpointMismatchError
from schuss.train.checkpoint import checkpointer, file, format
from schuss.train.step import train_step


class Crash(BaseException):
    pass


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "run.safetensors"


@pytest.fixture
def every_epoch(monkeypatch):
    monkeypatch.setattr(file, "_WRITING_FRACTION", math.inf)


@pytest.fixture
def resumes(problem, network, train, bits, path, monkeypatch, every_epoch):
    """Holds a run that crashes after every write against an unbroken one. `options` makes fit's arguments."""

    def run(options, seed, **more):
        model = network(seed)
        history = train(model, *problem, **{"epochs": 6, **options(model), **more})
        return bits(model), vars(history), schuss.rand(3).tolist()

    def write_and_crash(*arguments, write=format.write):
        write(*arguments)
        raise Crash

    def check(options):
        expected = run(options, 0)
        epochs = len(expected[1]["loss"])
        with monkeypatch.context() as patch:
            patch.setattr(format, "write", write_and_crash)
            for seed in range(epochs):  # later starts have other weights and another random state
                with pytest.raises(Crash):
                    run(options, seed, checkpoint=path)
        written = path.stat().st_ino
        assert run(options, 99, checkpoint=path) == expected
        assert path.stat().st_ino == written
        return SimpleNamespace(**expected[1])

    return check


def with_schedule(kind, **settings):
    def options(model):
        optimizer = optim.AdamW(model.parameters(), 0.3)
        return {"optimizer": optimizer, "schedule": kind(optimizer, **settings)}

    return options


def with_noise(model):
    generator = schuss.Generator(5)
    return {"transform": lambda x: x + schuss.rand_like(x, generator=generator)}


RUNS = {
    "defaults": lambda model: {},
    "epoch schedule": with_schedule(lr_scheduler.StepLR, step_size=2),
    "plateau": with_schedule(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.1),
    "average": lambda model: {"average": 0.9, "schedule": "one_cycle", "metrics": "accuracy"},
    "auto": lambda model: {"optimizer": optim.SGD(model.parameters(), "auto")},
    "auto, full batch": lambda model: {
        "optimizer": optim.SGD(model.parameters(), "auto"),
        "batch_size": None,
    },
    "LBFGS": lambda model: {"optimizer": optim.LBFGS(model.parameters(), max_iter=2)},
    "own generator": with_noise,
}


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_has_the_same_bits(name, resumes):
    assert len(resumes(RUNS[name]).loss) == 6


def test_the_best_weights_and_the_wait_for_better_are_kept(resumes):
    def options(model):
        optimizer = optim.AdamW(model.parameters(), 0.3)
        return {"optimizer": optimizer, "validation": 0.2, "patience": 3, "epochs": 50}

    assert resumes(options).stop_reason == "patience"


def test_an_automatic_rate_goes_back_to_the_same_weights_after_a_blow_up(resumes, monkeypatch):
    epoch = train_step.TrainSteps.epoch

    def blowing_up(self, *arguments):
        began, loss = self._schedule.last_epoch, epoch(self, *arguments)
        if began == 40 and not vars(self).get("blown"):
            self.blown, loss = True, 1e9
        return loss

    monkeypatch.setattr(train_step.TrainSteps, "epoch", blowing_up)
    assert max(resumes(RUNS["auto"]).loss) < 10


def test_what_callbacks_change_is_kept(resumes):
    def options(model):
        optimizer, scale = optim.AdamW(model.parameters()), schuss.ones(())

        def callback(history):
            optimizer.param_groups[0]["lr"] *= 0.9
            scale.fill_(1 / len(history.loss))
            if len(history.loss) == 2:
                model[:2].requires_grad_(False)

        return {"optimizer": optimizer, "callbacks": callback, "transform": lambda x: x * scale}

    assert resumes(options).lr[-1] == pytest.approx(1e-3 * 0.9**5)


def add_group(run):
    known = set(run.optimizer.parameters())
    if rest := [weight for weight in run.model.parameters() if weight not in known]:
        run.optimizer.add_param_group({"params": rest, "lr": 0.02, "momentum": 0})


def insert_layer(run):
    run.model.insert(1, nn.Linear(8, 8))
    add_group(run)


ACTIONS = [
    add_group,
    insert_layer,
    lambda run: run.model[0].requires_grad_(False),
    lambda run: run.model[-1].weight.requires_grad_(False),
    lambda run: run.model.requires_grad_(),
    lambda run: run.model[-3].eval(),
    lambda run: run.model.__setitem__(-2, nn.Sequential(nn.Tanh(), nn.Dropout(0.2))),
    lambda run: setattr(run.model[-2], "p", 0.4),
    lambda run: setattr(run.model[-3], "momentum", None),
    lambda run: run.model[-1].reset_parameters(),
    lambda run: setattr(run.loss, "label_smoothing", 0.2),
    lambda run: run.optimizer.state.clear(),
    lambda run: run.optimizer.param_groups[0].update(nesterov=True, weight_decay=0.1),
    lambda run: run.optimizer.param_groups[-1].update(lr=run.optimizer.param_groups[-1]["lr"] / 2),
    lambda run: setattr(run.schedule, "gamma", 0.5),
    lambda run: run.schedule.step(),
    lambda run: setattr(run.average, "decay", 0.5),
]


@pytest.mark.parametrize("seed", range(3))
def test_a_run_resumes_with_the_same_bits_whatever_its_callbacks_do(seed, resumes, monkeypatch):
    """Each action comes once in every three seeds."""
    order = np.random.default_rng(seed // 3).permutation(len(ACTIONS))
    script = np.array_split(order[seed % 3 :: 3], 2 + seed // 3 % 3)

    def options(model):
        if seed % 3 == 1:  # as in a new process
            monkeypatch.setattr(loader, "_loaded", LruCache(256))
        optimizer = optim.SGD(model[1:].parameters(), 0.1, momentum=0.9)
        run = SimpleNamespace(optimizer=optimizer, loss=nn.CrossEntropyLoss())
        run.schedule = lr_scheduler.StepLR(optimizer, 1, 0.9)
        run.average = optim.WeightAverage(model.parameters(), 0.9)
        arguments = vars(run).copy()
        run.model = model

        def callback(history):
            for action in dict(enumerate(script, 1)).get(len(history.loss), ()):
                ACTIONS[action](run)

        return {**arguments, "callbacks": callback, "epochs": len(script) + seed % 3}

    resumes(options)


def test_callbacks_that_stopped_a_run_do_not_act_twice(problem, network, train, bits, path):
    def run(stop, **options):
        model = network()
        optimizer = optim.SGD(model[1:].parameters(), 0.1, momentum=0.9)

        def callback(history):
            optimizer.param_groups[0]["lr"] /= 2
            model[0].bias.requires_grad_(not model[0].bias.requires_grad)
            if len(history.loss) == 2:
                model.insert(1, nn.Linear(8, 8))
                optimizer.add_param_group({"params": model[:2].parameters()})
            return len(history.loss) == stop

        history = train(model, *problem, optimizer=optimizer, callbacks=callback, epochs=3, **options)
        return bits(model), history

    assert run(2, checkpoint=path) == run(2, checkpoint=path)
    assert run(None, checkpoint=path) == run(None)


def test_a_change_that_no_file_can_hold_must_be_made_again(problem, network, train, bits, path, every_epoch):
    def run(due, crash=None, **options):
        def callback(history):
            if due(len(history.loss)) and not model[0]._hooks:
                model[0].register_forward_hook(lambda module, args, output: output * 2)
            if len(history.loss) == crash:
                raise Crash

        train(model := network(), *problem, callbacks=callback, epochs=4, **options)
        return bits(model)

    with pytest.raises(Crash):
        run(lambda epoch: epoch == 1, crash=2, checkpoint=path)
    with pytest.raises(CheckpointMismatchError, match=r"model\.0\._hooks"):
        run(lambda epoch: epoch == 1, checkpoint=path)
    assert run(lambda epoch: epoch >= 1, checkpoint=path) == run(lambda epoch: epoch == 1)


def test_an_edited_function_is_noticed_under_its_old_name(problem, network, train, path):
    def run(transform, **options):
        train(network(), *problem, epochs=0, transform=transform, checkpoint=path, **options)

    train(network(), *problem, epochs=1, transform=lambda x: x * 2, checkpoint=path)
    run(lambda images: images * 2)
    for edited, options in (lambda x: x * 3, {}), (lambda x: x + 2, {"callbacks": print}):
        with pytest.raises(CheckpointMismatchError, match="computed something else"):
            run(edited, **options)


def test_a_finished_run_does_nothing_more_unless_it_is_given_more(problem, network, train, bits, path):
    whole, model, calls = network(), network(), []
    expected = train(whole, *problem, epochs=6, seed=0)
    for _ in range(2):
        history = train(model, *problem, seed=0, checkpoint=path, callbacks=lambda h: len(h.loss) >= 2)
        assert (history.loss, history.stop_reason) == (expected.loss[:2], "callback")
    for epochs in (4, 6, 6, 3):
        model = network(epochs)
        history = train(model, *problem, epochs=epochs, seed=0, checkpoint=path)
    assert (history, bits(model)) == (expected, bits(whole))
    train(model, *problem, epochs=6, seed=0, checkpoint=path, callbacks=calls.append)
    assert not calls


def test_the_same_objects_resume_after_ctrl_c(problem, network, train, bits, path):
    def interrupt(history):
        if len(history.loss) == 3:
            raise KeyboardInterrupt

    whole = network()
    train(whole, *problem, **RUNS["epoch schedule"](whole))
    options = RUNS["epoch schedule"](model := network())
    with pytest.raises(KeyboardInterrupt):
        train(model, *problem, **options, checkpoint=path, callbacks=interrupt)
    train(model, *problem, **options, checkpoint=path)
    assert bits(model) == bits(whole)


def test_another_runs_checkpoint_is_refused_and_nothing_changes(problem, network, train, bits, path):
    x, y = problem
    train(network(), x, y, epochs=1, checkpoint=path)
    model, other, nudged, contents = network(), network(), x.copy(), path.read_bytes()
    other[2], nudged[200, 1] = nn.Tanh(), np.nextafter(x[200, 1], 9)
    before = bits(model)
    for message, arguments, options in [
        (r"model differs: it had \(2\): Dropout.*this has \(2\): Tanh", (other, x, y), {}),
        ("model differs.*float32.*float64", (network().double(), x, y), {}),
        ("training data differs", (model, nudged, y), {}),
        ("training data differs", (model, x, y[::-1]), {}),
        ("training data differs", (model, x, y), {"sample_weight": y + 1}),
        ("validation data differs", (model, x, y), {"validation": problem}),
        ("it had AdamW, and this has SGD", (model, x, y), {"optimizer": optim.SGD(model.parameters())}),
        (r"this has lr=0\.5", (model, x, y), {"optimizer": optim.AdamW(model.parameters(), 0.5)}),
        ("batch_size differs: it had 32, and this has 16", (model, x, y), {"batch_size": 16}),
        ("loss differs", (model, x, y), {"loss": F.nll_loss}),
        ("loss differs.*smoothing=0.1", (model, x, y), {"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}),
    ]:
        with pytest.raises(CheckpointMismatchError, match=message):
            train(*arguments, **options, checkpoint=path)
    assert (bits(model), path.read_bytes()) == (before, contents)


def test_a_bad_file_says_what_it_is_and_is_left_alone(problem, network, train, path):
    def refused(message):
        contents = path.read_bytes()
        with pytest.raises(files.FileFormatError, match=message):
            train(network(), *problem, checkpoint=path)
        assert path.read_bytes() == contents

    train(network(), *problem, epochs=1, checkpoint=path)
    whole = path.read_bytes()
    for message, contents in {
        "truncated": whole[:-1],
        "damaged": whole[:-1] + bytes([whole[-1] ^ 1]),
        "not a safetensors file": b"a,b\n1,2\n3,4\n",
    }.items():
        path.write_bytes(contents)
        refused(message)
    schuss.save(network().state_dict(), path)
    refused("not a checkpoint")
    schuss.save({}, path, {"format": "checkpoint", "version": format.FORMAT_VERSION + 1})
    refused("newer")


def test_a_full_disk_leaves_the_previous_checkpoint(problem, network, train, path, monkeypatch):
    def half(self, contents, write=Path.write_bytes):
        write(self, contents[: len(contents) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    train(network(), *problem, epochs=2, checkpoint=path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"run\.safetensors: No space left"):
        patch.setattr(Path, "write_bytes", half)
        train(network(), *problem, epochs=4, checkpoint=path)
    assert list(path.parent.iterdir()) == [path]
    assert len(train(network(), *problem, epochs=0, checkpoint=path).loss) == 2


def test_divergence_leaves_the_last_finite_checkpoint(problem, network, train, path, every_epoch):
    def ruin(history):
        if len(history.loss) == 2:
            model[0].weight.data.fill_(math.nan)

    with pytest.raises(schuss.DivergenceError):
        train(model := network(), *problem, checkpoint=path, callbacks=ruin)
    assert np.isfinite(train(network(), *problem, checkpoint=path).loss).all()


@pytest.mark.parametrize("epoch_seconds", [1e-3, 2e-2])
def test_writing_takes_a_small_share_of_the_time(epoch_seconds, problem, network, train, path, monkeypatch):
    writes, epochs = [], []
    clock = SimpleNamespace(perf_counter=lambda: 2e-3 * len(writes) + epoch_seconds * len(epochs))
    monkeypatch.setattr(file, "time", clock)
    monkeypatch.setattr(format, "write", lambda *_: writes.append(len(epochs)))
    monkeypatch.setattr(checkpointer.Checkpointer, "_state", lambda *_: {})
    train(network(), *problem, epochs=500, checkpoint=path, callbacks=epochs.append)
    assert 0.01 < 2e-3 * len(writes) / clock.perf_counter() < 0.03
    assert (writes[0], writes[-1]) == (0, 500)

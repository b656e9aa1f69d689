"""Measure the promises of docs/promises.md that take too long for the tests. Linux only.

Name one demonstration, or none for all. Each prints its figures, and fails if a result is wrong.
"""

import argparse
import gc
import hashlib
import itertools
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import schuss
from schuss import nn, optim
from schuss.nn import functional as F
from schuss.train.checkpoint import file, fingerprint

fork = get_context("fork")


def training(widths: tuple[int, int] = (32, 64), rows: int = 1024, **options: Any) -> partial[schuss.History]:
    """A call of `fit` on a new model with dropout. The model is its first argument."""
    (inputs, hidden), rng = widths, np.random.default_rng(0)
    x = rng.standard_normal((rows, inputs), np.float32)
    schuss.manual_seed(0)
    model = nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden, 10))
    return partial(schuss.fit, model, x, x[:, :10].argmax(1), loss=F.cross_entropy, progress=False, **options)


def outcome(run: partial[schuss.History], **options: Any) -> str:
    """A digest of the history and the weights that a run ends with."""
    history = repr(vars(run(**options))).encode()
    weights = [each.numpy().tobytes() for each in run.args[0].state_dict().values()]
    return hashlib.sha256(b"".join([history, *weights])).hexdigest()


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def resident_mb() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def kills(folder: Path) -> None:
    def run(**options: Any) -> str:
        call = training(epochs=4000, validation=0.1, patience=4000, average=0.99, schedule="cosine")
        return outcome(call, **options)

    expected, path, chance = run(), folder / "run.safetensors", random.Random(0)
    whole, reached, moments = seconds(run), set(), 50
    file._WRITING_FRACTION = 0.5  # so that many kills land in the midst of a write
    for _ in range(moments):
        (child := fork.Process(target=run, kwargs={"checkpoint": path})).start()
        time.sleep(chance.uniform(0, 3 * whole / moments))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        reached.add(len(schuss.load(path)["history/loss"]) if path.exists() else 0)
    assert run(checkpoint=path) == expected
    torn = len(list(folder.glob(".*")))
    print(f"{moments} kills, {torn} within a write, resumed from {len(reached)} epochs: the same bits")


def overhead(folder: Path) -> None:
    """Times the checkpoint's own work within a run, which is far steadier than comparing two runs."""
    spent = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began, result = time.perf_counter(), function(*arguments)
            spent.append(time.perf_counter() - began)
            return result

        return call

    file.Checkpoint.write = timed(file.Checkpoint.write)
    fingerprint.Fingerprint.identity = timed(fingerprint.Fingerprint.identity)
    for widths, rows, epochs in (((32, 64), 32, 100_000), ((32, 64), 1024, 5000), ((784, 256), 60_000, 10)):
        (run := training(widths, rows, batch_size=min(rows, 128)))(epochs=1)
        spent.clear()
        total = seconds(partial(run, epochs=epochs, checkpoint=folder / f"{rows}.safetensors"))
        share = sum(spent) / total
        print(f"{epochs:,} epochs in {total:.1f} s: {len(spent) - 1} writes, {share:.1%} of the time")


def full_disk(folder: Path) -> None:
    path = folder / "run.safetensors"
    training()(epochs=3, checkpoint=path)
    contents = path.read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(contents) // 2, -1))
    try:
        training()(epochs=6, checkpoint=path)
    except OSError as error:
        message = str(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    assert path.read_bytes() == contents and list(folder.iterdir()) == [path]
    print(message)


def encoder(length: int) -> partial[schuss.History]:
    """A call of `fit` that takes one step of a new transformer."""
    x = np.random.default_rng(0).standard_normal((16, length, 64), np.float32)
    layers = [nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True) for _ in range(2)]
    options = {"loss": F.mse_loss, "epochs": 1, "batch_size": 16, "progress": False}
    return partial(schuss.fit, nn.Sequential(*layers), x, x, **options)


def interrupts(folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def press(sent: list[float]) -> None:
        sent.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    def slowest(run: Callable[[], object], presses: int, latest: float = 0.5) -> float:
        waits = []
        for _ in range(presses):
            threading.Timer(random.uniform(0.2, latest), press, [sent := []]).start()
            try:
                run()
            except KeyboardInterrupt:
                waits.append(time.perf_counter() - sent[0])
        return max(waits)

    for name, run in {
        "on-line, 1,000,000 rows": training(rows=1_000_000, batch_size=1),
        "784-1024-10, with validation": training((784, 1024), 20_000, batch_size=256, validation=0.3),
    }.items():
        run(epochs=0)
        wait = slowest(partial(run, epochs=1000), 12)
        assert np.isfinite(run(epochs=1).loss[0])
        print(f"{name}: the slowest of 12 took {wait:.3f} s")

    os.environ["SCHUSS_CACHE_DIR"], lengths = str(folder), itertools.count(40)
    cold = seconds(encoder(length=next(lengths)))
    wait = slowest(lambda: encoder(length=next(lengths))(epochs=10**6), 12, latest=cold)
    print(f"while a transformer compiles, for {cold:.1f} s: the slowest of 12 took {wait:.3f} s")


def idle(_: Path) -> None:
    training((784, 256), 4096, batch_size=128)()
    time.sleep(0.1)
    began = time.process_time()
    time.sleep(2)
    used, threads = time.process_time() - began, len(list(Path("/proc/self/task").iterdir()))
    print(f"{threads} threads used {used * 1e3:.1f} ms of CPU in 2 s")


def crowd(_: Path) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    schuss.set_num_threads(2)

    def at_once(run: Callable[[], object], count: int) -> None:
        children = [fork.Process(target=run) for _ in range(count)]
        for action in (fork.Process.start, fork.Process.join):
            for child in children:
                action(child)
        assert not any(child.exitcode for child in children)

    for widths, size, epochs in (((64, 128), 64, 300), ((784, 256), 128, 40)):
        (run := training(widths, 8192, batch_size=size, epochs=epochs))(epochs=1)
        in_turn = sum(seconds(partial(at_once, run, 1)) for _ in range(4))
        together = seconds(partial(at_once, run, 4))
        print(f"{widths}: {in_turn:.1f} s in turn, {together:.1f} s at once: {together / in_turn:.2f} times")


def leaks(_: Path) -> None:
    run = training((10, 8), 1000, batch_size=1)
    optimizer, (model, x, y) = optim.AdamW(run.args[0].parameters()), run.args
    x, y = x[:8], y[:8]

    @schuss.compile
    def step(x: schuss.Tensor, y: schuss.Tensor) -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    for name, work, count in (
        ("1,000,000 steps of fit", partial(run, optimizer=optimizer, epochs=100), 10),
        ("1,000,000 calls of a compiled step", partial(step, x, y), 1_000_000),
        ("5,000 models", lambda: training((784, 256), 64, epochs=1, validation=0.5)(), 5000),
    ):
        for _ in range(count // 5):
            work()
        before = resident_mb()
        for _ in range(count):
            work()
        print(f"{name}: from {before:.1f} MB to {resident_mb():.1f} MB")


def compilations(folder: Path) -> None:
    """The caches are bounded, and full after a few thousand programs."""
    os.environ["SCHUSS_CACHE_DIR"] = str(folder)
    for count in range(1, 5001):
        schuss.compile(lambda x: (x * 2).sum(0))(schuss.ones(count % 100 + 1, count // 100 + 1))
        if count % 1000 == 0:
            print(f"{count:,} different programs: {resident_mb():.1f} MB", flush=True)


def huge(_: Path) -> None:
    """Pages of zeros that are only read take no memory, so this needs about 2.5 GB."""
    x = np.zeros((2**21 + 8, 1024), np.uint8)
    x[-1], x[0, 0] = 3, 1
    assert schuss.compile(lambda x: x.sum())(x).item() == 3 * 1024 + 1
    assert schuss.compile(lambda x: x.flatten().argmax())(x).item() == x.size - 1024
    assert schuss.compile(lambda x, at: x.flatten()[at])(x, np.array([x.size - 1, 5])).tolist() == [3, 0]
    assert schuss.compile(lambda x: x + 1)(x).numpy()[-2:, -1].tolist() == [1, 4]
    model = nn.Linear(1024, 1, bias=False)
    nn.init.ones_(model.weight)
    assert schuss.predict(model, x)[-2:, 0].tolist() == [0, 3 * 1024]
    options = {"optimizer": optim.SGD(model.parameters(), 0), "batch_size": 256, "progress": False}
    history = schuss.fit(model, x, np.zeros(len(x)), loss=F.l1_loss, epochs=1, **options)
    np.testing.assert_allclose(history.loss[0] * len(x), 3 * 1024 + 1, rtol=1e-6)
    print(f"{x.size:,} elements: sum, argmax, indexing, addition, predict and fit are right")


def libraries(_: Path) -> None:
    """Numba is no dependency of ours: install it first."""
    import joblib
    import llvmlite
    import numba
    import torch

    def everything(power: int) -> str:
        assert numba.njit(lambda x: (x**power).sum(), parallel=True)(np.full(9, 2.0)) == 9 * 2**power
        assert (torch.ones(300, 300) @ torch.ones(300, 300)).eq(300).all()
        return outcome(training((784, 256), batch_size=128))

    with tempfile.TemporaryDirectory() as os.environ["SCHUSS_CACHE_DIR"]:
        results = [everything(power) for power in (1, 2)]
        results += joblib.Parallel(2)(joblib.delayed(everything)(power) for power in (3, 4))
    assert len(set(results)) == 1
    versions = [f"{each.__name__} {each.__version__}" for each in (numba, llvmlite, torch, joblib)]
    print(f"the same bits beside {', '.join(versions)}")


DEMONSTRATIONS = {
    each.__name__: each
    for each in (
        kills,
        overhead,
        full_disk,
        interrupts,
        idle,
        crowd,
        leaks,
        compilations,
        huge,
        libraries,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=DEMONSTRATIONS)
    if name := parser.parse_args().name:
        with tempfile.TemporaryDirectory() as folder:
            DEMONSTRATIONS[name](Path(folder))
        return
    for name in DEMONSTRATIONS:
        print(f"# {name}", flush=True)
        subprocess.run([sys.executable, __file__, name], check=True)


if __name__ == "__main__":
    main()

"""Ctrl-C, wherever it lands, leaves a model that trains on."""

import os
import signal
import sys
import threading
import weakref

import numpy as np
import pytest

import schuss
from schuss import optim
from schuss.compiler.cpu.runtime.program import CpuProgram
from schuss.compiler.llvm import jit
from schuss.train.step import epoch_runner


@pytest.fixture
def interrupt(monkeypatch):
    """Python raises KeyboardInterrupt as native code returns. This does so after its n-th run from now."""
    run, left = CpuProgram.__call__, [0]

    def counted(*arguments, **options):
        outputs = run(*arguments, **options)
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt
        return outputs

    def after(runs):
        left[0] = runs
        return pytest.raises(KeyboardInterrupt)

    monkeypatch.setattr(CpuProgram, "__call__", counted)
    monkeypatch.setattr(epoch_runner, "_SLICE_SECONDS", 0)
    return after


@pytest.fixture
def ctrl_c():
    """A process that was started in the background ignores it."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


class Doomed:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    "drop",
    [Doomed, lambda: weakref.finalize(set(), signal.raise_signal, signal.SIGINT)],
    ids=["del", "finalize"],
)
def test_a_finaliser_does_not_swallow_it(drop, problem, network, train, ctrl_c):
    once = iter([drop])
    with pytest.raises(KeyboardInterrupt):
        train(network(), *problem, epochs=5000, callbacks=[lambda *_: [each() for each in once] and None])


def test_other_errors_in_finalisers_are_still_reported(monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: seen.append(unraisable.exc_type))
    schuss.compile(lambda x: x + x)(schuss.ones(3))
    weakref.finalize(set(), divmod, 1, 0)
    assert seen == [ZeroDivisionError]


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_nothing_waits_for_llvm(monkeypatch, ctrl_c):
    machine_code, caught, waits = jit.ParsedModule.machine_code, threading.Event(), []

    def deaf(*arguments):
        """Like native code, it goes on whatever happens."""
        try:
            os.kill(os.getpid(), signal.SIGINT)
            caught.wait(20)
        finally:
            waits.append("over")
        return machine_code(*arguments)

    monkeypatch.setattr(jit.ParsedModule, "machine_code", deaf)
    doubled, x = schuss.compile(lambda x: x + x), schuss.ones(3, 1, 7)
    with pytest.raises(KeyboardInterrupt):
        doubled(x)
    assert not waits
    caught.set()
    monkeypatch.undo()
    assert doubled(x).sum().item() == 42


def test_the_schedule_keeps_step_with_the_optimiser(problem, network, train, interrupt):
    optimizer = optim.AdamW((model := network()).parameters(), 0.01)
    schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step, interval="step")
    for runs in (3, 14):
        with interrupt(runs):
            train(model, *problem, optimizer=optimizer, schedule=schedule)
    assert schedule.last_epoch == optimizer.param_groups[0].steps[0].item() == 17
    train(model, *problem, optimizer=optimizer, schedule=schedule, epochs=1)
    assert schedule.get_last_lr() == pytest.approx([0.01 * 0.9**27])


@pytest.mark.parametrize(
    ("kind", "rate", "batch_size"), [(optim.SGD, "auto", 32), (optim.SGD, "auto", None), (optim.LBFGS, 1, 32)]
)
def test_weights_that_were_only_being_tried_do_not_stay(
    kind, rate, batch_size, problem, network, train, interrupt, bits
):
    for runs in (2, 3) if batch_size is None else (5, 25):
        model = network().eval()
        before, options = bits(model), {"optimizer": kind(model.parameters(), rate), "batch_size": batch_size}
        with interrupt(runs):
            train(model, *problem, **options)
        assert bits(model)["0.weight"] == before["0.weight"]
        assert not model.training
        assert np.isfinite(train(model, *problem, **options, epochs=2).loss).all()

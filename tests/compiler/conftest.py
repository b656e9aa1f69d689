import ctypes
import os
from dataclasses import replace

import emulator
import numpy as np
import pytest
from random_graphs import guarded

import schuss
from schuss.compiler.cpu.codegen import workers
from schuss.compiler.cpu.runtime import program, settings, workspace
from schuss.compiler.cpu.runtime.thread_pool import shared_pool
from schuss.core import tracing
from schuss.ir import storage
from schuss.ir.storage import aligned_zeros
from schuss.nn import functional as F


@pytest.fixture
def threads(monkeypatch):
    """`set_num_threads`, for this test alone."""
    monkeypatch.setattr(settings, "_threads", None)
    return schuss.set_num_threads


@pytest.fixture
def fork_join():
    """Runs a Python function of a partition's and a thread's numbers as a task of the pool."""

    def run(task, partitions, team):
        native = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(lambda table, step, *numbers: task(*numbers))
        with shared_pool().in_use:
            pool = shared_pool().team_of(team)
            address = ctypes.c_int64.from_address(pool + 8 * workers.FORK_JOIN).value
            ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)(address)(pool, native, 0, 0, partitions)

    return run


@pytest.fixture
def set_costs(monkeypatch):
    """Changes fields of the cost model, on whichever target this test's programs are compiled for."""

    def change(**costs):
        def changed(current_target=settings.current_target):
            return replace(target := current_target(), costs=target.costs._replace(**costs))

        monkeypatch.setattr(settings, "current_target", changed)

    return change


@pytest.fixture
def threads_and_fusion_at_any_size(monkeypatch, set_costs):
    set_costs(min_thread_work=1, barrier=1, fused_byte=100, max_local_growth=100)
    set_costs(max_whole_sum=12, sum_block=7, far_stride=8, min_row_uses=1, min_panel_uses=2)
    set_costs(min_prefetched_bytes=256, min_prefetch_steps=4, epilogue_bytes_ahead=64, min_prefetch_gap=1)
    set_costs(min_queue_cycles=0)
    for module in (workspace, storage):
        monkeypatch.setattr(module, "aligned_zeros", lambda size: guarded(aligned_zeros(-(-size // 64) * 64)))
    monkeypatch.setattr(settings, "_threads", None)


@pytest.fixture(autouse="EMULATE_NEON" in os.environ)
def on_neon(monkeypatch):
    """Programs run under qemu. They are for `emulator.NEON`, or for the target of `compiling_for`."""
    if not emulator.AVAILABLE:
        pytest.skip("needs Debian's qemu-user and binutils-aarch64-linux-gnu")
    monkeypatch.setattr(settings, "host", lambda: emulator.NEON)
    monkeypatch.setattr(program, "CpuProgram", emulator.EmulatedProgram)


@pytest.fixture
def traced():
    """The graph of a function of arrays."""

    def trace(function, *arrays):
        with tracing.Trace() as trace:
            result = function(*(trace.argument(array.shape, array.dtype) for array in arrays))
            return trace.finish([] if result is None else [result])

    return trace


@pytest.fixture
def training_step(traced):
    """The graph of one step of Adam on a classifier."""

    def trace(model, shape, dtype=np.float32):
        optimizer = schuss.optim.Adam(model.parameters())

        def step(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

        return traced(step, np.empty(shape, dtype), np.empty(shape[0], np.int64))

    return trace

"""Running native code: large shapes, state, checks, threads and the cache."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import schuss
from schuss import core
from schuss.compiler import Program, cache
from schuss.compiler.cpu import pipeline
from schuss.compiler.cpu.runtime import loader
from schuss.ir import primitives as p
from schuss.ir.graph import Graph
from schuss.ir.lru import LruCache
from schuss.ir.storage import Storage

rng = np.random.default_rng(0)


def whole_numbers(*shape):
    return rng.integers(-3, 4, shape).astype(np.float32)


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """Starts with empty caches, and lists what is then compiled."""
    monkeypatch.setenv("SCHUSS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(loader, "_loaded", LruCache(256))
    sources, compile_unit = [], pipeline.compile_unit
    monkeypatch.setattr(pipeline, "compile_unit", lambda *args: sources.append(args) or compile_unit(*args))
    return sources


@pytest.mark.parametrize(("m", "k", "n"), [(301, 517, 263), (5, 20_011, 3), (9001, 130, 300), (1, 1030, 77)])
@pytest.mark.parametrize("formula", ["mk,kn->mn", "mk,nk->mn", "km,kn->nm"])
def test_large_products(m, k, n, formula, traced):
    lengths = {"m": m, "k": k, "n": n}
    a, b = (whole_numbers(*map(lengths.get, labels)) for labels in formula[:5].split(","))
    (result,) = Program(traced(lambda a, b: schuss.einsum(formula, a, b), a, b))(a, b)
    np.testing.assert_array_equal(result, np.einsum(formula, a, b, optimize=True))


def test_a_long_sum_stays_accurate(traced):
    x = np.full(20_000_003, 0.1, np.float32)
    (total,) = Program(traced(lambda x: x.sum(), x))(x)
    assert total == pytest.approx(x.sum(dtype=np.float64), rel=1e-5)


def test_a_deep_graph_compiles(traced):
    def deep(x):
        for _ in range(1500):
            x = 3 - x.flip(0)
        return x

    x = whole_numbers(9)
    np.testing.assert_array_equal(Program(traced(deep, x))(x)[0], x)


def test_states_can_swap():
    graph, first, second = Graph(), Storage(whole_numbers(5, 7)), Storage(whole_numbers(5, 7))
    before = first.array.copy(), second.array.copy()
    a, b = graph.state(first), graph.state(second)
    graph.updates = {a: b, b: graph.apply(p.NEG, a)}
    Program(graph)(repeat=3)
    np.testing.assert_array_equal(first.array, -before[1])
    np.testing.assert_array_equal(second.array, before[0])


def test_state_moves_only_if_nobody_else_sees_its_memory(traced):
    free, watched = schuss.ones(5, 7), schuss.ones(5, 7)
    view = watched.numpy()
    reader = Program(traced(lambda: free * 2))
    Program(traced(lambda: free.add_(1) + watched.add_(1)))()
    assert free.storage.padded
    assert (view == 2).all()
    assert (reader()[0] == 4).all()


@pytest.mark.parametrize("count", [1, 3])
def test_a_failed_check_names_the_value_and_changes_nothing(count, threads, traced):
    threads(count)
    table, steps = schuss.ones(64, 4096), schuss.zeros(())

    def step(rows):
        steps.add_(1)
        table.add_(core.take_rows(table, core.checked(rows, 0, 64, "No row {}.")))

    good = np.arange(64)
    program = Program(traced(step, good))
    with pytest.raises(IndexError, match=f"No row {2**40}"):
        program(np.where(good == 50, 2**40, good), repeat=5)
    assert steps.item() == 0
    program(good, repeat=2)
    assert steps.item() == 2
    assert (table.numpy() == 4).all()


def test_denormals_are_flushed_inside_and_only_there(traced):
    x = np.full(20, 1e-30, np.float32)
    assert not Program(traced(lambda x: x * 1e-10, x))(x)[0].any()
    assert (x * np.float32(1e-10)).all()


@pytest.mark.usefixtures("on_neon")
def test_checks_and_denormals_on_neon(threads, traced):
    test_a_failed_check_names_the_value_and_changes_nothing(3, threads, traced)
    test_denormals_are_flushed_inside_and_only_there(traced)


def test_an_infinite_weight_meets_the_padding_of_a_convolutions_input_gradient():
    """The one known departure from eager: like the forward pass, it multiplies zeros beyond the edge."""
    weight = schuss.tensor([[[1.0, 2.0, np.inf]]])
    gradient = schuss.grad(lambda x: schuss.nn.functional.conv1d(x, weight).sum())
    x = schuss.ones(1, 1, 12)
    np.testing.assert_array_equal(gradient(x)[0, 0], [1, 3] + [np.inf] * 10)
    np.testing.assert_array_equal(schuss.compile(gradient)(x)[0, 0], [np.nan] * 2 + [np.inf] * 10)


def test_a_step_too_large_for_memory_is_refused_with_its_size(traced):
    x = np.empty(2_000_000, np.float32)

    def huge(x):
        pairs = (x[:, None] * x).exp()
        for _ in range(10):  # too often to compute it again in blocks
            x = pairs @ x
        return x

    with pytest.raises(MemoryError, match=r"needs 16,0\d\d\.\d GB"):
        Program(traced(huge, x))


def test_python_threads_share_the_workers(threads, traced):
    threads(2)
    arrays = [whole_numbers(128, 128) for _ in range(6)]
    program = Program(traced(lambda x: x @ x, arrays[0]))

    def square(x):
        return [own(x, repeat=20)[0] for own in (program, Program(traced(lambda x: x @ x, x)))]

    with ThreadPoolExecutor(3) as pool:
        for x, results in zip(arrays, pool.map(square, arrays), strict=True):
            np.testing.assert_array_equal(results, [x @ x] * 2)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_and_compiles():
    script = """
        import os, schuss
        schuss.set_num_threads(2)
        square, x = schuss.compile(lambda x: x @ x), schuss.ones(200, 200)
        square(x)
        if (child := os.fork()) == 0:
            os._exit(int(square(x)[0, 0].item() != 200 or square(x[:150, :150])[0, 0].item() != 150))
        raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=120)


def test_a_thread_that_outlives_the_main_one_compiles():
    script = """
        import threading, schuss
        def late():
            threading.main_thread().join()
            print(schuss.compile(lambda x: x * x - x)(schuss.tensor(5)).item())
        threading.Thread(target=late).start()
    """
    assert (
        subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], timeout=120).strip() == b"20"
    )


def test_other_floats_are_data(compilations, traced):
    x = whole_numbers(10)
    for rate in (0.5, 0.25, 3.0):
        np.testing.assert_array_equal(Program(traced(lambda x, rate=rate: x * rate, x))(x)[0], x * rate)
    assert len(compilations) == 1


def test_other_costs_are_compiled_anew(compilations, set_costs, traced):
    graph = traced(lambda x: x * 3, whole_numbers(5))
    Program(graph), Program(graph)
    assert len(compilations) == 1
    set_costs(barrier=301)  # neither the loaded code nor that on disk may serve
    Program(graph)
    assert len(compilations) == 2


def test_the_disk_cache_serves_and_is_mended(compilations, traced):
    def run():
        loader._loaded.clear()
        x = whole_numbers(10)
        np.testing.assert_array_equal(Program(traced(lambda x: -x, x))(x)[0], -x)
        return len(compilations)

    assert (run(), run()) == (1, 1)
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert (run(), run()) == (2, 2)
    if os.name != "nt":
        assert cache.folder().stat().st_mode & 0o077 == 0
        cache.folder().chmod(0o777)  # anyone could have put code there
        assert run() == 3


def test_the_disk_cache_is_bounded_and_optional(compilations, monkeypatch, tmp_path, traced):
    monkeypatch.setattr(cache, "MOST_BYTES", 4000)
    cache.folder().mkdir(0o700)
    (cache.folder() / "notes.txt").write_bytes(bytes(5000))
    for length in range(2, 10):
        Program(traced(lambda x: -x, whole_numbers(length)))
    assert 5000 < sum(entry.stat().st_size for entry in cache.folder().iterdir()) <= 5000 + 4000
    (tmp_path / "file").touch()
    monkeypatch.setenv("SCHUSS_CACHE_DIR", str(tmp_path / "file"))
    assert Program(traced(lambda x: x + 1, whole_numbers(1)))(np.ones(1, np.float32))[0] == 2


@pytest.mark.parametrize("shape", [(1000,), (37, 19), (3, 300), (300, 3)])
def test_a_long_check_sees_every_element_and_no_padding(shape):
    step = schuss.compile(lambda x: schuss.checked(x.cumsum(0).T, 1, 10**6, "{} is refused.").sum())
    ones = np.ones(shape, np.int64)
    assert step(ones).item() == ones.cumsum(0).sum()
    for column in range(0, ones[-1].size, 2):
        wrong = ones.copy()
        wrong.reshape(len(ones), -1)[-1, column] = -len(ones) - 6
        with pytest.raises(IndexError, match="-7 is refused"):
            step(wrong)

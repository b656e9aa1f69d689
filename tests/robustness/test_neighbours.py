"""Sharing a machine, a cache and a process with others, for a long time."""

import gc
import os
import sys
import weakref

import joblib
import numpy as np
import pytest

import schuss
from schuss import nn, optim
from schuss.compiler.cpu.runtime import loader, settings
from schuss.ir import cgroups, host_memory

SQUARE = "import schuss; print(schuss.compile(lambda x: (x * x).sum())(schuss.ones(9)).item())"


GIB = 1 << 30

# What /proc/self/cgroup says, and the files under /sys/fs/cgroup. Each leaves three cores and half a GiB.
CGROUPS = {
    "v2, in a container": ("0::/", {"cpu.max": "250000 100000", "memory.max": GIB // 2}),
    "v2, under systemd": (
        "0::/a.slice/b:c.scope",
        {
            "a.slice/cpu.max": "300000 100000",
            "a.slice/memory.max": 4 * GIB,
            "a.slice/memory.stat": f"file {GIB}\nanon {7 * GIB // 2}\nanon_thp {GIB}",
            "a.slice/b:c.scope/cpu.max": "max 100000",
            "a.slice/b:c.scope/memory.max": "max",
            "a.slice/other.scope/cpu.max": "100000 100000",
        },
    ),
    "v1, under Slurm": (
        "5:memory:/slurm/job/step\n4:cpu,cpuacct:/slurm/job/step\n3:cpuset:/other\n1:name=systemd:/\n0::/",
        {
            "cpu,cpuacct/slurm/job/step/cpu.cfs_quota_us": 150000,
            "cpu,cpuacct/slurm/job/step/cpu.cfs_period_us": 50000,
            "cpu,cpuacct/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "memory/slurm/job/step/memory.limit_in_bytes": 2**63 - 4096,
            "memory/slurm/job/memory.limit_in_bytes": 4 * GIB,
            "memory/slurm/job/memory.stat": f"rss 0\ntotal_rss {7 * GIB // 2}",
            "memory/other/memory.limit_in_bytes": 1,
        },
    ),
    "v1, in a container that is told its path on the host": (
        "5:memory:/docker/1f\n4:cpuacct,cpu:/docker/1f",
        {
            "cpu/cpu.cfs_quota_us": 300000,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": GIB // 2,
        },
    ),
}


@pytest.fixture
def cgroup(monkeypatch, tmp_path):
    """Starts with no group at all, and gives the function that makes one."""
    monkeypatch.setattr(cgroups, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)

    def make(memberships, files):
        for name, content in (files | {"memberships": memberships}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return make


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("kind", CGROUPS)
def test_memory_is_limited_by_the_own_cgroup_and_those_above(kind, cgroup):
    assert host_memory.free_memory() > GIB // 2
    cgroup(*CGROUPS[kind])
    assert min(limit - held for limit, held in cgroups.memory_limits()) == GIB // 2
    with pytest.raises(MemoryError, match="GB are free"):
        nn.Linear(1 << 14, 1 << 14)


@pytest.mark.skipif(sys.platform != "linux", reason="needs affinity")
@pytest.mark.parametrize("kind", CGROUPS)
def test_the_default_thread_count_is_the_least_of_the_limits(kind, cgroup, monkeypatch):
    monkeypatch.setattr(settings, "fast_cores", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(settings, "_threads", None)
    monkeypatch.setattr(settings, "_usable_cores", settings._usable_cores.__wrapped__)
    cores = settings.get_num_threads
    for processes, expected in {3: 2, 9: 1}.items():
        with settings.sharing_cores(processes):
            assert cores() == expected
    assert cores() == 8
    cgroup(*CGROUPS[kind])
    assert cores() == 3
    for text, expected in {"2": 2, "2,1": 2, "64": 3, "0": 3, "many": 3}.items():
        monkeypatch.setenv("OMP_NUM_THREADS", text)
        assert cores() == expected


def test_joblib_workers_and_pytorch_change_no_bit(problem, network, train, bits):
    import torch

    def run(model):
        train(model, *problem, epochs=2, seed=0)
        return bits(model)

    expected = run(network())
    assert (torch.ones(300, 300) @ torch.ones(300, 300)).eq(300).all()
    assert joblib.Parallel(2)(joblib.delayed(run)(network()) for _ in range(2)) == [expected] * 2
    assert run(network()) == expected


FORK_DURING_PREDICT = """
    import os, signal, sys, threading, time
    import numpy as np
    from schuss import nn, predict

    there, forked, parent = threading.Event(), threading.Event(), os.getpid()

    def pause(frame, event, _):
        '''Until the fork is over, or has had time to start waiting for us.'''
        if event == "call" and frame.f_code.co_name == sys.argv[1] and not there.is_set():
            there.set()
            forked.wait(0.2)

    model, x = nn.Sequential(nn.ReLU()), np.arange(-2, 2, dtype=np.float32).reshape(2, 2)
    right = lambda rows: (predict(model, x[:rows]) == x[:rows].clip(0)).all()
    threading.setprofile(pause)
    (thread := threading.Thread(target=lambda: print(right(2)))).start()
    assert there.wait(60)
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(not (right(2) and right(1)))
    forked.set()
    thread.join()
    print(os.waitpid(child, 0)[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize("within", ["<module>", "machine_code", "get_num_threads"])
def test_a_child_predicts_whatever_another_thread_was_doing(within, python, tmp_path):
    process = python(FORK_DURING_PREDICT, within, env={**os.environ, "SCHUSS_CACHE_DIR": str(tmp_path)})
    assert process.communicate(timeout=120)[0].split() == ["True", "0"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_child_keeps_only_the_locks_of_the_thread_that_forked(python):
    script = """
        import os, threading
        from schuss.ir import locks

        theirs, own, held = [locks.lock(), locks.reentrant_lock()], locks.reentrant_lock(), threading.Event()
        hold = lambda: ([each.acquire() for each in theirs], held.set(), threading.Event().wait())
        threading.Thread(target=hold, daemon=True).start()
        held.wait()
        with own:
            child = os.fork()
        if child:
            os.waitpid(child, 0)
        print([each.acquire(blocking=False) for each in theirs])
    """
    assert python(script).communicate(timeout=60)[0] == "[True, True]\n[False, False]\n"


def test_processes_race_on_an_empty_cache(python, tmp_path):
    racers = [python(SQUARE, env={**os.environ, "SCHUSS_CACHE_DIR": str(tmp_path)}) for _ in range(3)]
    assert [racer.communicate(timeout=300)[0] for racer in racers] == ["9.0\n"] * 3
    assert len(list((tmp_path / "programs").iterdir())) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs pwd")
@pytest.mark.parametrize("home", ["unwritable", "unknown"])
def test_a_bad_home_does_no_harm(home, python, tmp_path):
    kept = {
        name: os.environ[name] for name in os.environ.keys() - {"HOME", "SCHUSS_CACHE_DIR", "XDG_CACHE_HOME"}
    }
    (tmp_path / "file").touch()  # not even root can make a folder in there
    kept |= {"HOME": str(tmp_path / "file")} if home == "unwritable" else {}
    without_account = "import pwd; pwd.getpwuid = {}.__getitem__; "
    assert python(without_account + SQUARE, env=kept, cwd=tmp_path).communicate(timeout=300)[0] == "9.0\n"
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_dropped_model_leaves_nothing_behind(problem, network, train):
    def cycle():
        train(model := network(), *problem, epochs=1, validation=problem)
        return weakref.ref(model[0].weight.storage)

    def objects_after(cycles):
        storages = [cycle() for _ in range(cycles)]
        for _ in range(3):  # each pass stops tracking one more level of nested tuples
            gc.collect()
        assert not any(storage() for storage in storages)
        return len(gc.get_objects())

    settled = objects_after(3)
    assert objects_after(20) - settled < 20


def test_ever_new_lengths_compile_a_bounded_number_of_programs(monkeypatch):
    programs, load, model = [], loader.load, nn.Sequential(nn.Identity())
    monkeypatch.setattr(loader, "load", lambda *arguments: programs.append(1) or load(*arguments))
    for length in range(1, 100):
        x = np.full((2, length), length, np.float32)
        np.testing.assert_array_equal(schuss.predict(model, x), x)
    assert len(programs) <= 4


def test_the_state_of_earlier_optimisers_does_not_wait_for_the_collector(monkeypatch):
    model, x, moments = nn.Linear(3, 1), np.ones((4, 3)), []
    slot = optim.Optimizer.slot

    def watched(*arguments, **options):
        moments.append(weakref.ref((tensor := slot(*arguments, **options)).storage))
        return tensor

    def states_after(**options):
        schuss.fit(model, x, x[:, :1], loss=nn.MSELoss(), epochs=1, progress=False, **options)
        options.clear()
        return len({id(each) for reference in moments if (each := reference())})

    monkeypatch.setattr(optim.Optimizer, "slot", watched)
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        assert states_after() == 0
        monkeypatch.setattr(host_memory, "_SURELY_FREE", 0)
        assert [states_after(optimizer=optim.Adam(model.parameters())) for _ in range(3)] == [4, 4, 4]
    finally:
        gc.set_threshold(*thresholds)

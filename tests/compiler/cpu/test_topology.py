"""The default number of threads on processors whose cores differ."""

import os
import sys

import pytest

from schuss.compiler.cpu.runtime import topology


@pytest.mark.skipif(sys.platform != "linux", reason="needs affinity")
@pytest.mark.parametrize(
    ("capacities", "expected"),
    [([400] * 4 + [1024] * 4, 4), ([1024] * 8 + [700] * 16, 24), ([1024] * 6 + [700] * 8 + [300] * 2, 14)],
)
def test_slow_cores_count_only_if_they_add_more_than_they_hold_up(
    capacities, expected, monkeypatch, tmp_path
):
    for cpu, capacity in enumerate(capacities):
        (tmp_path / f"cpu{cpu}").mkdir()
        (tmp_path / f"cpu{cpu}" / "cpu_capacity").write_text(f"{capacity}\n")
    monkeypatch.setattr(topology, "_CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(len(capacities)))
    assert topology.fast_cores() == expected


@pytest.mark.parametrize(
    ("levels", "expected"), [({}, 10), ({"Performance": 8, "Efficiency": 2}, 8), ({"A": 4, "B": 6}, 10)]
)
def test_macos_leaves_out_efficiency_cores(levels, expected, monkeypatch):
    values = {"hw.nperflevels": bytes([len(levels)])}
    for n, (name, count) in enumerate(levels.items()):
        values |= {f"hw.perflevel{n}.name": name.encode(), f"hw.perflevel{n}.logicalcpu": bytes([count])}
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(os, "cpu_count", lambda: 10)
        patch.setattr(topology, "_sysctl", lambda name: values[name].ljust(64, b"\0"))
        assert topology.fast_cores() == expected

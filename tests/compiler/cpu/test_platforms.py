"""Code for systems and processors other than this one."""

import ctypes
import marshal
import platform
import struct
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from schuss import nn
from schuss.compiler.cpu import pipeline
from schuss.compiler.cpu.codegen.workers import emit_pool
from schuss.compiler.cpu.target import Target, cache_sizes, host
from schuss.compiler.llvm import jit
from schuss.compiler.llvm.builder import I64, POINTER, IRFunction, IRModule
from schuss.compiler.unit import CompileUnit
from schuss.ir import collectives, locks
from schuss.ir.storage import aligned_zeros

on_x86_linux = pytest.mark.skipif(sys.platform != "linux" or not host().x86, reason="runs such code")

WITHOUT_FMA = Target.describe("x86_64-unknown-linux-gnu", "x86-64-v2", "+sse4.2")
WINDOWS = Target.describe("x86_64-pc-windows-msvc", "znver5", "+avx512vl,+fma")
WINDOWS_ON_ARM = Target.describe("aarch64-pc-windows-msvc", "oryon-1", "+neon")
MACOS = Target.describe("arm64-apple-darwin", "apple-m1", "+neon")


def symbols(code):
    """Each name in the symbol table of a 64-bit ELF or Mach-O object, and whether it is defined there."""

    def read(layout, at):
        return struct.unpack_from("<" + layout, code, at)

    if code.startswith(b"\x7fELF"):
        first, size, count = read("Q10xHH", 0x28)
        sections = [read("4xI16xQQI", first + n * size) for n in range(count)]
        _, start, length, link = next(section for section in sections if section[0] == 2)
        names, entries = sections[link][1], [read("I2xH", at) for at in range(start + 24, start + length, 24)]
    else:
        command = 32
        while read("I", command) != (2,):
            command += read("4xI", command)[0]
        start, count, names = read("8xIII", command)
        entries = [read("IxB", start + 16 * n) for n in range(count)]
    return {code[names + at : code.index(0, names + at)].decode(): section != 0 for at, section in entries}


def undefined(*objects):
    tables = [symbols(code) for code in objects]
    return {name for table in tables for name in table if not any(other.get(name) for other in tables)}


def large_frame():
    """`run` writes 0, 1, 2… over five pages of its stack, and passes their sum to a function."""
    run = IRFunction(IRModule(), [POINTER, POINTER])
    (callee, result), frame = run.parameters, run.stack(8 * 2560)
    with run.loop(2560) as loop:
        frame.offset(loop.index * 8).store(loop.index)
    with run.loop(2560, [run.constant(I64, 0)]) as loop:
        loop.carried = [loop.carried[0] + frame.offset(loop.index * 8).load(I64)]
    run.call(callee, result, loop.carried[0])
    run.module.define(run, "run")
    return run.module.text(jit.ATTRIBUTES)


@pytest.mark.parametrize("target", [WINDOWS, MACOS], ids=lambda target: target.cpu)
def test_the_reader_finds_a_missing_symbol(target):
    text = 'declare void @"a b"()\ndefine void @run() {\ncall void @"a b"()\nret void\n}'
    assert {name.lstrip("_") for name in undefined(jit.machine_code(text, target))} == {"a b"}


@pytest.mark.parametrize("target", [WITHOUT_FMA, WINDOWS, WINDOWS_ON_ARM, MACOS], ids=lambda t: t.cpu)
@pytest.mark.parametrize("unoptimised", [0, 2])
def test_no_outside_symbol_is_needed(target, unoptimised, training_step):
    target = replace(target, costs=target.costs._replace(unoptimised_share=unoptimised))

    class Everything(nn.Module):
        def forward(self, x):
            wide = x.double()
            x = x.tanh() + x.erf() + x.sin() + x.abs() ** x.cos() + x.floor() + x.round() + x.expm1().log1p()
            return x % 3 + wide.exp().log().float() + (x.long() // 3).float()

    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.MaxPool2d(3, 2), nn.Flatten(), nn.Linear(72, 64),
        Everything(), nn.Dropout(), nn.Linear(64, 5),
    )  # fmt: skip
    executable = pipeline.compile_unit(CompileUnit(training_step(model, (32, 3, 16, 16))), target, 2)
    assert not undefined(*marshal.loads(executable.code))
    for text in (emit_pool(target).text(jit.ATTRIBUTES), large_frame()):
        assert not undefined(jit.machine_code(text, target))


@pytest.mark.parametrize("target", [WINDOWS, WINDOWS_ON_ARM], ids=lambda target: target.cpu)
def test_a_large_frame_touches_each_page_as_windows_demands(target):
    assembly = jit.assembly(large_frame(), target)
    steps = ("subq\t$4096, %rsp", "movq\t$0, (%rsp)") if target.x86 else ("sp, sp, #1, lsl #12", "xzr, [sp]")
    assert all(step in assembly for step in steps)


def call_as_windows_does(objects, *arguments):
    """Runs `run`. In place of None it gets the function `put`."""
    caller = """
        define internal win64cc void @put(ptr %to, i64 %value) {
            store i64 %value, ptr %to
            ret void
        }
        define void @caller(ptr %run) {
            call win64cc void %run(ARGUMENTS)
            ret void
        }"""
    words = ", ".join("ptr @put" if word is None else f"i64 {word}" for word in arguments)
    with locks.compiling:
        library = jit.Library(host(), *objects, jit.machine_code(caller.replace("ARGUMENTS", words), host()))
    ctypes.CFUNCTYPE(None, ctypes.c_int64)(library.address("caller"))(library.address("run"))


@on_x86_linux
def test_code_for_windows_calls_and_is_called_by_its_convention(traced):
    target, result = Target.describe(WINDOWS.triple, host().cpu, host().features), np.zeros(1, np.int64)
    call_as_windows_does([jit.machine_code(large_frame(), target)], None, result.ctypes.data)
    assert result[0] == sum(range(2560))

    for size in (4, 100):  # the first is inlined
        x, y = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
        executable = pipeline.compile_unit(CompileUnit(traced(lambda x: (x @ x).tanh(), x)), target, 2)
        arena = aligned_zeros(executable.arena_bytes)
        table = np.array([arena.ctypes.data, x.ctypes.data, 0, y.ctypes.data])
        call_as_windows_does(marshal.loads(executable.code), table.ctypes.data, 1, 0, 0)
        np.testing.assert_allclose(y, np.tanh(x @ x), atol=1e-4)


@pytest.mark.parametrize(("vendor", "name"), [("Microsoft MPI", "msmpi.dll"), ("Intel MPI", "impi.dll")])
def test_windows_is_asked_for_the_library_of_mpi_itself(vendor, name, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(ctypes, "CDLL", str)
    assert collectives._library(SimpleNamespace(get_vendor=lambda: (vendor, (1, 0, 0)))) == name
    with pytest.raises(RuntimeError, match="uses DeinoMPI"):
        collectives._library(SimpleNamespace(get_vendor=lambda: ("DeinoMPI", (1, 0, 0))))


def test_a_core_gets_its_share_of_each_data_cache(tmp_path):
    """Two hyperthreads a core, and four cores to a second-level cache."""
    caches = [(1, "Data", "48K", "3"), (1, "Instruction", "64K", "3"), (2, "Unified", "4096K", "00,000000ff")]
    for number, fields in enumerate([*caches, (3, "Unified", "32768K", "ff"), (2, "Unified", "", "1")]):
        (folder := tmp_path / f"cache/index{number}").mkdir(parents=True)
        for name, field in zip(("level", "type", "size", "shared_cpu_map"), fields, strict=True):
            (folder / name).write_text(f"{field}\n")
    (tmp_path / "topology").mkdir()
    (tmp_path / "topology/thread_siblings").write_text("3\n")
    assert cache_sizes(tmp_path) == {1: 48 << 10, 2: 1 << 20}
    assert cache_sizes(tmp_path / "another system") == {}


def test_a_family_with_four_pipes_keeps_more_sums_in_flight():
    assert MACOS.costs.busy_accumulators == 2 * WINDOWS.costs.busy_accumulators

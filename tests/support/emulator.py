"""Runs programs that are compiled for AArch64 under qemu, in place of the host's own.

For each call, a file holds the table of pointers and a copy of every array. A start routine maps that file at
a known address, and calls the program, which takes its threads' shares in turn.
"""

import marshal
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

from schuss.compiler.cpu import pipeline
from schuss.compiler.cpu.runtime import settings
from schuss.compiler.cpu.runtime.program import CpuProgram
from schuss.compiler.cpu.target import Target
from schuss.compiler.llvm import jit
from schuss.compiler.llvm.builder import I64, POINTER, IRFunction, IRModule, Value
from schuss.compiler.program import failure
from schuss.ir.storage import CACHE_LINE, aligned_zeros

LINKER, QEMU = "aarch64-linux-gnu-ld", "qemu-aarch64"
AVAILABLE = shutil.which(LINKER) and shutil.which(QEMU)
NEON = Target.describe("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")

BASE, MOST_BYTES = 1 << 36, 1 << 32
MMAP, EXIT, READ_WRITE, SHARED_FIXED = 222, 93, 0x3, 0x11
# mov x8, x6; svc #0; ret. llvmlite assembles only the host's instructions.
SYSTEM_CALL = (
    '@system = constant [3 x i32] [i32 u0xaa0603e8, i32 u0xd4000001, i32 u0xd65f03c0], section ".text"'
)


def start_routine():
    module = IRModule({"system": SYSTEM_CALL, "run": "declare void @run(ptr, i64, ptr)"})
    start = IRFunction(module, [])

    def system(number, *arguments):
        start.call(
            "system", *(start.constant(I64, n) for n in (*arguments, *[0] * (6 - len(arguments)), number))
        )

    system(MMAP, BASE, MOST_BYTES, READ_WRITE, SHARED_FIXED)  # of standard input
    repeats = start.constant(I64, BASE).convert("inttoptr", POINTER)
    start.call("run", repeats.offset(8), repeats.load(I64), Value(start, POINTER, "null"))
    system(EXIT)
    module.define(start, "_start")
    return jit.machine_code(module.text(jit.ATTRIBUTES), NEON)


def span(array):
    """The bytes from an array's lowest address to its highest."""
    low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    return np.ctypeslib.as_array((np.ctypeslib.as_ctypes_type(np.uint8) * (high - low)).from_address(low))


class EmulatedProgram(CpuProgram):
    def _prepare(self):
        self._target, self._layouts, self._folder = (
            settings.current_target(),
            None,
            tempfile.TemporaryDirectory(),
        )

    def _link(self):
        self._executable = pipeline.compile_unit(self._unit, self._target, settings.get_num_threads())
        for slot, strides, size in self._executable.moves:
            self._unit.storages[slot].move(strides, size)
        self._layouts, self._arena = self._unit.layouts(), aligned_zeros(self._executable.arena_bytes)
        objects = {
            f"{n}.o": code for n, code in enumerate([start_routine(), *marshal.loads(self._executable.code)])
        }
        for name, code in objects.items():
            Path(self._folder.name, name).write_bytes(code)
        subprocess.run([LINKER, "-o", "program", *objects], cwd=self._folder.name, check=True)

    def __call__(self, *arguments, repeat=1):
        if self._layouts != self._unit.layouts():
            self._link()
        graph, storages, given = self._unit.graph, self._unit.storages, iter(arguments)
        inputs = [storages[n].array if n in storages else next(given) for n in range(len(graph.inputs))]
        outputs = [np.empty(node.shape, node.dtype) for node in graph.outputs]
        self._run([self._arena, *inputs, self._unit.constants, *outputs], repeat)
        record = self._arena[: 8 * (1 + 2 * len(self._executable.checks))].view(np.int64)
        if record[0]:
            raise failure(record, self._executable.checks)
        return outputs

    def _run(self, arrays, repeat):
        spans, starts, end = list(map(span, arrays)), [], 8 * (1 + len(arrays))
        for own in spans:  # each keeps its place within a line, and has room around it for a padded row's end
            starts.append(end + 2 * CACHE_LINE + (own.ctypes.data - end) % CACHE_LINE)
            end = starts[-1] + own.size
        before = np.zeros(end + 2 * CACHE_LINE, np.uint8)
        words = before[: 8 * (1 + len(arrays))].view(np.int64)
        words[0] = repeat
        for place, (array, own, start) in enumerate(zip(arrays, spans, starts, strict=True), 1):
            words[place] = BASE + start + array.ctypes.data - own.ctypes.data
            before[start : start + own.size] = own

        memory = Path(self._folder.name, "memory")
        before.tofile(memory)
        with memory.open("r+b") as file:
            subprocess.run([QEMU, "-cpu", "max", "program"], stdin=file, cwd=self._folder.name, check=True)
        after = np.fromfile(memory, np.uint8)
        for own, start in zip(spans, starts, strict=True):
            new, old = after[start : start + own.size], before[start : start + own.size]
            own[new != old] = new[new != old]  # since read-only arrays, and interleaved ones, are among them

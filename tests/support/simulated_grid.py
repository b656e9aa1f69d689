"""Runs the GPU's kernels on the host, in place of NVIDIA's driver.

The same LLVM IR is compiled for the CPU. Each thread of a block has a stack of its own, and runs alone as far
as the next barrier. Threads and blocks take turns now forwards and now backwards, so a missing barrier or a
dependence between blocks gives a wrong result. Shared memory starts as NaN. By the clock, a block takes 1 µs.
"""

import ctypes
import itertools
import re
import threading
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np

from schuss.compiler.cpu.target import host
from schuss.compiler.cuda.target import BLOCK, SHARED_BYTES, WARP, Gpu
from schuss.compiler.llvm import jit
from schuss.ir import nccl

STACK_BYTES = 64 << 10

SCHEDULER = f"""
@tid = internal global i32 0
@ctaid = internal global i32 0
@shared = internal global ptr null
@kernel = internal global ptr null
@arguments = internal global ptr null
@finished = internal global i32 0
@rewind = internal global i32 0
@clock = internal global i64 0
@scheduler = internal global ptr null
@stacks = internal global [{BLOCK} x ptr] zeroinitializer

define internal void @switch(ptr %saved, ptr %stack) noinline noredzone {{
  call void asm sideeffect "pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15;
    leaq 1f(%rip), %rax; pushq %rax; movq %rsp, (%rdi); movq %rsi, %rsp; retq;
    1: popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp",
    "{{rdi}},{{rsi}},~{{rax}},~{{memory}}"(ptr %saved, ptr %stack)
  ret void
}}

define internal void @barrier() noinline {{
  %tid = load i32, ptr @tid
  %own = getelementptr ptr, ptr @stacks, i32 %tid
  %scheduler = load ptr, ptr @scheduler
  call void @switch(ptr %own, ptr %scheduler)
  ret void
}}

; The warp's threads take another turn each, before any other warp goes on.
define internal void @wait_for_warp() {{
  store i32 {WARP}, ptr @rewind
  call void @barrier()
  ret void
}}

define internal void @thread() {{
  %kernel = load ptr, ptr @kernel
  %arguments = load ptr, ptr @arguments
  call void %kernel(ptr %arguments)
  %counted = atomicrmw add ptr @finished, i32 1 monotonic
  call void @barrier()
  unreachable
}}

; Returns how many threads end in the first round in which any does.
define i32 @run_block(ptr %kernel, ptr %arguments, ptr %memory, ptr %shared, i32 %block, i32 %shuffle) {{
entry:
  store ptr %kernel, ptr @kernel
  store ptr %arguments, ptr @arguments
  store ptr %shared, ptr @shared
  store i32 %block, ptr @ctaid
  store i32 0, ptr @finished
  %before = atomicrmw add ptr @clock, i64 1000 monotonic
  br label %prepare
prepare:
  %made = phi i32 [0, %entry], [%more, %prepare]
  %more = add i32 %made, 1
  %end = getelementptr [{STACK_BYTES} x i8], ptr %memory, i32 %more
  %top = getelementptr i8, ptr %end, i32 -16
  store ptr @thread, ptr %top
  %slot = getelementptr ptr, ptr @stacks, i32 %made
  store ptr %top, ptr %slot
  %ready = icmp eq i32 %more, {BLOCK}
  br i1 %ready, label %resume, label %prepare
resume:
  %turn = phi i32 [0, %prepare], [%next, %resume]
  %tid = xor i32 %turn, %shuffle
  store i32 %tid, ptr @tid
  %own = getelementptr ptr, ptr @stacks, i32 %tid
  %stack = load ptr, ptr %own
  call void @switch(ptr @scheduler, ptr %stack)
  %following = add i32 %turn, 1
  %lane = urem i32 %following, {WARP}
  %last = icmp eq i32 %lane, 0
  %asked = load i32, ptr @rewind
  %back = select i1 %last, i32 %asked, i32 0
  %left = sub i32 %asked, %back
  store i32 %left, ptr @rewind
  %after = sub i32 %following, %back
  %next = urem i32 %after, {BLOCK}
  %finished = load i32, ptr @finished
  %some = icmp ne i32 %finished, 0
  %round = icmp eq i32 %after, {BLOCK}
  %done = and i1 %some, %round
  br i1 %done, label %leave, label %resume
leave:
  ret i32 %finished
}}
"""

SUMS = "{float, float, float, float}"

# After the PTX manual's figures of the fragments of mma.m16n8k16. A word holds two neighbouring terms.
TENSOR_CORES = f"""
@words = internal global [{WARP} x [6 x i32]] zeroinitializer

define internal i32 @rounded(float %x) {{
  %bits = bitcast float %x to i32
  %high = lshr i32 %bits, 16
  %odd = and i32 %high, 1
  %half = add i32 %odd, 32767
  %sum = add i32 %bits, %half
  %nearest = lshr i32 %sum, 16
  %nan = fcmp uno float %x, %x
  %result = select i1 %nan, i32 32767, i32 %nearest
  ret i32 %result
}}

define internal i32 @pair(float %a, float %b) noinline {{
  %high = call i32 @rounded(float %a)
  %low = call i32 @rounded(float %b)
  %shifted = shl i32 %high, 16
  %word = or i32 %shifted, %low
  ret i32 %word
}}

define internal float @term(i32 %group, i32 %k, i32 %first, i32 %spacing) {{
  %pair = lshr i32 %k, 1
  %member = urem i32 %pair, 4
  %base = mul i32 %group, 4
  %lane = add i32 %base, %member
  %half = udiv i32 %k, 8
  %skipped = mul i32 %half, %spacing
  %register = add i32 %first, %skipped
  %within = urem i32 %k, 2
  %place = getelementptr [6 x [2 x i16]], ptr @words, i32 %lane, i32 %register, i32 %within
  %short = load i16, ptr %place
  %wide = zext i16 %short to i32
  %bits = shl i32 %wide, 16
  %value = bitcast i32 %bits to float
  ret float %value
}}

define internal float @sum(i32 %lane, i32 %lower, i32 %odd, float %start) {{
entry:
  %row = udiv i32 %lane, 4
  %member = urem i32 %lane, 4
  %even = mul i32 %member, 2
  %column = add i32 %even, %odd
  br label %loop
loop:
  %k = phi i32 [0, %entry], [%next, %loop]
  %total = phi float [%start, %entry], [%more, %loop]
  %a = call float @term(i32 %row, i32 %k, i32 %lower, i32 2)
  %b = call float @term(i32 %column, i32 %k, i32 4, i32 1)
  %product = fmul float %a, %b
  %more = fadd float %total, %product
  %next = add i32 %k, 1
  %done = icmp eq i32 %next, 16
  br i1 %done, label %leave, label %loop
leave:
  ret float %more
}}

define internal {SUMS} @mma(i32 %w0, i32 %w1, i32 %w2, i32 %w3, i32 %w4, i32 %w5,
    float %c0, float %c1, float %c2, float %c3) noinline {{
  %tid = load i32, ptr @tid
  %lane = urem i32 %tid, {WARP}
  {" ".join(f"%p{n} = getelementptr [6 x i32], ptr @words, i32 %lane, i32 {n}" for n in range(6))}
  {" ".join(f"store i32 %w{n}, ptr %p{n}" for n in range(6))}
  call void @wait_for_warp()
  {" ".join(f"%d{n} = call float @sum(i32 %lane, i32 {n // 2}, i32 {n % 2}, float %c{n})" for n in range(4))}
  call void @wait_for_warp()
  %r0 = insertvalue {SUMS} poison, float %d0, 0
  {" ".join(f"%r{n} = insertvalue {SUMS} %r{n - 1}, float %d{n}, {n}" for n in range(1, 4))}
  ret {SUMS} %r3
}}
"""

HOST_FORMS = {
    r"(declare .*@llvm\.nvvm|call void @llvm\.nvvm\.griddepcontrol|@shared\d+ =).*": "",
    r"call i32 @llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x\(\)": r"load i32, ptr @\1",
    r"call i64 @llvm\.nvvm\.read\.ptx\.sreg\.globaltimer\(\)": "load i64, ptr @clock",
    r"@llvm\.nvvm\.barrier.*": "@barrier()",
    r"@llvm\.nvvm\.mma[\w.]*": "@mma",
    r"@llvm\.nvvm\.ff2bf16x2\.rn": "@pair",
    r"<2 x bfloat>": "i32",
    r"addrspacecast \(ptr addrspace\(3\) @shared\d+ to ptr\)": "%shared",
    r"entry:": "entry:\n%shared = load ptr, ptr @shared",
    r"ptx_kernel": "internal",
    r"attributes #0 = .*": f"attributes #0 = {{ {jit.ATTRIBUTES} }}",
}


def assemble(text, gpu):
    """Each kernel gains a caller that takes its pointers from an array."""
    llvm.initialize_native_asmparser()
    callers = []
    for name, parameters in re.findall(r"ptx_kernel void @(\w+)\((.*?)\)", text):
        loads = [
            f"%p{n} = getelementptr ptr, ptr %all, i32 {n}\n%a{n} = load {type}, ptr %p{n}"
            for n, type in enumerate(re.findall("ptr|i64", parameters))
        ]
        call = f"call void @{name}({parameters})"
        callers += [f"define void @call_{name}(ptr %all) {{", *loads, call, "ret void }"]
    for pattern, form in HOST_FORMS.items():
        text = re.sub(pattern, form, text)
    return jit.machine_code("\n".join([text, SCHEDULER, TENSOR_CORES * ("@mma(" in text), *callers]), host())


def memory_at(address, shape, dtype, strides=None):
    interface = {"data": (address, False), "shape": shape, "typestr": np.dtype(dtype).str, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))


class SimulatedDriver:
    def __init__(self):
        self.gpu, self.cublas = Gpu(capability=90, sm_count=132), self
        self.waits = 0
        self._lock, self._turns = threading.RLock(), itertools.count()
        self._stacks = np.empty(BLOCK * STACK_BYTES, np.uint8)
        self._shared = np.empty(SHARED_BYTES, np.uint8)

    def enter(self):
        pass

    def load(self, code):
        return jit.Library(host(), code)

    def pinned(self, size):
        return np.full(size, 0xFF, np.uint8)

    def record(self, work):
        with self._lock:
            self._recorded = []
            work()
            return self._recorded

    def launch(self, module, name, blocks, pointers, numbers, early):
        assert all(pointer % 16 == 0 for pointer in pointers)
        signature = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4, *[ctypes.c_int32] * 2)
        run_block, kernel = signature(module.address("run_block")), module.address(f"call_{name}")
        arguments = (ctypes.c_void_p * (len(pointers) + len(numbers)))(*pointers, *numbers)
        memory = self._stacks.ctypes.data, self._shared.ctypes.data

        def run():
            for block in range(blocks)[:: (1, -1, -1)[next(self._turns) % 3]]:
                self._shared[:] = 0xFF
                together = run_block(kernel, arguments, *memory, block, next(self._turns) % 2 * (BLOCK - 1))
                assert together == BLOCK, "Only some threads reached a barrier."

        self._recorded.append(run)

    def multiply(self, gemm, pointers, workspace, precision):
        """As cuBLAS's manual defines a strided, batched product."""
        m, n, k, size = gemm.m, gemm.n, gemm.k, gemm.itemsize

        def matrices(pointer, shape, transposed, pitch, stride):
            assert pitch >= shape[transposed]
            steps = (pitch * size, size) if transposed else (size, pitch * size)
            return memory_at(pointer, (gemm.batch, *shape), f"f{size}", (stride * size, *steps))

        a, b, c = map(matrices, pointers, [(m, k), (k, n), (m, n)], *gemm[-3:])
        self._recorded.append(np.errstate(all="ignore")(lambda: np.copyto(c, a @ b)))

    def all_reduce(self, *arguments):
        self._recorded.append(lambda: nccl.all_reduce(*arguments, stream=0))

    def upload(self, address, source):
        memory_at(address, source.shape, source.dtype)[...] = source

    def run(self, graph):
        with self._lock:
            for node in graph:
                node()

    def download(self, target, address):
        self.waits += 1
        target[...] = memory_at(address, target.shape, target.dtype)

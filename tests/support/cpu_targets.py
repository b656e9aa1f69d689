"""The processors that the CPU back end's tests compile for, and the seeds of their random graphs."""

import dataclasses
import os
import re

from schuss.compiler import Program
from schuss.compiler.cpu.runtime import settings
from schuss.compiler.cpu.target import Target

FIRST, SEEDS = int(os.environ.get("FUZZ_FIRST", "0")), int(os.environ.get("FUZZ_SEEDS", "80"))
TARGETS = {
    "avx512": Target.describe("x86_64-unknown-linux-gnu", "znver5", "+avx512vl"),
    "avx2": Target.describe("x86_64-unknown-linux-gnu", "haswell", "+avx2"),
    "macos": Target.describe("arm64-apple-darwin", "apple-m1", "+neon"),
}


def targets():
    """LLVM splits vectors that are wider than the processor's, so every width's code runs anywhere.

    Tiny caches bring blocking, packing and strips to small arrays.
    """
    host = settings.current_target()
    if not host.x86:
        return [
            host,
            *(dataclasses.replace(host, l1_bytes=256, l2_bytes=size) for size in (4096, 8192, 2048)),
        ]
    avx2 = Target.describe(host.triple, "haswell", "+avx2,+fma") if "+avx2" in host.features else host
    return [
        host,
        dataclasses.replace(avx2, l1_bytes=256, l2_bytes=4096),
        dataclasses.replace(host, vector_bytes=64, registers=32, l1_bytes=256, l2_bytes=8192),
        dataclasses.replace(host, vector_bytes=16, registers=32, l1_bytes=256, l2_bytes=2048),
    ]


def compiled(case, seed, threads):
    settings.set_num_threads(threads)
    with settings.compiling_for(targets()[seed % 4]):
        return Program(case.graph)


def loops_of_products(assembly):
    loops = re.findall(r"^(\S+):.*\n((?:\t.*\n)*?)\t\S+\s+\1\n", assembly, re.MULTILINE)
    return [body for _, body in loops if re.search("vfmadd|fmla|vdpbf16ps|bfdot", body)]

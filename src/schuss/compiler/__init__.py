"""Turns a graph into a program of native code."""

from schuss.compiler.cpu.runtime.settings import get_num_threads, set_num_threads
from schuss.compiler.program import Program

__all__ = ["Program", "get_num_threads", "set_num_threads"]


def _cpu() -> type[Program]:
    from schuss.compiler.cpu.runtime.program import CpuProgram

    return CpuProgram


def _cuda() -> type[Program]:
    from schuss.compiler.cuda.runtime.program import CudaProgram

    return CudaProgram


def _buckets() -> type[Program]:
    from schuss.compiler.buckets.program import BucketedProgram

    return BucketedProgram


Program.back_ends.update(cpu=_cpu, cuda=_cuda, buckets=_buckets)

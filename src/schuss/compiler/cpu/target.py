"""What the CPU back end needs to know of a processor."""

from dataclasses import dataclass, field
from functools import cache

from schuss.compiler.cpu.cost_model import CpuCostModel


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    l2_bytes: int  # the least that processors with these vectors have for each core
    costs: CpuCostModel = field(default_factory=CpuCostModel)

    @staticmethod
    def describe(triple: str, cpu: str, features: str) -> "Target":
        enabled = features.split(",")
        if "+avx512vl" in enabled:
            return Target(triple, cpu, features, vector_bytes=64, registers=32, l2_bytes=1 << 20)
        if "+avx2" in enabled:
            return Target(triple, cpu, features, vector_bytes=32, registers=16, l2_bytes=512 << 10)
        registers = 16 if triple.startswith("x86") else 32
        return Target(triple, cpu, features, vector_bytes=16, registers=registers, l2_bytes=512 << 10)

    @property
    def fast_bfloat16(self) -> bool:
        """Whether its bfloat16 dot product beats two multiply-adds. Intel's and Apple's do not."""
        enabled = self.features.split(",")
        if self.x86:
            return "+avx512bf16" in enabled and "+sse4a" in enabled  # the second is AMD's alone
        return "+bf16" in enabled and "apple" not in self.cpu

    @property
    def fused_multiply_add(self) -> bool:
        return not self.x86 or "+fma" in self.features.split(",")

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def lanes(self) -> int:
        """How many float32 a vector holds."""
        return self.vector_bytes // 4


@cache
def host() -> Target:
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features().flatten()
    return Target.describe(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)

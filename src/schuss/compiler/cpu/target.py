"""What the CPU back end needs to know of a processor."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from schuss.compiler.cpu.cost_model import CpuCostModel, costs_for

# Always the first core, and not the one that we run on: sizes bear on the order of sums, and so on the bits.
_FIRST_CORE = Path("/sys/devices/system/cpu/cpu0")
_PLAUSIBLE_BYTES = {1: (16 << 10, 128 << 10), 2: (256 << 10, 2 << 20)}  # virtual machines may invent others


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    l2_bytes: int  # for each core
    l1_bytes: int = 32 << 10
    costs: CpuCostModel = field(default_factory=CpuCostModel)

    @staticmethod
    def describe(triple: str, cpu: str, features: str) -> "Target":
        """With the smallest caches that such processors commonly have."""
        enabled, x86 = features.split(","), triple.startswith("x86")
        vector_bytes = 64 if "+avx512vl" in enabled else 32 if "+avx2" in enabled else 16
        registers = 16 if x86 and vector_bytes < 64 else 32
        l2_bytes = 1 << 20 if vector_bytes == 64 or "apple" in cpu else 512 << 10
        l1_bytes = 32 << 10 if x86 else 64 << 10
        return Target(triple, cpu, features, vector_bytes, registers, l2_bytes, l1_bytes, costs_for(cpu))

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
    target = Target.describe(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    sizes = cache_sizes(_FIRST_CORE)
    return replace(target, l1_bytes=sizes.get(1, target.l1_bytes), l2_bytes=sizes.get(2, target.l2_bytes))


def cache_sizes(core: Path) -> dict[int, int]:
    """A core's share of the data cache at each level, in bytes, as far as Linux tells."""

    def count(mask: Path) -> int:
        return int(mask.read_text().replace(",", ""), 16).bit_count()

    sizes = {}
    for folder in core.glob("cache/index*"):
        with suppress(OSError, ValueError, KeyError, ZeroDivisionError):
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            least, most = _PLAUSIBLE_BYTES[int(level)]
            cores = max(1, count(folder / "shared_cpu_map") // count(core / "topology/thread_siblings"))
            if kind != "Instruction":
                sizes[int(level)] = min(max(int(size.removesuffix("K")) * 1024 // cores, least), most)
    return sizes

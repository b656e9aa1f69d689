"""What the generator needs to know of a GPU."""

from typing import NamedTuple

from schuss.compiler.cuda.cost_model import CudaCostModel

BLOCK = 256  # threads, in every kernel, so that any kernels can share a launch
RESIDENT = 2  # blocks that are sure to fit on an SM at once. It caps their registers.
WARP = 32
SHARED_BYTES = 48 << 10
VECTOR_BYTES = 16  # the widest load. Every buffer starts on a multiple of it.


class Gpu(NamedTuple):
    capability: int  # 90 for an H100
    sm_count: int  # streaming multiprocessors
    costs: CudaCostModel = CudaCostModel()
    bfloat16: bool = False  # products may run on tensor cores, which round their factors

    @property
    def triple(self) -> str:
        return "nvptx64-nvidia-cuda"

    @property
    def cpu(self) -> str:
        """The driver translates PTX for any later GPU too."""
        return f"sm_{max(known for known in (75, 80, 90) if known <= self.capability)}"

    @property
    def features(self) -> str:
        return "+ptx80"

    @property
    def dependent_launch(self) -> bool:
        """Programmatic dependent launch: a launch can be set up while the one before it still runs."""
        return self.capability >= 90

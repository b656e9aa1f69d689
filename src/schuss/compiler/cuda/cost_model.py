"""Every tuning constant of the GPU back end. A `Gpu` carries them, so they are part of a program's key."""

from typing import NamedTuple

from schuss.compiler.cost_model import BlockingCosts


class CudaCostModel(NamedTuple):
    """Prices and limits, by the pass that reads them. Times are nanoseconds, estimated for an H100."""

    launch: float = 1300
    blocking: BlockingCosts = BlockingCosts(min_region=1 << 28, block=1 << 26, problems=1)
    # normalize and gemm_match
    max_inlined_scalar: int = 8  # expressions in a scalar that each of its readers computes for itself
    min_cublas_products: int = 1 << 28  # multiply-adds
    min_cublas_side: int = 128
    # split_k
    chunk_counts: tuple[int, ...] = (4, 16, 64, 256, 1024)
    min_chunk: int = 64  # terms
    max_split_results: int = 1 << 21
    min_split_time: float = 2600  # a quicker kernel stays whole
    split_launch: float = 650  # for the kernel that combines the chunks, which often shares a launch
    # mapping and mapping_search
    indirect_distance: int = 4096  # rows that are reached through an index count as this many rows apart
    max_tile: int = 16  # along one axis
    max_registers: int = 112  # for a thread's loaded values and accumulators
    max_operations: int = 640  # in the main loop's body, once it is tiled and unrolled
    max_loads: int = 64  # values that this body has in flight
    max_unroll: int = 16
    max_epilogue_operations: int = 160  # the same three, for the epilogue's loop
    max_epilogue_accesses: int = 24
    max_epilogue_unroll: int = 8
    max_partials: int = 32  # of one result, that a thread adds up
    # tensor_cores
    min_tensor_core_side: int = 16  # rows, columns and terms
    tensor_core_instruction: int = 4  # as long as so many others
    # estimate: the price of each field of a block's `Effort`.
    start: float = 60
    wait: float = 170
    barrier: float = 30
    thread_instruction: float = 0.6
    warp_instruction: float = 0.12
    cache_cycle: float = 0.5
    fetched_byte: float = 0.015
    # launch_groups and launch_schedule
    products_per_nanosecond: float = 160  # multiply-adds on one SM, at best
    max_strip_loss: float = 3900  # how much longer a kernel may take in strips than on its own
    max_launch_kernels: int = 96
    strip_counts_tried: int = 3
    launches_tried: int = 12  # to hoist a kernel into

"""Every tuning constant of the CPU back end. A `Target` carries them, so they are part of a program's key."""

import re
from typing import NamedTuple

from schuss.compiler.cost_model import BlockingCosts


class CpuCostModel(NamedTuple):
    """Prices and limits, by the pass that reads them. A step is an iteration of a reduction's inner loop."""

    blocking: BlockingCosts = BlockingCosts(min_region=1 << 21, block=1 << 18, problems=4)
    # winograd and bf16_packing, in multiply-adds: a rewrite is made if it saves more than these come to.
    winograd_start: float = 1_000_000  # for each contraction
    winograd_element: float = 10  # for each element that is transformed
    winograd_cached_element: float = 5  # the same, if it stays in the core's cache
    winograd_weight: float = 40  # for each of the transformed weights, which come from further away
    bf16_start: float = 10_000  # for each contraction
    bf16_element: float = 8  # for each element that is converted
    bf16_min_sum: int = 16  # a shorter sum stays float32: storing its result takes most of its time
    # segments
    min_segment_width: int = 3  # elements in a row
    min_segment_elements: int = 1 << 14  # in all the terms, or in the result
    max_plain_terms: int = 512  # that are added one after another in float32
    # layout: the cycles that an element costs where it is not contiguous along the vector axis.
    transposed: float = 0.4  # if it is read through a transpose
    interleaved: float = 0.8  # if a few vectors that take turns in memory are shuffled apart or together
    gathered: float = 1.2  # if it is read lane by lane
    scattered: float = 1.8  # if it is written lane by lane
    scattered_far: float = 12  # and each lane misses the cache
    thick_strip: float = 0.15  # if vectors along the batch leave tile fusion no strips that fit the cache
    thick_strips_in_l2: int = 8  # so many of them, since a group's kernels each have their own
    across_rows: float = 0.1  # if it is a broadcast operand, and not contiguous along the reduction
    line_each: float = 0.5  # for each vector of products whose broadcasts all lie in different cache lines
    aliasing_stride: int = 512  # bytes: rows a multiple of this apart crowd a few cache sets, so are padded
    min_vector_check: int = 256  # elements: fewer are checked one by one, which compiles sooner
    min_copy_uses: int = 32  # multiply-adds for each element of an input that is copied into another layout
    # sparse
    density: float = 0.6  # the share of a ReLU's outputs that are taken not to be zero
    min_sparse_gain: float = 1  # by the estimates
    peak_loads_per_cycle: float = 2  # of vectors, if the nearest cache holds them all
    sparse_tile_start: float = 24  # cycles to enter a tile, and to mispredict its end
    masked_vector: float = 5  # cycles to bring in each vector of the sparse operand, and find its zeros
    checked_vector: float = 3.5  # and to pack each of the other's, and see that it is finite
    sparse_panel_share: float = 0.75  # of the nearest cache, at most
    sparse_rows: int = 512  # that read one panel
    sparse_rows_ahead: int = 2  # to the one whose epilogue is prefetched
    # split_k
    min_chunk: int = 256  # steps in a chunk of a long reduction with few results
    max_chunk: int = 1024  # the same, with many results
    min_chunks: int = 3  # a reduction is long if it has more chunks than this
    min_short_chunk: int = 64  # steps in a chunk, where that gives each thread its own
    operands_per_partial: float = 4  # what a chunk of whole images aims to read, for each byte that it writes
    max_partial_bytes: int = 8 << 20  # of all those chunks: they may be kept until the step's end
    shared_chunks: int = 16  # threads for which to provide: the cuts must not depend on their real number
    # partition, tile_fusion and barriers, in cycles.
    barrier: float = 600  # for each access that needs one, times the logarithm of the number of threads
    remote_byte: float = 0.2  # for each byte that another thread wrote
    far_line: float = 10  # for each line that is looked up in a buffer too large for the core's cache
    false_sharing: float = 15  # for each place where two threads' stores meet
    fused_byte: float = 0.08  # saved by each byte that fusion keeps in the core's own cache
    reread_byte: float = 0.03  # for each byte that every strip reads again; arithmetic hides most of that
    min_thread_work: float = 15_000  # for each thread, times the logarithm of their number
    min_scaling: float = 0.2  # n times the threads must be faster by n to this power
    max_superstep: float = 500_000  # a longer one is cut, since memory is reused only between supersteps
    max_superstep_groups: int = 128  # in fusion groups: it lies within one function, which LLVM wants short
    max_put_off: int = 8  # kernels that tile fusion moves behind a group, so that it can go on
    max_put_off_bytes: int = 8 << 20  # that they may read
    max_local_growth: float = 1.5  # of a buffer's memory, if each partition gets its own block
    strips_in_l2: int = 2  # so many strips of one kernel must fit the second-level cache
    # register_tile: the model of a core that ranks register tiles.
    operations_per_cycle: float = 2  # vector instructions
    loads_per_cycle: float = 1.5  # from the nearest cache
    latency: float = 4.5  # cycles before an accumulator can be added to again
    busy_accumulators: int = 8  # that it takes to hide this latency
    max_accumulators: int = 4  # independent ones, for each result of a kernel that has few
    vector_traffic: float = 1 / 4  # cycles that loading a vector adds to a step
    scalar_traffic: float = 1 / 24  # the same for a scalar
    line_traffic: float = 1 / 2  # the same for a scalar that needs a cache line of its own
    horizontal_sum: int = 3  # cycles to combine one vector's lanes
    packed_vector: float = 2  # cycles to bring in each vector of a contraction's operand
    tile_start: float = 12  # cycles to enter and leave a tile
    tile_shape: float = 0.005  # the fraction of its time that each further shape adds, as code to compile
    tile_spread: float = 0.03  # the same for each axis further out, which spreads it over more memory
    # register_tile, loop_plan and epilogue: limits on unrolling.
    max_unrolled_by_4: int = 12  # instructions in an elementwise kernel that takes four vectors at a time
    max_unrolled_by_2: int = 48  # and in one that takes two
    max_tile_instructions: int = 96  # in a step of a tile, except in a contraction
    max_unrolled_instructions: int = 64  # in all the steps that are unrolled, except in a contraction
    max_unrolled_products: int = 40  # the same for a contraction, in multiply-adds
    max_unrolled_steps: int = 4  # of a loop that is not unrolled whole
    max_epilogue_instructions: int = 160  # a longer epilogue loops over the tile's rows
    # caches: blocking and packing.
    blocks_in_l2: int = 4  # so many blocks of the vector operand must fit the second-level cache
    min_panel_uses: int = 16  # tiles that must read a panel, to repay packing one that needs no transpose
    max_row_block_bytes: int = 4 << 20  # a larger broadcast operand is cut into blocks of rows
    min_row_block_tiles: int = 48  # in such a block
    min_row_uses: int = 8  # panels that a transposed broadcast operand must meet, to repay packing it
    max_whole_sum: int = 768  # steps: a longer contraction is summed in blocks
    sum_block: int = 512  # of at most so many
    summed_columns: int = 1024  # whose partial sums are kept from one such block to the next
    transposed_block: int = 64  # elements of each row that a transposing kernel takes before it moves on
    # Prefetching, in caches and in code generation.
    far_stride: int = 256  # bytes from step to step, from which on a broadcast operand is prefetched
    steps_ahead: int = 16  # how far ahead that is
    min_bytes_ahead: int = 1024  # the same for the rows of an image that is read as vectors
    min_prefetched_bytes: int = 48 << 10  # of an array that is prefetched for the epilogue
    min_prefetch_steps: int = 16  # in the reduction that runs meanwhile
    epilogue_bytes_ahead: int = 4096  # how far ahead they are prefetched if it is shorter
    max_prefetch_burst: int = 1536  # bytes of the next block, by one tile
    min_prefetch_gap: int = 4  # iterations between the prefetches for two rows of a tile
    min_queue_cycles: float = 5000  # in a strip of a contraction that prefetches for later kernels
    max_queued_lines: int = 12  # that each of its tiles prefetches
    max_queue_waste: float = 6  # the bytes prefetched for each that a kernel touches
    gather_row_bytes: int = 512  # the most that is prefetched of each row of a gather
    gather_bytes_ahead: int = 1024  # how far ahead that is
    gather_rows_ahead: int = 8  # and at most, in rows
    segment_terms_ahead: int = 8  # how far ahead the rows of a segment's terms are prefetched
    # effort, entry and parallel_compile: the time that LLVM takes.
    max_inlined_cycles: float = 2000  # a program this short is bound by latency, so its kernels are inlined
    max_optimised_calls: int = 64  # optimising the caller of more takes longer than compiling its kernels
    max_outlined_calls: int = 128  # after so many, the next superstep starts a new function
    unoptimised_share: float = 0.003  # of a step's cycles: the shortest kernels, up to this, get no effort
    low_effort_share: float = 0.4  # and up to this, a low one
    min_submodule: int = 30_000  # characters of IR, since it takes LLVM milliseconds to set up
    streamed_submodule: int = 120_000  # as soon as so many are written, another thread compiles them
    # thread_pool and thread_tuner
    spins_before_steal: int = 128  # by an idle thread: time for a partition's owner to begin it
    spins_before_yield: int = 2048  # by a waiting thread
    yields_before_sleep: int = 12  # by an idle worker
    sample_seconds: float = 0.01  # over which the current mode is timed
    trial_seconds: float = 0.003  # over which the other is, after as long again to warm it up
    short_step_cycles: float = 200_000  # about what it takes to wake a worker
    long_run_seconds: float = 0.02  # a run of the program this long hides that warm-up, and gets none
    first_backoff: int = 128  # the time until a team's first trial, as a multiple of what that would lose
    max_backoff: int = 256  # the same between trials
    stale_ratio: float = 1.4  # a run time that moves by this factor calls for a new trial


# Where a family, as LLVM names it, differs from the defaults, which were measured on Zen 3 and Zen 5.
_FAMILIES = {
    "znver5": CpuCostModel(transposed=0.8),
    # The others follow from the makers' descriptions, and are not measured.
    # It takes each 512-bit instruction as two halves.
    "znver4": CpuCostModel(operations_per_cycle=1, loads_per_cycle=1, peak_loads_per_cycle=1),
    # A multiply-add with an indexed address takes two of the four places that a cycle has.
    "haswell|broadwell|skylake.*|cascadelake|cooperlake": CpuCostModel(peak_loads_per_cycle=1.7),
    # Four pipes for multiply-adds, of four cycles each, and three for loads.
    r"apple-.*|neoverse-v\d.*|cortex-x\d.*|oryon-\d|grace": CpuCostModel(
        operations_per_cycle=4,
        loads_per_cycle=2.5,
        peak_loads_per_cycle=3,
        min_sparse_gain=1.3,
        latency=4,
        busy_accumulators=16,
    ),
}


def costs_for(cpu: str) -> CpuCostModel:
    return next((costs for family, costs in _FAMILIES.items() if re.fullmatch(family, cpu)), CpuCostModel())

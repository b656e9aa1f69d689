"""Every tuning constant of the passes that all back ends share."""

from typing import NamedTuple

from schuss.ir import primitives as p
from schuss.ir.primitives import Primitive


class SharedCostModel(NamedTuple):
    """Prices and limits, by the pass that reads them. Prices are roughly vector instructions."""

    # Of each operation that takes more than one. The back ends' estimates start from these too.
    operations: dict[Primitive, int]
    # conv_grad
    max_padding_waste: float = 1.3  # times the arithmetic that a convolution replaces
    max_convolutions: int = 16  # that one strided gradient may become
    # hoist: the rows of a value that leaves a loop fit either bound
    max_hoisted_elements: int = 1 << 22
    max_hoisted_growth: int = 4  # times those of the largest value that the loop reads or stacks anyway
    # sparse_updates
    min_sparse_elements: int = 1 << 14  # a pass over a smaller array costs less than the further kernels
    min_rows_per_index: int = 4  # and so does one over an array with fewer rows than this for each index
    min_hoisted_sum: int = 24  # A product of fewer terms costs less than storing and loading its result.
    # lookups
    min_lookups_per_row: int = 4
    min_table_width: int = 32  # products for each element that is gathered or scattered instead
    # materialize
    min_regathered: int = 1 << 18  # elements of rows that repeat, from which on each reader gathers them anew
    max_recomputed: int = 5  # the price of an element that several kernels compute for themselves
    max_recomputed_scalar: int = 30  # paid once in each kernel, and it may spare the threads a barrier
    min_finished_early: int = 1 << 15  # elements of a product whose epilogue computes for later kernels
    max_copies: int = 6  # of one computation
    max_depth: int = 48  # of an expression
    # fuse
    max_expressions: int = 160  # in a fused kernel
    max_siblings: int = 8  # earlier reductions of the same buffer that a reduction tries to join

    def of(self, op: Primitive) -> int:
        return self.operations.get(op, 1)


SHARED_COSTS = SharedCostModel(
    dict.fromkeys((p.DIV, p.SQRT, p.GATHER), 8)
    | dict.fromkeys((p.EXP, p.EXPM1, p.LOG, p.LOG1P, p.TANH), 16)
    | dict.fromkeys((p.ERF, p.SIN, p.COS), 24)
    | dict.fromkeys((p.POW, p.FLOOR_DIV, p.FMOD), 64)
)


class BlockingCosts(NamedTuple):
    """Each back end has its own. Sizes are in elements, and prices are operations for one element."""

    min_region: int  # a smaller value is stored, which is faster than computing it twice
    block: int  # what one step of a sweep aims to compute of the largest value
    problems: int  # independent ones that each step keeps, for threads to share
    min_growth: float = 6  # of a seed over its operands: more than that of a transformer's hidden layer
    cheap_recomputation: float = 40  # for each element. At n times this, `min_region` is n times as large
    max_recomputation: float = 2  # times the work of storing the region
    max_traffic: float = 3  # what each step reads and writes again, in blocks
    max_cached: float = 4  # the same unit: a step that computes more works from far memory
    near: float = 2  # for moving an element that is in the cache
    far: float = 20  # and one that is not
    passes: int = 4  # that a sweep makes over its largest value

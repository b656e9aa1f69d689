"""How an epoch's rows fall into batches, and each batch to the ranks."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Self


class BatchPlan(NamedTuple):
    size: int
    whole: int  # how many batches have that size
    last: int  # the size of one more batch, or 0

    @classmethod
    def of(cls, rows: int, batch_size: int, least: int) -> Self:
        """A last batch of fewer than `least` rows joins the one before."""
        require_rows(size := min(batch_size, rows), least)
        whole, last = divmod(rows, size)
        if not 0 < last < least:
            return cls(size, whole, last)
        return cls(size, whole - 1, size + last) if whole > 1 else cls(rows, 1, 0)

    @property
    def total(self) -> int:
        return self.whole + bool(self.last)


def require_rows(size: int, least: int) -> None:
    if size < least:
        raise ValueError(
            f"The model needs batches of at least {least} rows to train, as batch norm does, "
            f"but these would have {size}."
        )


class RankSlice(NamedTuple):
    """One rank's rows of a batch."""

    first: int
    own: int
    total: int

    @classmethod
    def even(cls, total: int, rank: int, ranks: int) -> Self:
        first, stop = total * rank // ranks, total * (rank + 1) // ranks
        return cls(first, stop - first, total)

    @classmethod
    def among(cls, sizes: Sequence[int], rank: int) -> Self:
        return cls(sum(sizes[:rank]), sizes[rank], sum(sizes))

    @property
    def computed(self) -> int:
        """A rank without rows must still meet the others in every sum, so it computes one row."""
        return max(self.own, 1)


class BatchRun(NamedTuple):
    """Consecutive batches of one size. The rows of the k-th begin at `start + k * stride` in the order."""

    batches: range
    start: int
    stride: int
    rank_slice: RankSlice

    def part(self, batches: range) -> "BatchRun":
        start = self.start + (batches.start - self.batches.start) * self.stride
        return BatchRun(batches, start, self.stride, self.rank_slice)


def from_common_rows(batch_plan: BatchPlan, rank: int, ranks: int) -> Iterator[BatchRun]:
    """Every rank has all the rows in the same order, and takes its part of each batch."""
    size, whole, last = batch_plan
    for batches, total in (range(whole), size), (range(whole, whole + 1), last):
        if total:
            rank_slice = RankSlice.even(total, rank, ranks)
            yield BatchRun(batches, batches.start * size + rank_slice.first, total, rank_slice)


def from_shards(batch_plan: BatchPlan, rank: int, shard_sizes: Sequence[int]) -> Iterator[BatchRun]:
    """Each rank gives to each batch in proportion to its rows, and the batches keep their exact sizes."""
    start = 0
    for batches, sizes in _contributions(batch_plan, shard_sizes):
        rank_slice = RankSlice.among(sizes, rank)
        yield BatchRun(batches, start if rank_slice.own else 0, rank_slice.own, rank_slice)
        start += len(batches) * rank_slice.own


def _contributions(batch_plan: BatchPlan, shard_sizes: Sequence[int]) -> Iterator[tuple[range, list[int]]]:
    _, whole, last = batch_plan
    to_last = _apportioned(last, shard_sizes)
    quotas = [divmod(rows - kept, whole) for rows, kept in zip(shard_sizes, to_last, strict=True)]
    # Rows that do not divide evenly are dealt round the batches, one rank's after another's.
    turns = list(accumulate((spare for _, spare in quotas), initial=0))
    for start, stop in pairwise(sorted({whole, *(turn % whole for turn in turns)})):
        pairs = zip(quotas, turns, strict=False)
        yield range(start, stop), [least + ((start - turn) % whole < spare) for (least, spare), turn in pairs]
    if last:
        yield range(whole, whole + 1), to_last


def _apportioned(total: int, shard_sizes: Sequence[int]) -> list[int]:
    """Whole numbers in proportion to `shard_sizes`. The largest remainders are rounded up."""
    everything = sum(shard_sizes)
    parts = [total * rows // everything for rows in shard_sizes]
    by_remainder = sorted(range(len(shard_sizes)), key=lambda rank: -(total * shard_sizes[rank] % everything))
    for rank in by_remainder[: total - sum(parts)]:
        parts[rank] += 1
    return parts

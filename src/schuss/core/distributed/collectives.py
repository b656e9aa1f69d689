"""Sums tensors over the ranks of an MPI communicator, eagerly or from inside a compiled step."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from schuss.core.dispatch import apply, custom_gradient, from_numpy
from schuss.core.shapes import view
from schuss.core.tracing import suspended
from schuss.ir import collectives
from schuss.ir import primitives as p
from schuss.ir.primitives import Region

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor


class Ranks:
    """The processes of a communicator. Get it with `Ranks.of`."""

    def __init__(self, comm: Any, device: str) -> None:
        from mpi4py import MPI

        # Native code cannot raise, and after an error nothing says which ranks still wait for which.
        self._comm = comm.Dup()
        self._comm.Set_errhandler(MPI.ERRORS_ARE_FATAL)
        with suspended():
            self._handles = from_numpy(collectives.handles(self._comm, device))

    @staticmethod
    def of(comm: Any, device: str = "cpu") -> Ranks:
        """One for each device while `comm` lives. All its ranks must make the first call together."""
        ranks: Ranks | None = comm.Get_attr(_attribute(device))
        if ranks is None:
            ranks = Ranks(comm, device)
            comm.Set_attr(_attribute(device), ranks)
        return ranks

    def sum(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Each tensor's sum over the ranks, in one message for each type.

        Every rank makes the same calls with the same shapes, in the forward and in the backward pass. If an
        index is out of range in one rank's compiled step, all raise `IndexError` and none updates anything.
        """
        sums = list(tensors)
        for dtype in dict.fromkeys(x.dtype for x in sums):
            if dtype not in collectives.DTYPES:
                raise TypeError(f"Ranks sum float32, float64 and int64, not {dtype}. Convert the tensor.")
            if parts := {place: x for place, x in enumerate(sums) if x.dtype == dtype and x.numel()}:
                total = _summed(self._handles, *parts.values())
                for place, piece in zip(parts, _pieces(total, *parts.values()), strict=True):
                    sums[place] = piece
        return sums


@cache
def _attribute(device: str) -> int:
    """The key under which a communicator holds its `Ranks`, and frees them when it is freed itself."""
    from mpi4py import MPI

    return int(MPI.Comm.Create_keyval(delete_fn=lambda comm, key, ranks: ranks._comm.Free()))


def _pieces(joined: Tensor, *like: Tensor) -> list[Tensor]:
    starts = accumulate((x.numel() for x in like), initial=0)
    return [
        view(apply(p.SLICE, joined, region=Region((start,), (1,)), shape=(x.numel(),)), x.shape)
        for start, x in zip(starts, like, strict=False)
    ]


def _transposed(g: Tensor, y: Tensor, handles: Tensor, *parts: Tensor) -> tuple[Tensor | None, ...]:
    """Each rank's term reaches every rank's sum, so the operation is its own transpose."""
    return None, *_pieces(_summed(handles, g), *parts)


@custom_gradient(_transposed)
def _summed(handles: Tensor, *parts: Tensor) -> Tensor:
    if (count := sum(x.numel() for x in parts)) > collectives.MOST_ELEMENTS:
        raise ValueError(f"MPI cannot sum {count:,} elements in one message. Sum fewer tensors at a time.")
    return apply(collectives.ALL_REDUCE, handles, *parts)

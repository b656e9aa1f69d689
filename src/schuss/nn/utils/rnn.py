"""Batches of sequences of unequal lengths."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from schuss import core
from schuss.core import Tensor
from schuss.core.dispatch import insist
from schuss.nn import options

Lengths = Tensor | Sequence[int]


class PackedSequence(tuple[Any, ...]):
    """Sequences that a recurrent layer reads each up to its own length.

    It holds them as `padded`, `(L, N, ...)` with zeros past each end, beside their `lengths`. So no shape
    depends on the lengths, and one compiled program serves them all. PyTorch's fields are computed on demand.
    """

    __slots__ = ()
    _fields = ("data", "batch_sizes", "sorted_indices", "unsorted_indices")

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Tensor,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        valid = core.arange(int(batch_sizes[0])) < batch_sizes.unsqueeze(1)
        padded, lengths = data.new_zeros(*valid.shape, *data.shape[1:]), valid.sum(0)
        padded[valid] = data
        if sorted_indices is not None:
            places = sorted_indices.argsort()
            padded, lengths = padded[:, places], lengths[places]
        return cls._make((padded, lengths, sorted_indices))

    @classmethod
    def _make(cls, parts: Iterable[Any]) -> Self:
        """From `padded`, `lengths` and `sorted_indices`, which are what a compiled function sees of it."""
        padded, lengths, order = parts
        return tuple.__new__(cls, (padded, lengths, order))

    @property
    def padded(self) -> Tensor:
        padded: Tensor = tuple.__getitem__(self, 0)
        return padded

    @property
    def lengths(self) -> Tensor:
        lengths: Tensor = tuple.__getitem__(self, 1)
        return lengths

    @property
    def sorted_indices(self) -> Tensor | None:
        order: Tensor | None = tuple.__getitem__(self, 2)
        return order

    @property
    def unsorted_indices(self) -> Tensor | None:
        return None if self.sorted_indices is None else self.sorted_indices.argsort()

    @property
    def data(self) -> Tensor:
        """The elements of the first step, longest sequence first, then those of the second, and so on."""
        order = slice(None) if self.sorted_indices is None else self.sorted_indices
        return self.padded[:, order][self._valid()[:, order]]

    @property
    def batch_sizes(self) -> Tensor:
        return self._valid().sum(1)[: int(self.lengths.max())].cpu()

    def _valid(self) -> Tensor:
        if core.tracing.active():
            raise core.tracing.refusal(
                "The `data` or `batch_sizes` of a packed sequence, whose shapes depend on its lengths,",
                "Work on the result of `pad_packed_sequence`, and mask what lies past each length.",
            )
        return within_lengths(self.lengths, self.padded.shape[0])

    def holding(self, padded: Tensor) -> Self:
        """Other values of the same lengths, which are zero past them."""
        return self._make((padded, self.lengths, self.sorted_indices))

    def to(self, *args: Any, **kwargs: Any) -> Self:
        return self.holding(self.padded.to(*args, **kwargs))

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self) -> Self:
        return self.to("cuda")

    def float(self) -> Self:
        return self.to(core.float32)

    def double(self) -> Self:
        return self.to(core.float64)

    # As a tuple it shows PyTorch's fields.

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**dict(zip(self._fields, self, strict=True)) | changes)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._fields)

    def __getitem__(self, key: Any) -> Any:
        return tuple(self)[key]

    def __len__(self) -> int:
        return len(self._fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make, ((self.padded, self.lengths, self.sorted_indices),)

    def __repr__(self) -> str:
        return f"PackedSequence(padded={self.padded!r}, lengths={self.lengths!r})"


def within_lengths(lengths: Tensor, steps: int, trailing: int = 0) -> Tensor:
    """The mask `(steps, N)` of the positions before each sequence's end, with `trailing` axes of length 1."""
    valid = core.arange(steps, device=lengths.device).unsqueeze(1) < lengths
    return valid.view(*valid.shape, *(1,) * trailing)


def pack_padded_sequence(
    input: Tensor, lengths: Lengths, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """From `(L, N, ...)`, or `(N, L, ...)` if `batch_first`. What lies past each length has no effect."""
    lengths = core.as_tensor(lengths, core.int64)
    if input.ndim < 2 or lengths.shape != (input.shape[not batch_first],):
        raise ValueError(
            f"Lengths of shape {lengths.shape} are not one for each sequence of shape {input.shape}, "
            f"with {batch_first=}."
        )
    x = input.transpose(0, 1) if batch_first else input
    insist((lengths >= 0) & (lengths <= x.shape[0]), "A length is negative, or longer than the padded input.")
    if enforce_sorted:
        insist(lengths[:-1] >= lengths[1:], "The lengths do not descend. Pass `enforce_sorted=False`.")
    padded = core.where(within_lengths(lengths, x.shape[0], x.ndim - 2), x, False)
    order = None if enforce_sorted else lengths.argsort(descending=True)
    return PackedSequence._make((padded, lengths.clone(), order))


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The sequences, padded to the longest or to `total_length`, and their lengths.

    In compiled code no shape can follow the lengths. So without `total_length`, the longest must fill what
    was packed.
    """
    x, lengths = sequence.padded, sequence.lengths
    if total_length is not None:
        insist(lengths <= total_length, "A sequence is longer than `total_length`.")
        x = x[:total_length]
        x = core.cat([x, x.new_zeros(total_length - x.shape[0], *x.shape[1:])])
    elif core.tracing.active():
        insist(
            lengths.amax() == x.shape[0],
            "Compiled code cannot cut a batch down to its longest sequence. Give `pad_packed_sequence` the "
            "padded length as `total_length`, or cut the batch before the call.",
        )
    else:
        x = x[: int(lengths.max())]
    x = x.masked_fill(~within_lengths(lengths, x.shape[0], x.ndim - 2), padding_value)
    return x.transpose(0, 1) if batch_first else x, lengths.cpu().clone()


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack sequences `(length, ...)` into `(L, N, ...)`, where `L` is the length of the longest."""
    options.choice("pad_sequence", "padding_side", padding_side, ("right", "left"))
    rows = list(map(core.as_tensor, sequences))
    shapes = [row.shape for row in rows]
    if not rows or any(not shape or shape[1:] != shapes[0][1:] for shape in shapes):
        raise ValueError(f"Sequences must differ in their first axis alone, unlike shapes {shapes}.")
    longest = max(shape[0] for shape in shapes)
    filling = rows[0].new_full((longest, *shapes[0][1:]), padding_value)
    order = 1 if padding_side == "right" else -1
    parts = [part for row in rows for part in (row.to(filling), filling[row.shape[0] :])[::order]]
    padded = core.cat(parts).view(len(rows), *filling.shape)
    return padded if batch_first else padded.transpose(0, 1).contiguous()


def unpad_sequence(padded_sequences: Tensor, lengths: Lengths, batch_first: bool = False) -> list[Tensor]:
    rows = padded_sequences.unbind(0 if batch_first else 1)
    return [row[:length] for row, length in zip(rows, core.as_tensor(lengths).tolist(), strict=True)]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    lengths = [row.shape[0] for row in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    return unpad_sequence(packed_sequences.padded, packed_sequences.lengths)

"""Tables of vectors, which integers look up."""

from typing import Any, Self

from schuss import core
from schuss.core import Tensor
from schuss.core.ops.scattering import index_reduce, occurrences, segment_numbers
from schuss.core.ops.sparse import SparseTensor
from schuss.nn import init, options
from schuss.nn.module import Module, Parameter

_MODES = ("sum", "mean", "max")


def _padding_row(owner: object, padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is None:
        return None
    options.require(-rows <= padding_idx < rows, owner, "padding_idx", f"one of {rows} rows", padding_idx)
    return padding_idx % rows


def _row_gradient(g: Tensor, y: Tensor, weight: Tensor, rows: Tensor) -> Tensor:
    return SparseTensor([rows.flatten()], g.reshape(rows.numel(), weight.shape[1]), weight.shape)


_take_sparsely = core.custom_gradient(_row_gradient)(core.take_rows)


@core.custom_gradient(lambda g, y, x, divisor: g / divisor)
def _with_gradient_divided(x: Tensor, divisor: Tensor) -> Tensor:
    return x


def _shorten(weight: Tensor, rows: Tensor, max_norm: float, norm_type: float) -> None:
    with core.no_grad():
        vectors = weight[rows]
        norms = vectors.norm(norm_type, -1, keepdim=True)
        weight[rows] = core.where(norms > max_norm, vectors * (max_norm / (norms + 1e-7)), vectors)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that the integers in `input` name. The padding row gets no gradient.

    Those that are longer than `max_norm` are first scaled down to it, in place. With `sparse`, the gradient
    is a list of those rows.
    """
    if input.dtype.kind not in "iu":
        raise TypeError(f"An embedding looks up integers, not {input.dtype}. Convert the input with .long().")
    if weight.ndim != 2:
        raise ValueError(f"The weight has shape {weight.shape}, but an embedding table has two axes.")
    count = len(weight)
    message = f"Embedding index {{}} is outside the table, which has rows 0 to {count - 1}."
    rows = core.checked(input.to(core.int64), 0, count, message)
    if max_norm is not None:
        _shorten(weight, rows, max_norm, norm_type)
    vectors = (_take_sparsely if sparse else core.take_rows)(weight, rows)
    if scale_grad_by_freq:
        vectors = _with_gradient_divided(vectors, core.take_rows(occurrences([rows], weight.shape), rows))
    if (padding := _padding_row("embedding", padding_idx, count)) is None:
        return vectors
    return core.where((input == padding).unsqueeze(-1), vectors.detach(), vectors)


def _bags(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> tuple[Tensor, int] | None:
    """The bag of each entry of a flat `input`, and their number. Entries past the last go to a spare one."""
    if input.ndim == 2 and offsets is None:
        return None
    if input.ndim != 1 or offsets is None or offsets.ndim != 1 or offsets.numel() < include_last_offset:
        raise ValueError(
            "Bags are the rows of an input with two axes, or parts of one with a single axis that start at "
            f"`offsets`. The input has shape {input.shape}, and offsets {getattr(offsets, 'shape', None)}."
        )
    return segment_numbers(offsets, input.numel(), "offsets"), offsets.numel() - include_last_offset


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The sum, mean or maximum of each bag's vectors, without those of the padding. An empty bag gives 0."""
    options.choice("embedding_bag", "mode", mode, _MODES)
    vectors = embedding(input, weight, None, max_norm, norm_type, scale_grad_by_freq, sparse)
    bags = _bags(input, offsets, include_last_offset)
    if per_sample_weights is not None:
        fits, wanted = per_sample_weights.shape == input.shape, f"{input.shape}, like the input's"
        options.require(
            fits, "embedding_bag", "the shape of per_sample_weights", wanted, per_sample_weights.shape
        )
        options.require(mode == "sum", "embedding_bag", "mode", "'sum' with per_sample_weights", mode)
        vectors = vectors * per_sample_weights.unsqueeze(-1)

    def pooled(x: Tensor, reduce: str) -> Tensor:
        if bags is None:
            return x.amax(1) if reduce == "amax" and x.shape[1] else x.sum(1)
        numbers, count = bags
        start = x.new_full((count + 1, x.shape[1]), -core.inf if reduce == "amax" else 0)
        return index_reduce(start, 0, numbers, x, reduce)[:count]

    counted = core.ones_like(input, dtype=core.bool).unsqueeze(-1)
    if (padding := _padding_row("embedding_bag", padding_idx, len(weight))) is not None:
        counted = (input != padding).unsqueeze(-1)
        vectors = core.where(counted, vectors, -core.inf if mode == "max" else 0)
    if mode == "sum":
        return pooled(vectors, "sum")
    sizes = pooled(counted.long(), "sum")
    if mode == "mean":
        return pooled(vectors, "sum") / sizes.clamp(min=1)
    return core.where(sizes > 0, pooled(vectors, "amax"), 0)


class _Table(Module):
    """Its vectors start standard normal."""

    max_norm: float | None = None
    norm_type = 2.0
    scale_grad_by_freq = sparse = False

    def _fill(self, rows: int, width: int, padding_idx: int | None, given: Tensor | None) -> None:
        self.num_embeddings = options.count(self, "num_embeddings", rows)
        self.embedding_dim = options.count(self, "embedding_dim", width)
        self.padding_idx = _padding_row(self, padding_idx, self.num_embeddings)
        shape = self.num_embeddings, self.embedding_dim
        if given is None:
            self.weight = Parameter(core.zeros(shape))
            self.reset_parameters()
        else:
            options.require(given.shape == shape, self, "the table's shape", str(shape), given.shape)
            self.weight = Parameter(given)

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, *args: Any, **kwargs: Any) -> Self:
        """The other arguments are those of the constructor, from its third on."""
        options.require(embeddings.ndim == 2, cls.__name__, "the table's shape", "two axes", embeddings.shape)
        layer = cls(*embeddings.shape, *args, _weight=embeddings, **kwargs)  # type: ignore[call-arg]
        layer.weight.requires_grad = not freeze
        return layer

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            with core.no_grad():
                self.weight[self.padding_idx] = 0


class Embedding(_Table):
    """A table of vectors, which start standard normal."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
    ) -> None:
        super().__init__()
        self._fill(num_embeddings, embedding_dim, padding_idx, _weight)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.weight.requires_grad = not _freeze

    def forward(self, input: Tensor) -> Tensor:
        settings = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return embedding(input, self.weight, self.padding_idx, *settings)


class EmbeddingBag(_Table):
    """Looks up a bag of vectors for each example, and gives their sum, mean or maximum."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__()
        self._fill(num_embeddings, embedding_dim, padding_idx, _weight)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.mode, self.include_last_offset = options.choice(self, "mode", mode, _MODES), include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        settings = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        bags = per_sample_weights, self.include_last_offset, self.padding_idx
        return embedding_bag(input, self.weight, offsets, *settings, *bags)

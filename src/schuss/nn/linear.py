"""Linear maps of vectors and of integer codes."""

from typing import Self

from schuss import core
from schuss.core import Tensor
from schuss.core.jit.warmup import accelerated
from schuss.nn import init, options
from schuss.nn.module import Module, Parameter


@accelerated
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, from `(..., in)` to `(..., out)`."""
    if weight.ndim != 2 or input.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"The input has shape {input.shape} and the weight {weight.shape}: "
            "the weight must be (out_features, in_features), and the input must end in in_features."
        )
    output = core.einsum("...i,oi->...o", input, weight)
    return output if bias is None else output + bias


class Linear(Module):
    """Starts with Glorot's uniform weights and a zero bias."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features = options.count(self, "in_features", in_features, least=0)
        self.out_features = options.count(self, "out_features", out_features, least=0)
        self.weight = Parameter(core.zeros(self.out_features, self.in_features))
        self.bias = Parameter(core.zeros(self.out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.reset_affine(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def _padding_row(owner: object, padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is None:
        return None
    options.require(-rows <= padding_idx < rows, owner, "padding_idx", f"one of {rows} rows", padding_idx)
    return padding_idx % rows


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that the integers in `input` name. The padding row gets no gradient."""
    if input.dtype.kind not in "iu":
        raise TypeError(f"An embedding looks up integers, not {input.dtype}. Convert the input with .long().")
    if weight.ndim != 2:
        raise ValueError(f"The weight has shape {weight.shape}, but an embedding table has two axes.")
    rows = len(weight)
    message = f"Embedding index {{}} is outside the table, which has rows 0 to {rows - 1}."
    vectors = core.take_rows(weight, core.checked(input.to(core.int64), 0, rows, message))
    if (padding := _padding_row("embedding", padding_idx, rows)) is None:
        return vectors
    return core.where((input == padding).unsqueeze(-1), vectors.detach(), vectors)


class Embedding(Module):
    """A table of vectors, which starts standard normal."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        super().__init__()
        self.num_embeddings = options.count(self, "num_embeddings", num_embeddings)
        self.embedding_dim = options.count(self, "embedding_dim", embedding_dim)
        self.padding_idx = _padding_row(self, padding_idx, self.num_embeddings)
        self.weight = Parameter(core.zeros(self.num_embeddings, self.embedding_dim))
        self.reset_parameters()

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None) -> Self:
        options.require(embeddings.ndim == 2, cls.__name__, "the table's shape", "two axes", embeddings.shape)
        layer = cls(len(embeddings), embeddings.shape[1], padding_idx)
        layer.weight = Parameter(embeddings, requires_grad=not freeze)
        return layer

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            with core.no_grad():
                self.weight[self.padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self.weight, self.padding_idx)

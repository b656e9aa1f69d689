"""Linear maps of vectors."""

from schuss import core
from schuss.core import Tensor
from schuss.core.jit.warmup import accelerated
from schuss.nn import init, options
from schuss.nn.embedding import Embedding as Embedding  # stored pickles look for it here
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

"""The transformer's encoder. With `is_causal=True` it is also the stack of a language model."""

import copy
from collections.abc import Callable
from typing import Any

from schuss.core import Tensor
from schuss.nn import options
from schuss.nn.activations import gelu, relu
from schuss.nn.attention import MultiheadAttention
from schuss.nn.containers import ModuleList
from schuss.nn.dropout import Dropout
from schuss.nn.linear import Linear
from schuss.nn.module import Module
from schuss.nn.normalization import LayerNorm

Activation = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Activation] = {"relu": relu, "gelu": gelu}


class TransformerEncoderLayer(Module):
    """Self-attention and then a perceptron, each added to its input, with a layer norm before or after."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Activation = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.d_model = options.count(self, "d_model", d_model)
        self.nhead = options.divisor(self, "nhead", nhead, d_model)
        options.count(self, "dim_feedforward", dim_feedforward)
        options.share(self, "dropout", dropout)
        if isinstance(activation, str):
            activation = _ACTIVATIONS[options.choice(self, "activation", activation, _ACTIVATIONS)]
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first)
        self.linear1 = Linear(d_model, dim_feedforward, bias)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        self.norm1 = LayerNorm(d_model, layer_norm_eps, bias=bias)
        self.norm2 = LayerNorm(d_model, layer_norm_eps, bias=bias)
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.activation, self.norm_first = activation, norm_first

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        def attend(x: Tensor) -> Any:
            mixed, _ = self.self_attn(
                x, x, x, src_key_padding_mask, need_weights=False, attn_mask=src_mask, is_causal=is_causal
            )
            return self.dropout1(mixed)

        def feed_forward(x: Tensor) -> Any:
            return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))

        x = src
        for block, norm in ((attend, self.norm1), (feed_forward, self.norm2)):
            x = x + block(norm(x)) if self.norm_first else norm(x + block(x))
        return x


class TransformerEncoder(Module):
    """`num_layers` copies of `encoder_layer`, which start with the same weights, and then `norm`."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,  # chooses a fast path in PyTorch, and changes nothing here
    ) -> None:
        super().__init__()
        self.num_layers = options.count(self, "num_layers", num_layers)
        self.layers = ModuleList(copy.deepcopy(encoder_layer) for _ in range(num_layers))
        self.norm = norm

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        for layer in self.layers:
            src = layer(src, mask, src_key_padding_mask, bool(is_causal))
        return src if self.norm is None else self.norm(src)

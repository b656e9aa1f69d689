"""Attention. A query whose keys are all masked gives zeros."""

import math

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.core.jit.warmup import accelerated
from schuss.ir.primitives import DType, Shape
from schuss.nn import init, options
from schuss.nn.dropout import dropout
from schuss.nn.linear import Linear, linear
from schuss.nn.module import Module, Parameter
from schuss.nn.shapes import pad_last, positions

_SHORTEST_IN_BLOCKS, _MOST_BLOCKS = 96, 8


class MaskTypeError(TypeError):
    """Integers could be meant as booleans or as numbers to add."""


def _additive(mask: Tensor, dtype: DType, true_hides: bool) -> Tensor:
    """A boolean or float mask as numbers to add to the scores."""
    mask = core.as_tensor(mask)
    if mask.dtype.kind == "f":
        return mask.to(dtype)
    if mask.dtype.kind != "b":
        raise MaskTypeError(
            f"An attention mask holds booleans, or floats to add to the scores, not {mask.dtype}."
        )
    hidden = core.tensor(-math.inf, dtype)
    return core.where(mask, hidden, 0) if true_hides else core.where(mask, 0, hidden)


def _broadcast(*shapes: Shape) -> Shape | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


@accelerated
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, list[Tensor]]:
    """The mixed values, and the weights of each block of queries, up to the last key that it can see."""
    query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    queries, keys, bias = query.shape[-2], key.shape[-2], None
    if mask is not None:
        bias = _additive(mask, query.dtype, true_hides=False)
        scores = (*np.broadcast_shapes(query.shape[:-2], key.shape[:-2]), queries, keys)
        if _broadcast(bias.shape, scores) != scores:
            raise ValueError(f"A mask of shape {bias.shape} does not fit scores of shape {scores}.")
    if not is_causal:
        mixed, weights = _mix(query, key, value, bias, dropout_p)
        return mixed, [weights]

    def block(rows: slice) -> tuple[Tensor, Tensor]:
        seen = slice(rows.stop)
        own = None if bias is None else bias.expand(*bias.shape[:-2], queries, keys)[..., rows, seen]
        return _mix(query[..., rows, :], key[..., seen, :], value[..., seen, :], own, dropout_p, rows.start)

    parts, by_block = zip(*map(block, _causal_blocks(queries)), strict=True)
    return core.cat(parts, -2) if len(parts) > 1 else parts[0], list(by_block)


def _causal_blocks(queries: int) -> list[slice]:
    """More blocks skip more of the hidden half of the scores, and take longer to compile."""
    if queries < _SHORTEST_IN_BLOCKS:
        return [slice(0, queries)]
    size = 16 * math.ceil(queries / 16 / min(math.isqrt(queries // 8), _MOST_BLOCKS))  # whole vectors
    return [slice(start, min(start + size, queries)) for start in range(0, queries, size)]


def _mix(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout_p: float, first: int | None = None
) -> tuple[Tensor, Tensor]:
    """With `first`, the position of the first query, no query sees a later key."""
    scores, masked = core.einsum("...qe,...ke->...qk", query, key), bias is not None
    if first is not None:
        future = (positions(scores.shape[-2]) + first).unsqueeze(1) < positions(scores.shape[-1])
        bias = core.where(future, core.tensor(-math.inf, scores.dtype), 0 if bias is None else bias)
    fully_masked = None
    if masked and bias is not None:  # causality alone leaves every query its first key
        # Found from the mask, which is smaller than the scores. Such rows attend freely and are zeroed after.
        fully_masked = bias.detach().amax(-1, keepdim=True) == -math.inf
        bias = core.where(fully_masked, 0, bias)
    weights = dropout(core.softmax(scores if bias is None else scores + bias, -1), dropout_p)
    mixed = core.einsum("...qk,...kv->...qv", weights, value)
    if fully_masked is None:
        return mixed, weights
    return core.where(fully_masked, 0, mixed), core.where(fully_masked, 0, weights)


@accelerated
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """`softmax(query @ key.T * scale + mask) @ value`, for `(..., L, E)`, `(..., S, E)` and `(..., S, V)`.

    A boolean mask is true where a query may look. `scale` defaults to `1 / sqrt(E)`.
    """
    q, k, v = query.shape, key.shape, value.shape
    if (
        min(map(len, (q, k, v))) < 2
        or q[-1] != k[-1]
        or k[-2] != v[-2]
        or _broadcast(q[:-2], k[:-2], v[:-2]) is None
    ):
        raise ValueError(
            f"The query, key and value have shapes {q}, {k} and {v}, "
            "but attention needs (..., L, E), (..., S, E) and (..., S, V)."
        )
    return _attend(query, key, value, attn_mask, dropout_p, is_causal, scale)[0]


class MultiheadAttention(Module):
    """Takes `(L, N, E)`, or `(N, L, E)` if `batch_first`, or `(L, E)`. A true mask hides a key."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
    ) -> None:
        super().__init__()
        self.embed_dim = options.count(self, "embed_dim", embed_dim)
        self.num_heads = options.divisor(self, "num_heads", num_heads, embed_dim)
        self.head_dim = embed_dim // num_heads
        self.dropout, self.batch_first = options.share(self, "dropout", dropout), batch_first
        self.kdim = options.count(self, "kdim", embed_dim if kdim is None else kdim)
        self.vdim = options.count(self, "vdim", embed_dim if vdim is None else vdim)

        def matrix(rows: int, columns: int) -> Parameter:
            return Parameter(init.xavier_uniform_(core.zeros(rows, columns)))

        self.in_proj_weight = None
        if embed_dim == self.kdim == self.vdim:
            self.in_proj_weight = matrix(3 * embed_dim, embed_dim)
        else:
            self.q_proj_weight = matrix(embed_dim, embed_dim)
            self.k_proj_weight = matrix(embed_dim, self.kdim)
            self.v_proj_weight = matrix(embed_dim, self.vdim)
        self.in_proj_bias = Parameter(core.zeros(3 * embed_dim)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the weights: `(N, L, S)`, or `(N, heads, L, S)` unless they are averaged."""
        time = 1 if self.batch_first and query.ndim == 3 else 0
        self._check(query, key, value, time)
        q, k, v = (  # (N, heads, L, head_dim)
            x.unflatten(-1, (self.num_heads, self.head_dim)).movedim(time, -2)
            for x in self._project(query, key, value)
        )
        mask = self._mask(attn_mask, key_padding_mask, (*q.shape[:-1], k.shape[-2]), q.dtype)
        mixed, blocks = _attend(q, k, v, mask, self.dropout if self.training else 0.0, is_causal, None)
        output = self.out_proj(mixed.movedim(-2, time).flatten(-2))
        if not need_weights:
            return output, None
        weights = core.cat([pad_last(block, [(0, k.shape[-2] - block.shape[-1])]) for block in blocks], -2)
        return output, weights.mean(-3) if average_attn_weights else weights

    def _check(self, query: Tensor, key: Tensor, value: Tensor, time: int) -> None:
        widths = (self.embed_dim, self.kdim, self.vdim)
        if not (
            query.ndim == key.ndim in (2, 3)
            and key.shape[:-1] == value.shape[:-1]
            and (query.shape[-1], key.shape[-1], value.shape[-1]) == widths
            and (query.ndim == 2 or query.shape[1 - time] == key.shape[1 - time])
        ):
            layout = "(N, {}, {})" if self.batch_first else "({}, N, {})"
            raise ValueError(
                f"The query, key and value have shapes {query.shape}, {key.shape} and {value.shape}, "
                f"but must be {', '.join(map(layout.format, 'LSS', widths))}."
            )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        packed = self.in_proj_weight
        if packed is not None and query is key is value:
            return linear(query, packed, self.in_proj_bias).chunk(3, -1)
        weights = (
            (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
            if packed is None
            else packed.chunk(3)
        )
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return tuple(map(linear, (query, key, value), weights, biases))

    def _mask(
        self, pairs: Tensor | None, padding: Tensor | None, scores: Shape, dtype: DType
    ) -> Tensor | None:
        """Both masks as one that is added to `scores`, which is `(N, heads, L, S)`."""
        *batch, heads, queries, keys = scores
        mask = None
        if pairs is not None:
            shared, apart = (queries, keys), (math.prod(batch) * heads, queries, keys)
            if pairs.shape not in (shared, apart):
                raise ValueError(f"attn_mask has shape {pairs.shape}, but must be {shared} or {apart}.")
            mask = _additive(pairs, dtype, true_hides=True).reshape(shared if pairs.ndim == 2 else scores)
        if padding is not None:
            if padding.shape != (*batch, keys):
                raise ValueError(f"key_padding_mask has shape {padding.shape}, but must be {(*batch, keys)}.")
            padding = _additive(padding, dtype, true_hides=True).reshape(*batch, 1, 1, keys)
            mask = padding if mask is None else mask + padding
        return mask

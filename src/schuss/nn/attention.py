"""Attention. A query whose keys are all masked gives zeros."""

import math
from typing import TYPE_CHECKING

from schuss import core, namespaces
from schuss.core import Tensor
from schuss.core.jit.warmup import accelerated
from schuss.ir.primitives import DType, Shape
from schuss.ir.sizes import broadcast_shapes, is_symbolic
from schuss.nn import init, options
from schuss.nn.dropout import dropout
from schuss.nn.linear import Linear, linear
from schuss.nn.module import Module, Parameter
from schuss.nn.shapes import pad_last, positions

_SHORTEST_IN_BLOCKS = {"cpu": 48, "cuda": 96}  # each block costs a GPU further launches
_MOST_BLOCKS, _SHORTEST_SYMBOLIC_BLOCK = 8, 256
_LONG, _QUERIES_PER_WIDTH = 2048, 8  # the compiler stores a block's scores unless they far outgrow its keys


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
        return broadcast_shapes(*shapes)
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
        scores = (*broadcast_shapes(query.shape[:-2], key.shape[:-2]), queries, keys)
        if _broadcast(bias.shape, scores) != scores:
            raise ValueError(f"A mask of shape {bias.shape} does not fit scores of shape {scores}.")
    if not is_causal:
        mixed, weights = _mix(query, key, value, bias, dropout_p)
        return mixed, [weights]

    def block(rows: slice) -> tuple[Tensor, Tensor]:
        seen = slice(rows.stop)
        own = None if bias is None else bias.expand(*bias.shape[:-2], queries, keys)[..., rows, seen]
        return _mix(query[..., rows, :], key[..., seen, :], value[..., seen, :], own, dropout_p, rows.start)

    parts, by_block = zip(*map(block, _causal_blocks(query)), strict=True)
    return core.cat(parts, -2) if len(parts) > 1 else parts[0], list(by_block)


def _causal_blocks(query: Tensor) -> list[slice]:
    """More blocks skip more of the hidden half of the scores, and take longer to compile."""
    queries, width = query.shape[-2:]
    if is_symbolic(queries):
        return _blocks_for_many_lengths(queries)
    if queries < _SHORTEST_IN_BLOCKS[query.device.type]:
        return [slice(0, queries)]
    size = 16 * math.ceil(queries / 16 / min(math.isqrt(queries // 8), _MOST_BLOCKS))  # whole vectors
    size = max(size, _QUERIES_PER_WIDTH * width) if queries >= _LONG else size
    return [slice(start, min(start + size, queries)) for start in range(0, queries, size)]


def _blocks_for_many_lengths(queries: int) -> list[slice]:
    """Three blocks or one. They change only when the length doubles, so one trace serves all between."""
    if queries <= 2 * _SHORTEST_SYMBOLIC_BLOCK:
        return [slice(0, queries)]
    size = _SHORTEST_SYMBOLIC_BLOCK
    while queries > 4 * size:
        size *= 2
    return [slice(0, size), slice(size, 7 * size // 4), slice(7 * size // 4, queries)]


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


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    if min(x.ndim, query.ndim) < 3 or not x.shape[-3] or query.shape[-3] % x.shape[-3]:
        raise ValueError(
            f"With enable_gqa, the heads of {x.shape} must divide those of the query, {query.shape}. "
            "They are the third dimension from the end."
        )
    *batch, heads, length, width = x.shape
    return x.unsqueeze(-3).expand(*batch, heads, query.shape[-3] // heads, length, width).flatten(-4, -3)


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
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.T * scale + mask) @ value`, for `(..., L, E)`, `(..., S, E)` and `(..., S, V)`.

    A boolean mask is true where a query may look. `scale` defaults to `1 / sqrt(E)`. With `enable_gqa`,
    each head of the keys and of the values serves a run of the query's heads.
    """
    if enable_gqa:
        key, value = _for_each_head(key, query), _for_each_head(value, query)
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

    add_zero_attn = False  # these three, for a pickle that lacks them
    bias_k: Parameter | None = None
    bias_v: Parameter | None = None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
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
        self.add_zero_attn = add_zero_attn
        self.bias_k, self.bias_v = (
            Parameter(init.xavier_normal_(core.zeros(1, 1, embed_dim))) if add_bias_kv else None for _ in "kv"
        )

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
        if added := (self.bias_k is not None) + self.add_zero_attn:
            k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
            mask = None if mask is None else pad_last(mask, [(0, added)])
            # Where PyTorch reads the mask and not the hint, every query sees the added keys.
            is_causal &= attn_mask is None or (key_padding_mask is None and not need_weights)
        operands, weights = (q, k, v, mask, self.dropout if self.training else 0.0, is_causal), None
        if need_weights:
            mixed, blocks = _attend(*operands, None)
            weights = core.cat([pad_last(each, [(0, k.shape[-2] - each.shape[-1])]) for each in blocks], -2)
            weights = weights.mean(-3) if average_attn_weights else weights
        else:
            mixed = scaled_dot_product_attention(*operands)
        return self.out_proj(mixed.movedim(-2, time).flatten(-2)), weights

    def _extended(self, x: Tensor, learned: Tensor | None) -> Tensor:
        """Keys or values, followed by the learned one and the zeros."""
        if learned is not None:
            x = core.cat([x, learned.reshape(self.num_heads, 1, -1).expand(*x.shape[:-2], 1, -1)], -2)
        return core.cat([x, x.new_zeros(*x.shape[:-2], 1, self.head_dim)], -2) if self.add_zero_attn else x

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


if not TYPE_CHECKING:
    __getattr__ = namespaces.fallback(__name__)

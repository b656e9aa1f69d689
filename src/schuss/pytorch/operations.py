"""PyTorch's operations as schuss's.

Most go by their names, with every argument but the first as a keyword, so that no two can be mistaken for
each other. Those below are the ones that PyTorch's dispatcher spells in another way than its users do.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from schuss import core, linalg, nn, special
from schuss.core import Tensor
from schuss.func import functional_call
from schuss.nn import functional as F

Operation = Callable[..., Any]

_WITHOUT_EFFECT = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "implicit"}
_WITHOUT_EFFECT |= {
    "cudnn_enable",
    "cudnn_enabled",
    "sparse_grad",
    "benchmark",
    "deterministic",
    "allow_tf32",
}
_KEYWORDS = {"train": "training", "self": "input"}
_REDUCTIONS = ("none", "mean", "sum")
_DISTANCES = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")


def _embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, sparse: bool = False, **more: Any
) -> Tensor:
    return F.embedding(indices, weight, None if padding_idx < 0 else padding_idx, **more)


def _embedding_bag(
    weight: Tensor, indices: Tensor, mode: int = 0, sparse: bool = False, **more: Any
) -> tuple[Tensor, ...]:
    """PyTorch's other three results serve its own backward pass."""
    return (F.embedding_bag(indices, weight, mode=("sum", "mean", "max")[mode], **more),) * 4


def _broadcast_in_dim(x: Tensor, shape: list[int], broadcast_dimensions: list[int]) -> Tensor:
    lengths = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return x.reshape([lengths.get(axis, 1) for axis in range(len(shape))]).expand(shape)


def _key(indices: list[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put_(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    if accumulate:
        return x.index_put_(tuple(indices), values, accumulate=True)
    x[_key(indices)] = values
    return x


def _slice(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    return x[*[slice(None)] * (dim % x.ndim), start:end:step]


def _to(x: Tensor, other: Tensor | None = None, dtype: Any = None, copy: bool = False) -> Tensor:
    result = x.to(other.dtype if other is not None else x.dtype if dtype is None else dtype)
    return result.clone() if copy and result is x else result


def _empty(make: Operation, first: Any, **options: Any) -> Tensor:
    """Zeros, since no program may depend on what an empty tensor holds."""
    options.pop("stride", None)
    result: Tensor = make(first, *filter(None, [options.pop("size", None)]), **options)
    return result


def _interpolation(
    mode: str, x: Tensor, output_size: Any = None, scale_factors: Any = None, **more: Any
) -> Tensor:
    return F.interpolate(x, output_size, scale_factors, mode, **more)


def _convolution(x: Tensor, weight: Tensor, transposed: bool, output_padding: Any, **more: Any) -> Tensor:
    name, extra = ("conv_transpose", {"output_padding": output_padding}) if transposed else ("conv", {})
    result: Tensor = getattr(F, f"{name}{weight.ndim - 2}d")(x, weight, **more, **extra)
    return result


def _grid_sampler(
    x: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    modes = (
        ("bilinear", "nearest", "bicubic")[interpolation_mode],
        ("zeros", "border", "reflection")[padding_mode],
    )
    return F.grid_sample(x, grid, *modes, align_corners)


def _recurrence(
    kind: Callable[..., nn.Module],
    x: Tensor,
    hx: Any,
    params: list[Tensor],
    has_biases: bool,
    training: bool,
    **options: Any,
) -> tuple[Tensor, ...]:
    hidden, *cell = hx if isinstance(hx, list) else [hx]
    width = (cell or [hidden])[0].shape[-1]
    options |= {"proj_size": hidden.shape[-1]} if hidden.shape[-1] != width else {}
    layer = _recurrent_layer(kind, x.shape[-1], width, training, bias=has_biases, **options)
    weights = dict(zip(dict(layer.named_parameters()), params, strict=True))
    output, state = functional_call(layer, weights, (x, (hidden, *cell) if cell else hidden))
    return output, *(state if cell else [state])


def _recurrent_layer(
    kind: Callable[..., nn.Module], inputs: int, width: int, training: bool, **options: Any
) -> nn.Module:
    with core.tracing.suspended(), core.random.using(core.Generator(0)):  # its own weights are never used
        return kind(inputs, width, **options).train(training)


_SPELLED_OTHERWISE: dict[str, Operation] = {
    "alias": lambda x: x.view(x.shape),
    "lift_fresh": Tensor.clone,
    "lift_fresh_copy": Tensor.clone,
    "_to_copy": partial(_to, copy=True),
    "to": _to,
    "convert_element_type": _to,
    "view": lambda x, size: x.reshape(size),
    "_unsafe_view": lambda x, size: x.reshape(size),
    "reshape": lambda x, shape: x.reshape(shape),
    "expand": lambda x, size: x.expand(size),
    "permute": lambda x, dims: x.permute(dims),
    "repeat": lambda x, repeats: x.repeat(repeats),
    "numpy_T": lambda x: x.permute(list(reversed(range(x.ndim)))),
    "slice": _slice,
    "split": lambda x, split_size, dim=0: x.split(split_size, dim),
    "split_with_sizes": lambda x, split_sizes, dim=0: x.split(split_sizes, dim),
    # Unlike views, these pieces may each be changed in place while gradients need the others.
    "unsafe_chunk": lambda x, chunks, dim=0: [part.clone() for part in x.chunk(chunks, dim)],
    "unsafe_split": lambda x, split_size, dim=0: [part.clone() for part in x.split(split_size, dim)],
    "broadcast_in_dim": _broadcast_in_dim,
    "embedding_bag": _embedding_bag,
    **{
        f"adaptive_max_pool{n}d": partial(getattr(F, f"adaptive_max_pool{n}d"), return_indices=True)
        for n in (1, 2, 3)
    },
    "index": lambda x, indices: x[_key(indices)],
    "index_put_": _index_put_,
    "index_put": lambda x, **options: _index_put_(x.clone(), **options),
    "copy_": lambda x, src: x.copy_(src),
    "fill_": lambda x, value: x.copy_(value),
    "rsub": lambda x, other, alpha=1: other - (x if alpha == 1 else x * alpha),
    "pow": lambda x, exponent: core.pow(x, exponent),
    "where": lambda condition, input, other: core.where(condition, input, other),
    "scalar_tensor": lambda value, dtype=core.float32: core.full((), value, dtype=dtype),
    "arange": lambda first, end=None, step=1, **options: (
        core.arange(first, **options) if end is None else core.arange(first, end, step, **options)
    ),
    "empty": partial(_empty, core.zeros),
    "empty_strided": partial(_empty, core.zeros),
    "empty_like": partial(_empty, core.zeros_like),
    "new_empty": partial(_empty, Tensor.new_zeros),
    "new_zeros": partial(_empty, Tensor.new_zeros),
    "new_ones": partial(_empty, Tensor.new_ones),
    "embedding": _embedding,
    "uniform_": lambda x, **bounds: x.uniform_(bounds.get("from", 0), bounds.get("to", 1)),
    "broadcast_tensors": lambda tensors: core.broadcast_tensors(*tensors),
    "cartesian_prod": lambda tensors: core.cartesian_prod(*tensors),
    "cdist": lambda x1, x2, p=2, compute_mode=None: core.cdist(x1, x2, p, _DISTANCES[compute_mode or 0]),
    "unfold": lambda x, dimension, size, step: x.unfold(dimension, size, step),
    "_sparse_mm": lambda x, dense: x @ dense,
    "convolution": _convolution,
    "constant_pad_nd": lambda x, pad, value=0: F.pad(x, pad, value=value),
    "cross_entropy_loss": F.cross_entropy,
    "nll_loss_nd": F.nll_loss,
    "log_sigmoid": F.logsigmoid,
    "_softmax": lambda x, dim, half_to_float: x.softmax(dim),
    "_log_softmax": lambda x, dim, half_to_float: x.log_softmax(dim),
    "feature_dropout": lambda x, p, training: (
        x * F.dropout(x.new_ones(x.shape[:2] + (1,) * (x.ndim - 2)), p, training)
    ),
    "grid_sampler": _grid_sampler,
    "im2col": F.unfold,
    "col2im": F.fold,
    "lstm": partial(_recurrence, nn.LSTM),
    "gru": partial(_recurrence, nn.GRU),
    "rnn_tanh": partial(_recurrence, nn.RNN),
    "rnn_relu": partial(_recurrence, partial(nn.RNN, nonlinearity="relu")),
    "upsample_linear1d": partial(_interpolation, "linear"),
    "upsample_bilinear2d": partial(_interpolation, "bilinear"),
    "upsample_bicubic2d": partial(_interpolation, "bicubic"),
    "upsample_trilinear3d": partial(_interpolation, "trilinear"),
    **{f"upsample_nearest{n}d": partial(_interpolation, "nearest") for n in (1, 2, 3)},
    **{
        f"{way}_pad{n}d": partial(lambda mode, x, padding: F.pad(x, padding, mode), mode)
        for n in (1, 2, 3)
        for way, mode in (("reflection", "reflect"), ("replication", "replicate"))
    },
}


@cache
def operation(name: str) -> Operation | None:
    """It takes the first argument by position, and the others as `keywords` gives them."""
    if name in _SPELLED_OTHERWISE:
        return _SPELLED_OTHERWISE[name]
    if found := next(_by_name(name), None):
        return found
    in_place = name.endswith("_") and not name.endswith("__")
    return partial(_stored, whole) if in_place and (whole := operation(name[:-1])) else None


def _by_name(name: str) -> Iterator[Operation]:
    prefix, _, rest = name.partition("_")
    homes: Any = {"linalg": [(linalg, rest)], "special": [(special, rest)]}.get(prefix)
    for home, own in homes or [(F, name), (core, name), (Tensor, name)]:
        if (own.startswith("__") or not own.startswith("_")) and callable(found := getattr(home, own, None)):
            yield found


def _stored(whole: Operation, x: Tensor, **options: Any) -> Tensor:
    return x.copy_(whole(x.clone(), **options))


def keywords(arguments: dict[str, Any]) -> dict[str, Any]:
    """From the names and values of PyTorch's schema. Its empty lists mean what None does to users."""
    result = {}
    for name, value in arguments.items():
        if name == "reduction" and isinstance(value, int):
            value = _REDUCTIONS[value]
        elif name in ("stride", "dim") and isinstance(value, list) and not value:
            continue
        if name not in _WITHOUT_EFFECT and not (name in ("dtype", "generator") and value is None):
            result[_KEYWORDS.get(name, name)] = value
    return result

"""The operations that are methods of a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from schuss.core import (
    activations,
    arithmetic,
    creation,
    dispatch,
    dtypes,
    indexing,
    products,
    random,
    reductions,
    shapes,
)
from schuss.core.base import TensorBase
from schuss.core.memory import inplace
from schuss.core.memory.fast_paths import shortcut
from schuss.core.ops import (
    arranging,
    counting,
    elementwise,
    making,
    matrices,
    running,
    scattering,
    sorting,
    special,
    statistics,
    writing,
)
from schuss.core.ops.linalg import norms, solving, spectra
from schuss.core.ops.spellings import with_spellings
from schuss.ir import primitives as p

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

F = TypeVar("F", bound=Callable[..., "Tensor"])


def _with_in_place(function: F) -> tuple[F, F]:
    """The function, and its form that stores the result in the first operand."""
    method = inplace.in_place(function)
    method.__wrapped__ = function  # type: ignore[attr-defined]  # which has the signature
    return function, method  # type: ignore[return-value]


def _conversion(dtype: p.DType) -> Callable[[Tensor], Tensor]:
    def method(x: Tensor) -> Tensor:
        return dispatch.cast(x, dtype)

    method.__doc__ = f"This tensor as {dtype}."
    return method


class Methods(TensorBase):
    abs, abs_ = _with_in_place(arithmetic.abs)
    addcdiv, addcdiv_ = _with_in_place(arithmetic.addcdiv)
    addcmul, addcmul_ = _with_in_place(arithmetic.addcmul)
    bitwise_and, bitwise_and_ = _with_in_place(arithmetic.bitwise_and)
    bitwise_left_shift, bitwise_left_shift_ = _with_in_place(arithmetic.bitwise_left_shift)
    bitwise_not, bitwise_not_ = _with_in_place(arithmetic.bitwise_not)
    bitwise_or, bitwise_or_ = _with_in_place(arithmetic.bitwise_or)
    bitwise_right_shift, bitwise_right_shift_ = _with_in_place(arithmetic.bitwise_right_shift)
    bitwise_xor, bitwise_xor_ = _with_in_place(arithmetic.bitwise_xor)
    ceil, ceil_ = _with_in_place(arithmetic.ceil)
    clamp, clamp_ = _with_in_place(arithmetic.clamp)
    cos, cos_ = _with_in_place(arithmetic.cos)
    cosh, cosh_ = _with_in_place(arithmetic.cosh)
    eq, eq_ = _with_in_place(arithmetic.eq)
    erf, erf_ = _with_in_place(arithmetic.erf)
    exp, exp_ = _with_in_place(arithmetic.exp)
    expm1, expm1_ = _with_in_place(arithmetic.expm1)
    floor, floor_ = _with_in_place(arithmetic.floor)
    floor_divide, floor_divide_ = _with_in_place(arithmetic.floor_divide)
    fmod, fmod_ = _with_in_place(arithmetic.fmod)
    ge, ge_ = _with_in_place(arithmetic.ge)
    gt, gt_ = _with_in_place(arithmetic.gt)
    le, le_ = _with_in_place(arithmetic.le)
    lerp, lerp_ = _with_in_place(arithmetic.lerp)
    log, log_ = _with_in_place(arithmetic.log)
    log1p, log1p_ = _with_in_place(arithmetic.log1p)
    log2, log2_ = _with_in_place(arithmetic.log2)
    log10, log10_ = _with_in_place(arithmetic.log10)
    logical_and, logical_and_ = _with_in_place(arithmetic.logical_and)
    logical_not, logical_not_ = _with_in_place(arithmetic.logical_not)
    logical_or, logical_or_ = _with_in_place(arithmetic.logical_or)
    lt, lt_ = _with_in_place(arithmetic.lt)
    masked_fill, masked_fill_ = _with_in_place(arithmetic.masked_fill)
    nan_to_num, nan_to_num_ = _with_in_place(arithmetic.nan_to_num)
    ne, ne_ = _with_in_place(arithmetic.ne)
    neg, neg_ = _with_in_place(arithmetic.neg)
    pow, pow_ = _with_in_place(arithmetic.pow)
    reciprocal, reciprocal_ = _with_in_place(arithmetic.reciprocal)
    remainder, remainder_ = _with_in_place(arithmetic.remainder)
    round, round_ = _with_in_place(arithmetic.round)
    rsqrt, rsqrt_ = _with_in_place(arithmetic.rsqrt)
    sign, sign_ = _with_in_place(arithmetic.sign)
    sin, sin_ = _with_in_place(arithmetic.sin)
    sinh, sinh_ = _with_in_place(arithmetic.sinh)
    sqrt, sqrt_ = _with_in_place(arithmetic.sqrt)
    square, square_ = _with_in_place(arithmetic.square)
    tan, tan_ = _with_in_place(arithmetic.tan)
    tanh, tanh_ = _with_in_place(arithmetic.tanh)
    trunc, trunc_ = _with_in_place(arithmetic.trunc)
    add = arithmetic.add
    div = arithmetic.div
    isclose = arithmetic.isclose
    isfinite = arithmetic.isfinite
    isinf = arithmetic.isinf
    isnan = arithmetic.isnan
    maximum = arithmetic.maximum
    minimum = arithmetic.minimum
    mul = arithmetic.mul
    sub = arithmetic.sub
    add_ = shortcut(p.ADD, _with_in_place(arithmetic.add)[1], in_place=True)
    div_ = shortcut(p.DIV, _with_in_place(arithmetic.div)[1], in_place=True)
    mul_ = shortcut(p.MUL, _with_in_place(arithmetic.mul)[1], in_place=True)
    sub_ = shortcut(p.SUB, _with_in_place(arithmetic.sub)[1], in_place=True)

    acos, acos_ = _with_in_place(elementwise.acos)
    acosh, acosh_ = _with_in_place(elementwise.acosh)
    asin, asin_ = _with_in_place(elementwise.asin)
    asinh, asinh_ = _with_in_place(elementwise.asinh)
    atan, atan_ = _with_in_place(elementwise.atan)
    atan2, atan2_ = _with_in_place(elementwise.atan2)
    atanh, atanh_ = _with_in_place(elementwise.atanh)
    clamp_max, clamp_max_ = _with_in_place(elementwise.clamp_max)
    clamp_min, clamp_min_ = _with_in_place(elementwise.clamp_min)
    copysign, copysign_ = _with_in_place(elementwise.copysign)
    deg2rad, deg2rad_ = _with_in_place(elementwise.deg2rad)
    exp2, exp2_ = _with_in_place(elementwise.exp2)
    frac, frac_ = _with_in_place(elementwise.frac)
    hypot, hypot_ = _with_in_place(elementwise.hypot)
    logical_xor, logical_xor_ = _with_in_place(elementwise.logical_xor)
    logit, logit_ = _with_in_place(elementwise.logit)
    rad2deg, rad2deg_ = _with_in_place(elementwise.rad2deg)
    sinc, sinc_ = _with_in_place(elementwise.sinc)
    xlogy, xlogy_ = _with_in_place(elementwise.xlogy)
    float_power = elementwise.float_power
    fmax = elementwise.fmax
    fmin = elementwise.fmin
    heaviside = elementwise.heaviside
    isneginf = elementwise.isneginf
    isposinf = elementwise.isposinf
    ldexp = elementwise.ldexp
    logaddexp = elementwise.logaddexp
    logaddexp2 = elementwise.logaddexp2
    positive = elementwise.positive
    signbit = elementwise.signbit

    digamma, digamma_ = _with_in_place(special.digamma)
    erfc, erfc_ = _with_in_place(special.erfc)
    erfinv, erfinv_ = _with_in_place(special.erfinv)
    lgamma, lgamma_ = _with_in_place(special.lgamma)
    mvlgamma = special.mvlgamma

    relu, relu_ = _with_in_place(activations.relu)
    sigmoid, sigmoid_ = _with_in_place(activations.sigmoid)
    log_softmax = activations.log_softmax
    logsumexp = activations.logsumexp
    softmax = activations.softmax

    cumsum, cumsum_ = _with_in_place(sorting.cumsum)
    all = reductions.all
    allclose = reductions.allclose
    amax = reductions.amax
    amin = reductions.amin
    any = reductions.any
    argmax = reductions.argmax
    argmin = reductions.argmin
    argsort = sorting.argsort
    equal = reductions.equal
    max = reductions.max
    mean = reductions.mean
    min = reductions.min
    prod = reductions.prod
    sort = sorting.sort
    std = reductions.std
    sum = reductions.sum
    topk = sorting.topk
    var = reductions.var

    aminmax = statistics.aminmax
    corrcoef = statistics.corrcoef
    count_nonzero = statistics.count_nonzero
    cov = statistics.cov
    kthvalue = statistics.kthvalue
    median = statistics.median
    mode = statistics.mode
    msort = statistics.msort
    nanmean = statistics.nanmean
    nanmedian = statistics.nanmedian
    nanquantile = statistics.nanquantile
    nansum = statistics.nansum
    quantile = statistics.quantile

    cumprod, cumprod_ = _with_in_place(running.cumprod)
    cummax = running.cummax
    cummin = running.cummin
    diff = running.diff
    logcumsumexp = running.logcumsumexp

    bincount = counting.bincount
    histc = counting.histc
    histogram = counting.histogram
    unique = counting.unique
    unique_consecutive = counting.unique_consecutive

    dot = products.dot
    matmul = products.matmul
    outer = products.outer
    mm = bmm = products.matmul

    addbmm, addbmm_ = _with_in_place(matrices.addbmm)
    addmm, addmm_ = _with_in_place(matrices.addmm)
    addmv, addmv_ = _with_in_place(matrices.addmv)
    addr, addr_ = _with_in_place(matrices.addr)
    baddbmm, baddbmm_ = _with_in_place(matrices.baddbmm)
    cross = matrices.cross
    diag = matrices.diag
    diag_embed = matrices.diag_embed
    diagflat = matrices.diagflat
    inner = matrices.inner
    kron = matrices.kron
    mv = matrices.mv
    trace = matrices.trace

    renorm, renorm_ = _with_in_place(norms.renorm)
    dist = norms.dist
    norm = norms.norm

    cholesky_inverse = solving.cholesky_inverse
    cholesky_solve = solving.cholesky_solve
    det = solving.det
    inverse = solving.inverse
    logdet = solving.logdet
    matrix_exp = solving.matrix_exp
    matrix_power = solving.matrix_power
    slogdet = solving.slogdet
    cholesky = solving.cholesky

    pinverse = spectra.pinverse
    svd = spectra.svd

    tril, tril_ = _with_in_place(creation.tril)
    triu, triu_ = _with_in_place(creation.triu)
    clone = dispatch.clone
    new = making.new
    new_full = making.alike(creation.full)
    new_ones = making.alike(creation.ones)
    new_tensor = making.alike(creation.tensor)
    new_zeros = new_empty = making.alike(creation.zeros)

    chunk = shapes.chunk
    contiguous = shapes.contiguous
    expand = shapes.expand
    flatten = shapes.flatten
    flip = shapes.flip
    movedim = shapes.movedim
    narrow = shapes.narrow
    permute = shapes.permute
    repeat = shapes.repeat
    reshape = shapes.reshape
    roll = shapes.roll
    select = shapes.select
    split = shapes.split
    squeeze = shapes.squeeze
    transpose = shapes.transpose
    unbind = shapes.unbind
    unflatten = shapes.unflatten
    unsqueeze = shapes.unsqueeze
    view = shapes.view
    broadcast_to = shapes.expand

    masked_scatter, masked_scatter_ = _with_in_place(arranging.masked_scatter)
    adjoint = arranging.adjoint
    argwhere = arranging.argwhere
    diagonal = arranging.diagonal
    dsplit = arranging.dsplit
    fliplr = arranging.fliplr
    flipud = arranging.flipud
    hsplit = arranging.hsplit
    masked_select = arranging.masked_select
    ravel = arranging.ravel
    repeat_interleave = arranging.repeat_interleave
    rot90 = arranging.rot90
    sum_to_size = arranging.sum_to_size
    t = arranging.t
    take = arranging.take
    take_along_dim = arranging.take_along_dim
    tensor_split = arranging.tensor_split
    tile = arranging.tile
    vsplit = arranging.vsplit
    unfold = arranging.windows
    where = arranging.kept_where

    scatter, scatter_ = _with_in_place(scattering.scatter)
    scatter_add, scatter_add_ = _with_in_place(indexing.scatter_add)
    scatter_reduce, scatter_reduce_ = _with_in_place(scattering.scatter_reduce)
    index_reduce, index_reduce_ = _with_in_place(scattering.index_reduce)
    index_add, index_add_ = scattering.index_add, scattering.index_add_
    index_copy, index_copy_ = scattering.index_copy, scattering.index_copy_
    index_fill, index_fill_ = scattering.index_fill, scattering.index_fill_
    index_put, index_put_ = scattering.index_put, scattering.index_put_
    to_dense = dispatch.clone
    gather = indexing.gather
    index_select = indexing.index_select
    nonzero = indexing.nonzero

    bernoulli = random.bernoulli
    bernoulli_ = random.bernoulli_
    cauchy_ = random.cauchy_
    exponential_ = random.exponential_
    geometric_ = random.geometric_
    log_normal_ = random.log_normal_
    multinomial = random.multinomial
    normal_ = random.normal_
    random_ = random.random_
    uniform_ = random.uniform_

    detach_ = writing.detach_
    fill_diagonal_ = writing.fill_diagonal_
    resize_ = writing.resize_
    resize_as_ = writing.resize_as_
    zero_ = writing.zero_
    copy_ = fill_ = inplace.copy_
    squeeze_ = writing.reshaping(shapes.squeeze)
    t_ = writing.reshaping(arranging.t)
    transpose_ = writing.reshaping(shapes.transpose)
    unsqueeze_ = writing.reshaping(shapes.unsqueeze)

    bool = _conversion(dtypes.boolean)
    byte = _conversion(dtypes.uint8)
    double = _conversion(dtypes.float64)
    float = _conversion(dtypes.float32)
    int = _conversion(dtypes.int32)
    long = _conversion(dtypes.int64)


for _name, _method in with_spellings(vars(Methods), __name__, "Methods.").items():
    setattr(Methods, _name, _method)

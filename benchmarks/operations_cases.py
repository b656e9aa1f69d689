"""The cases of operations.py: one expression each, which means the same in schuss and in PyTorch.

`L` is the library, and `F` and `D` are its functions and distributions. The other free names are the operands
and sizes below. Most operands have about n² elements.
"""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np


def sizes(n: int) -> dict[str, int]:
    return {
        "n": n,
        "rows": 3 * n // 4,
        "columns": 5 * n // 4,
        "side": n // 8,
        "depth": 2 * round((n * n / 256) ** (1 / 3)),
    }


def operands(n: int) -> dict[str, Callable[[], np.ndarray]]:
    """Those of floats get a gradient, unless they are in `CONSTANT`."""
    rng = np.random.default_rng(0)
    _, rows, columns, side, depth = sizes(n).values()
    matrix = rows, columns

    def normal(*shape: int) -> Callable[[], np.ndarray]:
        return partial(rng.standard_normal, shape, np.float32)

    def definite(*batch: int, order: int) -> np.ndarray:
        factor = normal(*batch, order, order)()
        return (factor @ factor.swapaxes(-1, -2) / order + np.eye(order)).astype(np.float32)

    return {
        **dict.fromkeys("xyz", normal(*matrix)),
        **dict.fromkeys(["p", "q", "soft"], lambda: rng.uniform(0.05, 0.95, matrix).astype(np.float32)),
        **dict.fromkeys("ij", lambda: rng.integers(1, columns, matrix)),
        **dict.fromkeys(["mask", "other_mask"], lambda: rng.random(matrix) < 0.5),
        **dict.fromkeys(["flat", "other_flat"], normal(n * n)),
        **dict.fromkeys(["triples", "other_triples"], normal(n * n // 4, 3)),
        "bits": lambda: rng.integers(2, size=matrix).astype(np.float32),
        "signs": lambda: rng.choice(np.float32([-1, 1]), rows),
        "row": normal(columns),
        "column": normal(rows),
        "edges": lambda: np.sort(normal(columns)()),
        "labels": lambda: rng.integers(1, columns, rows),
        "picks": lambda: rng.integers(rows, size=rows),
        "order": lambda: rng.permutation(rows),
        "orders": lambda: rng.permuted(np.broadcast_to(np.arange(columns), matrix), axis=1).copy(),
        "words": lambda: rng.integers(columns, size=(n * n // 1024, 16)),
        "line": normal(n // 32, 16, 2 * n),
        "image": normal(4, 16, side, side),
        "picture": normal(1, 3, n, n),
        "volume": normal(2, 16, depth, depth, depth),
        "grid": lambda: rng.uniform(-1, 1, (4, side, side, 2)).astype(np.float32),
        "tokens": normal(n // 32, n // 8, 64),
        "features": normal(n * n // 256, 64),
        "a": partial(definite, order=side),
        "b": normal(side, side),
        "many": partial(definite, n * n // 256, order=4),
    }


CONSTANT = {"soft", "bits", "signs", "edges"}


def each(template: str, words: str) -> list[str]:
    return [template.replace("@", word) for word in words.split()]


def spatial(*templates: str) -> list[str]:
    """In one, two and three dimensions. `#` is the operand."""
    inputs = enumerate(["line", "image", "volume"], 1)
    return [each.replace("@", str(axes)).replace("#", name) for axes, name in inputs for each in templates]


def listed(text: str) -> list[str]:
    return [case.strip() for case in re.split("[;\n]", text) if case.strip()]


ELEMENTWISE = [
    *each("L.@(x)", "relu sigmoid abs ceil cos cosh erf exp expm1 floor isfinite isinf isnan nan_to_num neg"),
    *each("L.@(x)", "round sign sin sinh square tan tanh trunc clone asinh atan deg2rad exp2 frac isneginf"),
    *each("L.@(x)", "isposinf rad2deg signbit sinc erfc"),
    *each("L.@(p)", "log log1p log2 log10 reciprocal rsqrt sqrt acos asin atanh logit digamma erfinv lgamma"),
    *each("L.@(x, p)", "add sub rsub mul div eq ne ge gt le lt isclose fmod remainder maximum"),
    *each(
        "L.@(x, p)", "minimum atan2 copysign fmax fmin hypot logaddexp logaddexp2 xlogy clamp_max clamp_min"
    ),
    *each("L.@(p, x)", "pow float_power"),
    *each("L.@(x, y, p)", "addcdiv addcmul lerp"),
    *each("L.@(i, j)", "bitwise_and bitwise_or bitwise_xor floor_divide remainder"),
    *each("L.bitwise_@_shift(i, j & 7)", "left right"),
    *each("L.logical_@(mask, other_mask)", "and or xor"),
    *each("L.special.@(p)", "erfcx ndtr ndtri log_ndtr entr"),
    *listed("""
        L.floor_divide(bits + 3, soft)
        L.bitwise_not(i); L.logical_not(mask); L.acosh(p + 1); L.clamp(x, -1, 1); L.where(mask, x, y); x + row
        L.masked_fill(x, mask, 0); L.heaviside(bits, soft); L.ldexp(x, i & 7); L.special.xlog1py(x, p); x**3
        L.mvlgamma(p + 1, 2); L.polygamma(1, p); L.polygamma(3, p); x * column[:, None]; x.double(); i.float()
    """),
]
REDUCTIONS = [
    *(
        case
        for axis in ("x, 0", "x, 1", "flat, 0", "triples, 1")
        for case in each(f"L.@({axis})", "sum max argmax var logsumexp softmax cumsum sort median")
    ),
    *each(
        "L.@(x, 1)", "mean amax amin min argmin std std_mean var_mean nanmean nansum nanmedian log_softmax"
    ),
    *each("L.@(x, 1)", "count_nonzero cummax cummin logcumsumexp argsort"),
    *each("L.@(x)", "diff trapezoid cumulative_trapezoid gradient msort norm"),
    *each("L.@(1 + x / 64, 1)", "prod cumprod"),
    *each("L.@(x, 0.3, 1)", "quantile nanquantile"),
    *each("L.@(mask, 1)", "all any"),
    *each(
        "L.linalg.@", "norm(x,1) vector_norm(x,3,1) matrix_norm(x) vecdot(x,y) cross(triples,other_triples)"
    ),
    *listed("""
        L.aminmax(soft, dim=1); L.topk(x, 5); L.topk(flat, 100); L.kthvalue(x, 7); L.mode(i)[0]; L.dist(x, y)
        L.searchsorted(edges, soft); L.bucketize(soft, edges); L.histc(soft, 50, 0, 1); L.isin(i, labels)
        L.renorm(x, 2, 0, 1); L.dot(flat, other_flat); L.cross(triples, other_triples, 1); L.cummax(flat, 0)
    """),
]
MOVES = [
    *each("L.@(x)", "tril triu t adjoint fliplr flipud rot90 diagonal trace zeros_like ones_like"),
    *each("L.@([x, y])", "cat stack hstack vstack dstack column_stack"),
    *each("L.@(x, 4)", "chunk tensor_split hsplit vsplit"),
    *each("L.@(row)", "diag diag_embed diagflat"),
    *each("F.pad(image, (2, 2, 2, 2), '@')", "constant reflect replicate circular"),
    *each("L.scatter_reduce(x, 1, i, y, '@')", "sum mean amax prod"),
    *listed("""
        L.transpose(image, 1, 2); L.permute(image, (0, 2, 3, 1)); L.movedim(image, 0, 3); L.flatten(x.T)
        L.reshape(x[:, 1:], (-1, 3)); L.flip(image, (2, 3)); L.roll(x, 3, 1); L.roll(x, 3); L.tile(x, (2, 2))
        L.narrow(x, 1, 3, rows); L.select(image, 1, 3); L.split(x, columns // 4, 1); L.unbind(image, 1)
        L.dsplit(volume, [2]); L.broadcast_to(row, (rows, columns)); L.meshgrid(row, column, indexing='ij')
        x[:, ::2]; x.unfold(1, 5, 2); L.repeat_interleave(x, 2, 1); L.cartesian_prod(row, column)
        L.gather(x, 1, i); L.gather(x.T, 0, i.T); L.index_select(x, 0, picks); L.index_select(x, 1, labels)
        x[picks, labels]; L.take(x, i); L.take_along_dim(x, i, 1); L.unravel_index(i, (rows, 7))
        L.scatter(x, 1, orders, y); L.scatter_add(x, 1, i, y); L.masked_scatter(x, mask, y); L.fill(soft, 2)
        L.index_add(x, 0, picks, y); L.index_copy(x, 0, order, y); L.index_fill(x, 1, labels, 2)
        L.index_put(x, (order,), y); L.index_reduce(x, 0, picks, y, 'amax'); L.kron(x[::4, ::4], a[:4, :4])
        L.block_diag(x, y); L.stack([x, y], 2)
        F.one_hot(labels, columns); L.vander(soft[0], rows); L.combinations(column); L.outer(column, row)
        L.mv(x, row); L.addmv(column, x, row); L.addr(x, column, row); L.matmul(column, x); L.bmm(many, many)
    """),
]
MAKING = [
    *each("L.@(n * n)", "arange zeros ones hann_window hamming_window rand randn randperm"),
    *each("L.@(0, 1, n * n)", "linspace logspace"),
    *each("L.@_like(soft)", "rand randn"),
    *each("L.@_indices(n, n)", "tril triu"),
    *listed("""
        L.eye(n); L.full((n, n), 2.0); L.full_like(soft, 2); L.randint(9, (n, n)); L.randint_like(i, 9)
        L.bernoulli(soft); L.normal(bits, soft); L.multinomial(soft, 1); L.multinomial(soft, 9)
        L.multinomial(soft, columns, True)
    """),
]
ACTIVATIONS = [
    *each(
        "nn.@()(x)", "CELU ELU GELU GLU SELU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid"
    ),
    *each(
        "nn.@()(x)",
        "Mish PReLU RReLU ReLU6 SiLU Softplus Softshrink Softsign Tanhshrink Dropout AlphaDropout",
    ),
    *each("nn.@(image)", "Softmax2d() PReLU(16) FeatureAlphaDropout()"),
    *listed("nn.GELU('tanh')(x); nn.Softmin(1)(x); nn.Threshold(0.1, 2)(x); F.gumbel_softmax(x, hard=True)"),
]
LOSSES = [
    *each("nn.@Loss()(x, soft)", "L1 MSE Huber SmoothL1 BCEWithLogits KLDiv PoissonNLL SoftMargin"),
    *each("nn.@Loss()(x, labels)", "CrossEntropy NLL MultiMargin"),
    *each("nn.@Loss()(x, y, z)", "TripletMargin TripletMarginWithDistance"),
    *listed("""
        nn.BCELoss()(p, soft); nn.CrossEntropyLoss(label_smoothing=0.1)(x, soft)
        nn.GaussianNLLLoss()(x, soft, p)
        nn.CrossEntropyLoss()(image, (grid.detach()[..., 0].abs() * 15).long()); nn.CosineSimilarity()(x, y)
        nn.CosineEmbeddingLoss()(x, y, signs); nn.HingeEmbeddingLoss()(x, 2 * bits - 1); F.normalize(x)
        nn.MarginRankingLoss()(x, y, 2 * bits - 1); nn.MultiLabelSoftMarginLoss()(x, bits)
        nn.MultiLabelMarginLoss()(x, L.where(L.arange(columns) < 5, orders, -1)); nn.PairwiseDistance()(x, y)
    """),
]
LAYERS = [
    *spatial(
        *each(
            "nn.@(#)", "Conv@d(16,16,3,1,1) ConvTranspose@d(16,16,4,2,1) BatchNorm@d(16) InstanceNorm@d(16)"
        ),
        *each("nn.@(#)", "MaxPool@d(2) MaxPool@d(3,2,1) AvgPool@d(2) LPPool@d(2,2) Dropout@d()"),
        *each("nn.@(#)", "AdaptiveAvgPool@d(1) AdaptiveAvgPool@d(3) AdaptiveMaxPool@d(3)"),
        "nn.MaxUnpool@d(2)(*F.max_pool@d(#, 2, return_indices=True))",
        "nn.Conv@d(16, 16, 3, 1, 1, groups=16)(#)",
    ),
    *(
        f"nn.{layer}({operand})"
        for operand in ("image", "picture")
        for layer in [
            *each("Upsample(scale_factor=2, mode='@')", "nearest bilinear bicubic"),
            *each("Upsample(scale_factor=0.7, mode='@')", "nearest bilinear area"),
            *listed(
                "AvgPool2d(3, 1, 1); MaxPool2d(3, 1, 1); LocalResponseNorm(3); Unfold(3); PixelUnshuffle(2)"
            ),
        ]
    ),
    *each(
        "nn.@(picture)", "Conv2d(3,8,3,1,1) Conv2d(3,16,7,2,3) Conv2d(3,64,16,16) ConvTranspose2d(3,3,4,2,1)"
    ),
    *each("nn.@(picture)", "MaxPool2d(2) AvgPool2d(2) AdaptiveAvgPool2d(7) BatchNorm2d(3) GroupNorm(1,3)"),
    *each("nn.Conv2d(16, 16, @)(image)", "1 3,2,1 5,1,2 3,1,4,4 3,1,1,1,4 7,1,3,1,16"),
    *each("nn.@(image)", "GroupNorm(4,16) PixelShuffle(2) ChannelShuffle(4)"),
    *each("nn.@(features)", "Linear(64,64) Linear(64,1) LayerNorm(64) RMSNorm(64) BatchNorm1d(64)"),
    *each("nn.@Cell(64, 64)(features)", "RNN GRU LSTM"),
    *each("nn.@(64, 64)(tokens)", "RNN GRU LSTM"),
    *each("F.grid_sample(image, @, align_corners=False)", "grid grid.detach(),'nearest'"),
    *listed("""
        nn.Upsample(scale_factor=2, mode='linear')(line)
        nn.Upsample(scale_factor=2, mode='trilinear')(volume)
        F.interpolate(picture, scale_factor=0.3, mode='bilinear', antialias=True); nn.LayerNorm(columns)(x)
        nn.Fold(side, 2)(image[..., 1:, 1:].flatten(2)); F.affine_grid(many[:1, :2, :3], (1, 1, n, n), False)
        nn.Embedding(columns, 64)(words); nn.EmbeddingBag(columns, 64)(words)
        nn.EmbeddingBag(columns, 64, mode='max')(words); nn.Bilinear(64, 64, 4)(features, features)
    """),
]
DISTRIBUTIONS = [
    *(
        f"D.{family}.{use}"
        for families, value, draw in [
            (each("@(x, p)", "Normal Cauchy Gumbel Laplace LogNormal"), "soft", "rsample"),
            (each("@(p + 1, q + 1)", "Beta Gamma InverseGamma Weibull StudentT"), "soft", "rsample"),
            (each("@(p + 1)", "Chi2 Exponential HalfCauchy HalfNormal"), "soft", "rsample"),
            (["Uniform(-p, q + 1)", "RelaxedBernoulli(soft[0, 0], p)"], "soft", "rsample"),
            (
                ["Dirichlet(p + 1)", "RelaxedOneHotCategorical(soft[0, 0] + 1, p)"],
                "soft.softmax(1)",
                "rsample",
            ),
            (["Bernoulli(p)", "Geometric(p)", "Poisson(30 * p)"], "bits", "sample"),
            (each("@(40, p)", "Binomial NegativeBinomial"), "bits", "sample"),
            (["Multinomial(columns, p)"], "bits", "sample"),
            (["Categorical(logits=x)"], "labels", "sample"),
            (["OneHotCategorical(logits=x)"], "F.one_hot(labels, columns)", "sample"),
            (["MultivariateNormal(many[:, 0], many)"], "many[:, 1]", "rsample"),
        ]
        for family in families
        for use in (f"log_prob({value})", f"{draw}()")
    ),
    *each("D.kl_divergence(D.@(p, q), D.@(q, p))", "Normal Beta"),
    "D.MixtureSameFamily(D.Categorical(logits=x), D.Normal(y, p)).log_prob(column)",
    "D.TransformedDistribution(D.Independent(D.Normal(x, p), 1), D.TanhTransform()).log_prob(soft)",
]
FACTORISATIONS = [
    *(
        case
        for operand in ("a", "many")
        for case in [
            *each(f"L.linalg.@({operand})", "cholesky inv det slogdet matrix_exp"),
            f"L.linalg.solve({operand}, {operand}[..., :2] + 1)",
            f"L.linalg.solve_triangular({operand}.tril(), {operand}, upper=False)",
        ]
    ),
    *listed("L.logdet(a); L.cholesky_solve(b, a.tril()); L.cholesky_inverse(a.tril()); L.matrix_power(a, 5)"),
]
PRODUCTS = [
    *each("L.@(x, y.T)", "mm matmul"),
    *each("L.@(x)", "cov corrcoef"),
    *each("nn.Transformer@(tokens)", "EncoderLayer(64,4,128,batch_first=True)"),
    *listed("""
        L.inner(x, y); L.addmm(column, x, y.T); L.tensordot(x, y, ([0], [0]))
        L.einsum('bik,bjk->bij', tokens, tokens); L.baddbmm(b, tokens, tokens.mT)
        L.addbmm(b, tokens, tokens.mT); L.linalg.multi_dot([x, y.T, column])
        L.cdist(x, y); L.cdist(tokens, tokens, 1); F.pdist(b); L.einsum('ij,kj,k->i', x, y, column)
        F.scaled_dot_product_attention(tokens[None], tokens[None], tokens[None], is_causal=True)
        nn.MultiheadAttention(64, 4, batch_first=True)(tokens, tokens, tokens)
        nn.TransformerDecoderLayer(64, 4, 128, batch_first=True)(tokens, tokens)
    """),
    "F.ctc_loss(tokens.log_softmax(2).transpose(0, 1), i[: n // 32, : n // 32] % 63 + 1, "
    "(side,) * (n // 32), (n // 32,) * (n // 32))",
]

# Each case, with the power of n by which its arithmetic grows.
CASES = {
    **dict.fromkeys(
        LAYERS + ELEMENTWISE + REDUCTIONS + MOVES + MAKING + ACTIVATIONS + LOSSES + DISTRIBUTIONS, 2
    ),
    **dict.fromkeys(FACTORISATIONS + PRODUCTS, 3),
}

# Why the other public names have no case, with patterns for them.
LEFT_OUT = {
    "It computes nothing, or belongs to training, files or settings": """
        fit predict profile summary to_dot History curvature layer_report export_onnx load save [gs]et_.*
        is_.* .*_grad inference_mode Generator Watched device [fi]info numel broadcast_shapes promote_types
        Tensor .*tensor asarray from_numpy frombuffer empty.* detach Module.* Parameter.* .*Parameter Buffer
        Sequential Residual Identity LoadReport .*Base Distribution Transform register_kl checked .*_seed
        result_type
    """,
    "It transforms a function, whose own operations are timed": """
        compile scan vmap grad hessian hvp jacobian check_grads custom_gradient
    """,
    "It does not compile: its shape depends on values, it gives a Python value, or it is LAPACK's alone": """
        nonzero argwhere masked_select unique.* bincount histogram equal allclose
        svd svdvals eigh eigvalsh qr lstsq pinv pinverse matrix_rank cond
    """,
    "It is a view, or a few lines over an operation that has a case": """
        .*squeeze [Uu]nflatten ravel positive atleast_.d broadcast_tensors swap.* moveaxis take_rows vdot
        split_with_sizes cholesky_ex multigammaln .*Pad.d Lazy.* SyncBatchNorm Upsampling.* upsample_.*
        batch_norm instance_norm binary_cross_entropy.* Transformer(..coder)? .*Transform identity_transform
        OneHotCategoricalStraightThrough inverse gammaln psi expit
    """,
    "PyTorch has none": "QuantileLoss quantile_loss",
    "The program `graph` of programs.py times it": "spmm",
}


def unaccounted(modules: list[Any]) -> list[str]:
    """The public names with neither a case nor a reason. A layer and its function count as one."""

    def stem(name: str) -> str:
        return name.lower().replace("_", "").removesuffix("loss")

    used = {stem(word) for case in CASES for word in re.findall(r"\.(\w+)", case)}
    excused = re.compile("|".join(" ".join(LEFT_OUT.values()).split()))
    members = [(name, getattr(module, name)) for module in modules for name in module.__all__]
    timed = {id(member) for name, member in members if stem(name) in used}
    return [
        name
        for name, member in members
        if callable(member) and id(member) not in timed and not excused.fullmatch(name)
        if not (inspect.isclass(member) and issubclass(member, BaseException))
    ]

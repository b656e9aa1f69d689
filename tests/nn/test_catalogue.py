"""Layers and functions in one line each, which is run in PyTorch too: values, gradients, buffers and keys."""

import copy
import os
import pickle

import numpy as np
import pytest
import torch

import schuss

COMPILED_EVERY = int(os.environ.get("COMPILED_EVERY", "6"))  # 1 compiles them all

ROWS, LINE, IMAGE, VOLUME = (5, 6), (3, 4, 7), (2, 4, 6, 9), (2, 4, 5, 6, 7)
BY_AXES = {1: LINE, 2: IMAGE, 3: VOLUME}


def each(template, *values):
    return [template.replace("@", str(value)) for value in values]


def on(shapes, *lines):
    return [(line, shapes if isinstance(shapes, list) else [shapes]) for line in lines]


def in_all_dimensions(*templates):
    return [
        (template.replace("@", str(axes)), [shape])
        for template in templates
        for axes, shape in BY_AXES.items()
    ]


# A line gives a module or a function.
CASES = [
    *on(
        ROWS,
        *each("nn.@()", "SELU", "Hardsigmoid", "Hardswish", "LogSigmoid", "Softsign", "Tanhshrink", "GLU"),
    ),
    *on(ROWS, *each("nn.@", "CELU(.6)", "Hardshrink(.7)", "Softshrink(.7)", "Softmin(0)", "Softplus(2, 1)")),
    *on(ROWS, *each("lambda x: nn.@(x.round())", "Hardtanh(-1, 2)", "Threshold(1, 5)", "RReLU().eval()")),
    *on(
        ROWS, *each("lambda x: nn.@(inplace=True)(x.round() * 3)", "Hardswish", "Hardsigmoid", "SELU", "CELU")
    ),
    *on(ROWS, *each("lambda x: (y := x * 1, F.@_(y))[0]", "relu", "leaky_relu", "hardtanh", "elu", "selu")),
    *on(IMAGE, "nn.Softmax2d()", "nn.LocalResponseNorm(3, .5)", "nn.LocalResponseNorm(2, .5, k=2)"),
    *on(
        VOLUME,
        *each("nn.Conv3d(4, 6, @)", "3", "(1, 2, 3), 2, 1, groups=2", "3, 1, 'same', padding_mode='reflect'"),
    ),
    *on(
        VOLUME,
        "nn.ConvTranspose3d(4, 2, (2, 3, 2), 2, 1, 1, 2)",
        "nn.BatchNorm3d(4)",
        "nn.SyncBatchNorm(4).eval()",
    ),
    *in_all_dimensions(
        "nn.InstanceNorm@d(4)",
        "nn.InstanceNorm@d(4, 1e-3, .3, True, True)",
        "nn.InstanceNorm@d(4, affine=True, track_running_stats=True).eval()",
        "lambda x: nn.InstanceNorm@d(4)(x[0])",
        "nn.ZeroPad@d(1)",
        "nn.ConstantPad@d((2, -1) * @, 1.5)",
        "nn.ReflectionPad@d((2, 1) * @)",
        "nn.ReplicationPad@d(2)",
        "nn.CircularPad@d((0, 3) * @)",
        "lambda x: nn.MaxPool@d(3, 2, 1, 1, True, True)(x.round())",
        "lambda x: F.max_pool@d(x.round(), 2, return_indices=True)",
        "lambda x: nn.AdaptiveMaxPool@d(4, True)(x.round())",
        "lambda x: nn.MaxUnpool@d(2)(*nn.MaxPool@d(2, return_indices=True)(x), output_size=x.size())",
        "lambda x: F.max_unpool@d(*F.max_pool@d(x, 3, 3, 1, return_indices=True), 3, 3, 1, x.shape[2:])",
        "nn.AdaptiveAvgPool@d(3)",
        "nn.LPPool@d(2, 3, 2, True)",
        "nn.Upsample(4, mode='area')",
        "nn.Upsample(scale_factor=1.7, mode='nearest-exact')",
    ),
    *on(VOLUME, "nn.AvgPool3d(3, 2, 1, True, False)", "nn.AvgPool3d(2, divisor_override=3)"),
    *on(
        IMAGE,
        *each(
            "nn.Upsample(@)", "(9, 4), None, 'bicubic'", "None, 1.5, 'bicubic', True", "None, 1.3, 'bicubic'"
        ),
    ),
    *on(
        IMAGE,
        "nn.Upsample(None, 1.6, 'bilinear', False, True)",
        *each("nn.Upsampling@2d(scale_factor=2)", "Bilinear", "Nearest"),
    ),
    *on(IMAGE, *each("lambda x: F.interpolate(x, (8, 4), mode='@', antialias=True)", "bilinear", "bicubic")),
    *on(
        IMAGE,
        "nn.PixelShuffle(2)",
        "nn.PixelUnshuffle(3)",
        "nn.ChannelShuffle(2)",
        "nn.Unfold((2, 3), 2, 1, (1, 2))",
    ),
    *on(
        (2, 12, 12),
        "nn.Fold((4, 7), (2, 3), 1, (0, 1), (1, 2))",
        "lambda x: F.fold(x[0], (7, 8), 2, stride=2)",
    ),
    *on(
        [IMAGE, (2, 3, 5, 2)],
        *(
            f"lambda x, grid: F.grid_sample(x, grid * 1.5, {mode!r}, {padding!r}, {corners})"
            for mode in ("bilinear", "nearest", "bicubic")
            for padding in ("zeros", "border", "reflection")
            for corners in (False, True)
        ),
    ),
    *on(
        [VOLUME, (2, 3, 4)],
        "lambda x, a: F.grid_sample(x, F.affine_grid(a, x.shape, True), align_corners=True)",
    ),
    *on((2, 2, 3), "lambda a: F.affine_grid(a, (2, 1, 1, 4), False)"),
    *on(
        [ROWS, ROWS], "nn.Bilinear(6, 6, 3)", "nn.CosineSimilarity(0)", "nn.PairwiseDistance(3, keepdim=True)"
    ),
    *on(ROWS, "F.pdist"),
    *on(LINE, "lambda x: F.max_unpool1d(*F.max_pool1d(x, 3, 1, return_indices=True), 3, 1)"),
    *on(
        (8, 3, 4),
        "lambda x: nn.CTCLoss()(x.log_softmax(2), x[:3].argmax(2) % 3 + 1, (8, 6, 7), (3, 0, 2))",
        "lambda x: nn.CTCLoss(3, 'none', True)(x, x[:2].argmax(2).flatten() % 3, [8, 2, 5], [2, 3, 1])",
        "lambda x: F.ctc_loss(x[:, 0], x[0].argmax(1) % 2 + 1, [7], [3], reduction='sum')",
    ),
    *on(
        [ROWS, ROWS],
        "lambda x, y: nn.KLDivLoss(reduction='batchmean')(x, y.softmax(1))",
        "lambda x, y: nn.KLDivLoss(size_average=False, log_target=True)(x, y)",
        "lambda x, y: nn.MSELoss(reduce=False)(x, y) + F.l1_loss(x, y, size_average=False)",
        "lambda x, y: F.cross_entropy(x, y.argmax(1), None, None, 2, None, 'sum', .1)",
        "lambda x, y: nn.SmoothL1Loss(False, True, 'none', .5)(x, y)",
        "lambda x, y: F.poisson_nll_loss(x.exp(), y, False, False, None, .1, False)",
        "lambda x, y: nn.MarginRankingLoss(.5)(x, y, signs(x + y))",
        "lambda x, y: nn.CosineEmbeddingLoss(-.2, reduction='none')(x, y, signs(x[:, 0]))",
        "lambda x, y: nn.GaussianNLLLoss(full=True, eps=.5)(x, y, y.exp())",
        "lambda x, y: F.gaussian_nll_loss(x, y, x[:, 0].exp())",
    ),
    *on(
        ROWS,
        "lambda x: nn.HingeEmbeddingLoss(.5)(x, signs(x.flip(0)))",
        "lambda x: nn.SoftMarginLoss(reduction='sum')(x, signs(x.flip(0)))",
        "lambda x: nn.MultiLabelSoftMarginLoss(x[0].detach())(x, signs(x.flip(0)).relu())",
        "lambda x: nn.MultiMarginLoss(2, .5, x[0].detach(), reduction='none')(x, x.flip(0).argmax(1))",
        "lambda x: nn.MultiLabelMarginLoss()(x, x.flip(0).argsort(1) % 4 - 1)",
    ),
    *on(
        [ROWS] * 3,
        "nn.TripletMarginLoss(.5, 1, swap=True)",
        "nn.TripletMarginWithDistanceLoss(distance_function=nn.CosineSimilarity())",
    ),
    *on(
        [(5, 2, 4), (3, 2, 4)],
        "nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 6, 0., norm_first=True), 2)",
    ),
    *on([(2, 5, 4), (2, 3, 4)], "masked(nn.Transformer(4, 2, 1, 1, 6, 0., 'gelu', batch_first=True))"),
    *on(IMAGE, *each("nn.utils.@(nn.Conv2d(4, 3, 2))", "weight_norm", "parametrizations.weight_norm")),
    *on(
        IMAGE,
        *each("nn.utils.@(nn.ConvTranspose2d(4, 3, 2))", "spectral_norm", "parametrizations.spectral_norm"),
    ),
    *on(ROWS, *each("nn.utils.weight_norm(nn.Linear(6, 3), dim=@)", None, 1)),
    *on(
        ROWS,
        *each(
            "nn.utils.@spectral_norm(nn.Linear(6, 3), n_power_iterations=2).eval()", "", "parametrizations."
        ),
    ),
    *on(ROWS, "nn.utils.parametrize.register_parametrization(nn.Linear(6, 3), 'bias', nn.Softplus())"),
]


def built(lib, line):
    class Masked(lib.nn.Module):
        def __init__(self, transformer):
            super().__init__()
            self.transformer = transformer

        def forward(self, source, target):
            future = lib.nn.Transformer.generate_square_subsequent_mask(3, dtype=source.dtype)
            padding = lib.arange(5) >= lib.tensor([[3], [5]])
            masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
            return self.transformer(source, target, tgt_mask=future, **masks)

    names = {"nn": lib.nn, "F": lib.nn.functional, "signs": lambda x: x.detach().sign(), "masked": Masked}
    return eval(line, names)


def results(lib, function, *inputs):
    """The outputs, the gradients of a function of the first, and the buffers afterwards."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    first, *others = outputs if isinstance(outputs, tuple) else [outputs]
    slopes = lib.sin(lib.arange(first.numel(), dtype=first.dtype) + 1).reshape(first.shape)
    module = function if isinstance(function, lib.nn.Module) else lib.nn.Identity()
    leaves = [*inputs, *module.parameters()]
    gradients = lib.autograd.grad((first * slopes).sum(), leaves, allow_unused=True)
    gradients = [lib.zeros_like(x) if g is None else g for x, g in zip(leaves, gradients, strict=True)]
    return [first, *others, *gradients, *(buffer.clone() for buffer in module.buffers())]


@pytest.mark.filterwarnings("ignore::FutureWarning:torch", "ignore::UserWarning:torch")
@pytest.mark.parametrize(("line", "shapes"), CASES, ids=[line for line, _ in CASES])
def test_a_line_gives_what_it_gives_in_pytorch(line, shapes, assert_close):
    rng = np.random.default_rng(0)
    ours, theirs = built(schuss, line), built(torch, line)
    if isinstance(ours, schuss.nn.Module):
        assert list(ours.double().state_dict()) == list(theirs.double().state_dict())
        for key, value in theirs.state_dict().items():
            if value.is_floating_point():
                value.copy_(torch.tensor(rng.uniform(0.2 if key.endswith("var") else -1, 1, value.shape)))
        ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    for _ in range(2):
        arrays = [rng.standard_normal(shape) for shape in shapes]
        expected = results(torch, theirs, *map(torch.tensor, arrays))
        assert_close(results(schuss, ours, *map(schuss.tensor, arrays)), expected, 1e-7)


@pytest.mark.parametrize(
    ("line", "shapes"), CASES[::COMPILED_EVERY], ids=lambda line: line if isinstance(line, str) else ""
)
def test_a_line_compiles(line, shapes, assert_close):
    function = built(schuss, line)
    is_module = isinstance(function, schuss.nn.Module)
    twin = (
        pickle.loads(pickle.dumps(function))
        if is_module and "masked" not in line
        else copy.deepcopy(function)
    )
    compiled = schuss.compile(lambda *inputs: results(schuss, function, *inputs))
    for _ in range(3):
        inputs = [schuss.randn(shape) for shape in shapes]
        assert_close(compiled(*inputs), results(schuss, twin, *inputs), 2e-4)
    assert compiled.traces <= 2

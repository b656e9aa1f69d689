"""What to use in place of the parts of PyTorch that schuss lacks."""

import re
from collections.abc import Callable
from typing import NoReturn

PRECISION = 'Compute in float32, or pass precision="bfloat16" to `fit`.'
RANKS = "Train on several processes with `fit(..., comm=)` under `mpiexec`."

_COMPLEX = "There are no complex numbers. Keep the real and the imaginary part in a tensor each."
_OTHERWISE = (
    "Compose it from the names in the manual's reference. Where no gradient is needed, "
    "NumPy and SciPy can work on `x.numpy()`."
)

# Patterns of names under `schuss`, of which the first that matches counts.
_CURES = {
    r"(fft|stft|istft)(\..*)?": (
        "Use `numpy.fft` on the data. For a gradient, multiply by a matrix of sines and cosines."
    ),
    r"(Tensor\.)?(angle|.*conj.*|imag|polar|(view_as_)?(complex|real))": _COMPLEX,
    r"(Tensor\.)?(.*sparse.*|coalesce|to_dense)": (
        "Use dense tensors, `index_add` for sums over edges, or `nn.EmbeddingBag` for sparse features."
    ),
    r"(Tensor\.)?(.*quantiz.*|q_.*|q(u?int\d+|scheme)|ao)": (
        "Write the model with `export_onnx`, and quantise it with onnxruntime."
    ),
    r"(onnx|export|fx)(\..*)?|jit\..*": "Use `export_onnx(model, example, path)`, or `compile` for speed.",
    r"(hub|utils\.model_zoo)(\..*)?": "Download the weights yourself, and open them with `load`.",
    r"testing(\..*)?": "Use `allclose`, or `numpy.testing`.",
    r"utils\.cpp_extension(\..*)?": "Write the operation as tensor code, which `compile` makes native.",
    r"(autograd\.)?profiler\..*": "Use `cProfile` on eager code, or time a compiled step as a whole.",
    r"(distributed|nn\.parallel)\..*|nn\.SyncBatchNorm": RANKS,
    r"(cuda\.)?amp\..*": PRECISION,
    r"cuda\..*": "schuss manages the GPU's streams and memory. `cuda.synchronize()` waits for it.",
    r"transforms\.[A-Z].*": "torchvision's own works on PIL pictures, so put that before `ToTensor`.",
    r"nn\.Lazy.*": "Use the layer of the same name without `Lazy`, and give it the size of its input.",
    r"optim\.[A-Z].*": "Use `AdamW` or `SGD`, or subclass `Optimizer` and write `update` in tensor code.",
}


def cure_for(path: str) -> str | None:
    inner = path.removeprefix("schuss.")
    return next((cure for pattern, cure in _CURES.items() if re.fullmatch(pattern, inner)), None)


def explain(owner: str, name: str) -> str:
    return f"{owner} has no attribute {name!r}. {cure_for(f'{owner}.{name}') or _OTHERWISE}"


def unsupported(what: str, cure: str) -> NotImplementedError:
    return NotImplementedError(f"{what} is not supported. {cure}")


def refusing(what: str, cure: str) -> Callable[..., NoReturn]:
    """A function that can be imported, and raises when it is called."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise unsupported(what, cure)

    return refuse


def ignored(*args: object, **kwargs: object) -> None:
    """Accepted, since it cannot change a result."""

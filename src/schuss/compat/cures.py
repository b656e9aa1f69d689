"""What to use in place of the parts of PyTorch that schuss lacks."""

import re
from collections.abc import Callable
from importlib import import_module
from typing import NoReturn

PRECISION = 'Compute in float32, or pass precision="bfloat16" to `fit`.'
RANKS = "Train on several processes with `fit(..., comm=)` under `mpiexec`."

_OTHERWISE = (
    "Compose it from the names in the manual's reference. Where no gradient is needed, "
    "NumPy and SciPy can work on `x.numpy()`."
)

# Patterns of names under `schuss`, or of `Tensor`'s. The first that matches counts.
_CURES = {
    r"(fft|stft|istft)(\..*)?": (
        "Use `numpy.fft` on the data. For a gradient, multiply by a matrix of sines and cosines."
    ),
    r"angle|m?H|.*conj.*|c(double|float|half)|imag|polar|(view_as_|is)?(complex|real)\d*": (
        "There are no complex numbers. Keep the real and the imaginary part in a tensor each."
    ),
    r"bfloat16|half|float[48]_.*|.*autocast.*|(cuda\.)?amp\..*": PRECISION,
    r"char|short|u?int\d+": "Use int32, int64 or uint8.",
    r"sparse\..*|.*sparse.*|(is_)?coalesced?|(c?col_|c?row_)?indices|values|dense_dim|\w*smm": (
        "Make a sparse matrix with `sparse_coo_tensor`, or use `index_add` for sums over edges."
    ),
    r".*quantiz.*|q_.*|q(u?int\d.*|scheme)|int_repr|ao|nn\.qat": (
        "Write the model with `export_onnx`, and quantise it with onnxruntime."
    ),
    r"\w*(stride|storage|Storage|data_ptr)\w*|set_|is_set_to": (
        "The compiler chooses how tensors lie in memory. Use `view`, `permute`, `unfold` or slices."
    ),
    r"\w+_scatter|put_?": "Assign to a slice or an index of a `clone()`.",
    r"\w+_copy": "Call `clone()` on the view of the same name.",
    r"apply_|map2?_": "Write the function in tensor operations, or use `vmap`.",
    r"cond|while_loop": "Choose with `where`, and loop with `scan`.",
    r"nested|jagged|masked|to_padded_tensor": "Pad with `nn.utils.rnn.pad_sequence`, and pass a mask.",
    r"(onnx|export|fx)(\..*)?|jit\..*": "Use `export_onnx(model, example, path)`, or `compile` for speed.",
    r"(hub|utils\.model_zoo)(\..*)?": "Download the weights yourself, and open them with `load`.",
    r"testing(\..*)?": "Use `allclose`, or `numpy.testing`.",
    r"library|ops|utils\.cpp_extension(\..*)?": "Write it as tensor code, which `compile` makes native.",
    r"(autograd\.)?profiler\..*": "Use `schuss.profile()` on compiled code, and `cProfile` on eager code.",
    r"(distributed|nn\.parallel)\..*": RANKS,
    r"cuda\..*": "schuss manages the GPU's streams and memory. `cuda.synchronize()` waits for it.",
    r"transforms\.[A-Z].*": "torchvision's own works on PIL pictures, so put that before `ToTensor`.",
    r"nn\.Lazy.*": "Use the layer of the same name without `Lazy`, and give it the size of its input.",
    r"nn\.(functional\.)?[Ff]ractional.*": "Use adaptive max pooling.",
    r"nn\.(functional\.)?(AdaptiveLogSoftmax|LinearCrossEntropy|linear_cross_entropy).*": (
        "Use `nn.Linear` and `cross_entropy`."
    ),
    r"nn\.functional\.\w+_with_indices": "Pass `return_indices=True` to the function of the shorter name.",
    r"nn\.functional\.multi_head.*": "Use `nn.MultiheadAttention`, or `scaled_dot_product_attention`.",
    r"optim\.[A-Z].*": "Use `AdamW` or `SGD`, or subclass `Optimizer` as in PyTorch.",
}


def cure_for(path: str) -> str | None:
    inner = path.partition(".")[2]
    return next((cure for pattern, cure in _CURES.items() if re.fullmatch(pattern, inner)), None)


def _elsewhere(owner: str, name: str) -> str | None:
    """PyTorch has many functions in several places, and schuss has them in one."""
    for home in ("linalg", "special", "nn.functional") if owner in ("schuss", "Tensor") else ():
        if name in import_module(f"schuss.{home}").__all__:
            return f"Use `schuss.{home}.{name}`."
    return None


def explain(owner: str, name: str) -> str:
    cure = cure_for(f"{owner}.{name}") or _elsewhere(owner, name) or _OTHERWISE
    return f"{owner} has no attribute {name!r}. {cure}"


def unsupported(what: str, cure: str) -> NotImplementedError:
    return NotImplementedError(f"{what} is not supported. {cure}")


def refusing(what: str, cure: str) -> Callable[..., NoReturn]:
    """A function that can be imported, and raises when it is called."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise unsupported(what, cure)

    return refuse


def ignored(*args: object, **kwargs: object) -> None:
    """Accepted, since it cannot change a result."""

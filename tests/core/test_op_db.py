"""PyTorch's own table of operations and sample inputs, against everything here that has the same name.

Each operation gets a seeded choice of its samples in each type, in value and gradient. One of them is traced,
and for a seeded share of the operations it is compiled. `OP_DB=all` takes every sample, and `OP_DB=extremes`
also the infinities, NaNs and large values that PyTorch holds against NumPy.
"""

import functools
import itertools
import os
import random
import re
import types
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import schuss

EXTENT = os.environ.get("OP_DB")
SAMPLES = {torch.float64: 6, torch.float32: 3, torch.int64: 2, torch.bool: 1, torch.int32: 1, torch.uint8: 1}
COMPILED_SHARE = 1 / 7 if EXTENT else 1 / 20
TOLERANCES = {np.dtype("float32"): 2e-4, np.dtype("float64"): 1e-7}

ABSENT = {"bfloat16", "half", "short", "sparse.mm.reduce"}  # though something has the name
UNINITIALISED = {"empty", "empty_like", "new_empty", "resize_", "resize_as_"}
# PyTorch leaves open which of equal elements these point at, in their last result.
TIED = {"argsort", "kthvalue", "mode", "sort", "topk"}

# What raises here and not in PyTorch: a pattern of the message, and one of the operations' names.
REFUSED = {
    "out of bounds for uint8": "add|sub|rsub|index_add|full|full_like|new_full|scalar_tensor",
    "A shift of|cannot be shifted": "bitwise_.*_shift",
    "too large for 64 bits": "pow|__rpow__",
    "cannot be broadcast": "addbmm",  # in place, to a larger shape
    "takes . positional": "to_sparse",
    "of no elements": "linalg.norm",
    r"ValueError: The \w+ ha(s|ve) shape": ".*(batch_norm|feature_alpha_dropout|multi.*_margin_loss)",
    "A loss compares them element by element": ".*_loss",
}
NOT_COMPILED = {
    "Branching on|`item|`tolist": "allclose|equal|item|tensor_split",
    "Turning a tensor into|as a Python index": "linspace|logspace|narrow|.*one_hot",
    "Selecting by a boolean mask": "argwhere|index_put|masked_select|nonzero|to_sparse|where|__getitem__",
    "shape depend on values": "bincount|unique.*",
    "`bincount` has|`histogram`|tensor of counts": "bincount|histogram|repeat_interleave",
    "`linalg.(eigh|qr|svd)` cannot": "norm|pinverse|svd|linalg.*",
}


class Unsupported(Exception):
    """The sample has a type that no tensor has here, or PyTorch itself refuses it in this form."""


def find(name, root=schuss):
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), root)


def with_library(function, library):
    """One of the table's lambdas, which calls `library` where it says `torch`, and sets no seed."""
    names = {"torch": library, "wrapper_set_seed": lambda f, *args, **kwargs: f(*args, **kwargs)}
    code, defaults, cells = function.__code__, function.__defaults__, function.__closure__
    twin = types.FunctionType(code, function.__globals__ | names, argdefs=defaults, closure=cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def is_adapter(function):
    return isinstance(function, types.FunctionType) and "testing" in function.__module__


def forms(op):
    """Pairs of PyTorch's function and ours: under the table's name, its aliases, as a method and in place."""
    if not (find(op.name) or any(hasattr(schuss.Tensor, op.name + e) for e in ("", "_"))):
        return []
    if is_adapter(op.op):
        if op.name.endswith("_") and op.name in op.op.__code__.co_names and not op.name.startswith("_"):
            return [(lambda x, *args: getattr(x.clone(), op.name)(*args),) * 2]
        return [(with_library(op.op, torch), with_library(op.op, schuss))]
    names = [op.name, *(alias.name for alias in op.aliases)]
    pairs = [(find(name, torch), find(name)) for name in names]
    pairs += [(getattr(torch.Tensor, name, None), getattr(schuss.Tensor, name, None)) for name in names]
    pairs = [pair for pair in pairs if all(map(callable, pair))]
    if op.inplace_variant and hasattr(schuss.Tensor, op.name + "_") and pairs:
        pairs.append((lambda x, *args, **kwargs: getattr(x.clone(), op.name + "_")(*args, **kwargs),) * 2)
    return pairs


def types_of(op):
    """Layers are for floats, though PyTorch lets some of them take integers."""
    supported = [dtype for dtype in SAMPLES if dtype in op.supported_dtypes("cpu")]
    floats = [dtype for dtype in supported if dtype.is_floating_point]
    return floats if floats and op.name.startswith("nn.") else supported


OPERATIONS = [op for op in op_db if forms(op) and types_of(op) and op.full_name not in ABSENT]


def ours(value):
    if isinstance(value, torch.nn.Module):
        return getattr(schuss.nn, type(value).__name__)()
    if isinstance(value, torch.dtype):
        if (
            dtype := getattr(schuss, str(value).removeprefix("torch."), None)
        ) not in schuss.core.dtypes.SUPPORTED:
            raise Unsupported
        return dtype
    if isinstance(value, complex):
        raise Unsupported
    if isinstance(value, torch.Tensor) and value.layout != torch.strided:
        return ours(value.to_dense()).to_sparse()
    if isinstance(value, torch.Tensor):
        return schuss.tensor(value.numpy(force=True), ours(value.dtype)) if ours(value.dtype) else None
    return str(value) if isinstance(value, torch.device | torch.memory_format | torch.layout) else value


def determined(name, outputs):
    """Eigenvectors and singular vectors have no sign, and a null space has no one basis."""
    if name in ("svd", "linalg.svd"):
        u, s, v = outputs
        outputs = [u[..., : s.shape[-1]], s, (v if name == "svd" else v.mT)[..., : s.shape[-1]]]
    return [y.abs() for y in outputs] if name in ("svd", "linalg.svd", "linalg.eigh") else outputs


def results(library, function, op, leaves, structure, wanted):
    """Everything that the call gives, and the gradient of a weighted sum of it for the leaves `wanted`."""
    leaves = [x.detach().clone().requires_grad_() if k in wanted else x for k, x in enumerate(leaves)]
    args, kwargs = pytree.tree_unflatten(leaves, structure)
    outputs = function(*args, **kwargs)
    outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    outputs = determined(op.name, [y.to_dense() if getattr(y, "is_sparse", False) else y for y in outputs])
    terms = [
        (y * library.arange(y.numel(), dtype=y.dtype).add(1).sin().reshape(y.shape)).sum()
        for y in outputs
        if library.is_tensor(y) and y.requires_grad
    ]
    inputs = [leaves[k] for k in wanted]
    gradients = (
        library.autograd.grad(sum(terms), inputs, allow_unused=True) if terms else [None] * len(inputs)
    )
    outputs = [y.detach() if library.is_tensor(y) else y for y in outputs]
    return outputs + [
        library.zeros_like(x) if g is None else g for x, g in zip(inputs, gradients, strict=True)
    ]


class Case:
    """One sample in one form, and PyTorch's results for it."""

    def __init__(self, op, sample, form):
        self.op, self.sample, (theirs, self.function) = op, sample, form
        leaves, self.structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.wanted = [k for k, x in enumerate(leaves) if torch.is_tensor(x) and x.requires_grad]
        self.leaves = [ours(x) for x in leaves]
        state = torch.get_rng_state()
        try:
            leaves = [x.detach().clone() if torch.is_tensor(x) else x for x in leaves]
            expected = results(torch, theirs, op, leaves, self.structure, self.wanted)
        except (
            AttributeError,
            RuntimeError,
            TypeError,
            ValueError,
            IndexError,
        ) as error:  # such as in place, with a broadcast
            raise Unsupported from error
        if expected[:1] and expected[0] is NotImplemented:
            raise Unsupported
        self.expected = [ours(y) for y in expected]
        self.compared = range(len(expected))
        if op.name in UNINITIALISED or not torch.equal(state, torch.get_rng_state()):
            self.compared = range(0)
        elif op.name in TIED and not sample.kwargs.get("stable") and not sample.input.is_floating_point():
            self.compared = self.compared[:-1]

    def fault(self, prepare=lambda function: function):
        """How our results differ, or the error that we raise in their place."""
        places = [k for k, x in enumerate(self.leaves) if schuss.is_tensor(x)]

        def call(*tensors):
            given = dict(zip(places, tensors, strict=True))
            leaves = [given.get(k, x) for k, x in enumerate(self.leaves)]
            return results(schuss, self.function, self.op, leaves, self.structure, self.wanted)

        try:
            found = prepare(call)(*(self.leaves[k].clone() for k in places))
        except Exception as error:
            return f"raises {type(error).__name__}: {error}"
        if len(found) != len(self.expected):
            return f"gives {len(found)} results for {len(self.expected)}"
        for k, pair in enumerate(zip(found, self.expected, strict=True)):
            a, b = map(np.asarray, pair)
            if (a.shape, a.dtype) != (b.shape, b.dtype):
                return f"gives {a.dtype}{list(a.shape)} for {b.dtype}{list(b.shape)} as result {k}"
            if k in self.compared and not (close := is_close(a, b)).all():
                return f"gives {a[~close][:4]} for {b[~close][:4]} as result {k}"
        return None


def is_close(a, b):
    if b.dtype not in TOLERANCES:
        return np.asarray(a == b)
    tolerance, typical = (
        TOLERANCES[b.dtype],
        np.median(np.abs(b[np.isfinite(b)])) if np.isfinite(b).any() else 0,
    )
    return np.isclose(a, b, tolerance, tolerance * max(typical, 0.1), equal_nan=True)


def cases(op, chance):
    for dtype in types_of(op):
        torch.manual_seed(0)
        gradient = dtype == torch.float64 and op.supports_autograd
        samples = list(
            itertools.islice(op.sample_inputs_func(op, "cpu", dtype, gradient), None if EXTENT else 200)
        )
        if EXTENT == "extremes" and op.reference_inputs_func and op.name != "polygamma":
            samples += op.reference_inputs_func(op, "cpu", dtype, False)
        for sample in samples if EXTENT else chance.sample(samples, min(SAMPLES[dtype], len(samples))):
            try:
                yield Case(op, sample, chance.choice(forms(op)))
            except Unsupported:
                continue


def is_excused(op, fault, table):
    return any(
        re.fullmatch(names, op.name) and re.match(f"raises .*({text})", fault)
        for text, names in table.items()
    )


def test_the_manual_counts_the_operations():
    manual = (Path(__file__).parents[2] / "docs" / "tensors.md").read_text("utf-8")
    assert int(re.search(r"(\d+) of the \d+ entries", manual)[1]) <= len(OPERATIONS)


@pytest.mark.parametrize("op", OPERATIONS, ids=lambda op: op.full_name)
def test_an_operation_gives_what_pytorch_does(op, request):
    chance, faults, passed = random.Random(zlib.crc32(op.full_name.encode())), [], []
    with warnings.catch_warnings(action="ignore"):
        for case in cases(op, chance):
            if (fault := case.fault()) is None:
                passed.append(case)
            elif not is_excused(op, fault, REFUSED):
                faults.append(f"{fault}\n    {case.sample.summary()}")
    assert not faults, "\n".join(faults)
    assert passed
    if chance.random() > COMPILED_SHARE:
        request.getfixturevalue("interpreted")
    for case in chance.sample(passed, min(len(passed), 1)):
        if (fault := case.fault(schuss.compile)) and not is_excused(op, fault, NOT_COMPILED):
            faults.append(f"traced, {fault}\n    {case.sample.summary()}")
    assert not faults, "\n".join(faults)

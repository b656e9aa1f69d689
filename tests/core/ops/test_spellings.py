"""What other spellings must refuse, and what must survive them. `test_operations.py` has their results."""

import inspect
import pickle

import pytest

import schuss
from schuss.core.ops.spellings import SYNONYMS


@pytest.mark.parametrize("function", [schuss.relu, schuss.clip, schuss.Tensor.abs_, schuss.linalg.norm])
def test_a_function_can_be_pickled(function):
    assert pickle.loads(pickle.dumps(function)) is function


def test_help_shows_the_real_signature():
    assert list(inspect.signature(schuss.Tensor.clamp_).parameters) == ["x", "min", "max"]


def test_every_synonym_has_a_function():
    assert all(getattr(schuss, other) is getattr(schuss, name) for other, name in SYNONYMS.items())


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: x.sum(dim=0, axis=1), TypeError),
        (lambda x: x.exp(axis=1), TypeError),
        (lambda x: schuss.exp(x, input=x), TypeError),
        (lambda x: schuss.where(x > 0, other=x), TypeError),
        (lambda x: schuss.exp(x, out=x.long()), TypeError),
        (lambda x: schuss.exp(x, out=x[0]), ValueError),
        (lambda x: schuss.zeros(2, layout="sparse_coo"), NotImplementedError),
        (lambda x: x.requires_grad_().unsqueeze_(0), RuntimeError),
        (lambda x: x.requires_grad_().resize_(6), RuntimeError),
        (lambda x: schuss.compile(lambda: x.t_() * 1)(), schuss.TraceError),
        (lambda x: (x.long() * 2) ** schuss.tensor(70), IndexError),
    ],
)
def test_a_call_without_a_meaning_raises(call, error):
    with pytest.raises(error):
        call(schuss.ones(2, 3))

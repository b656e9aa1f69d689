"""`torch.autograd.functional`. `inputs` is a tensor, or a tuple with one for each argument of `func`.

The results have a history only with `create_graph`. The other options of PyTorch change no result, and are
accepted: every Jacobian is vectorised, and an input that is not used gets zeros.
"""

from __future__ import annotations

from typing import Any

from schuss.core.autograd import transforms
from schuss.core.autograd.transforms import Function
from schuss.core.creation import ones_like
from schuss.core.modes import GradMode


def _of_one(func: Function, inputs: Any) -> Function:
    """`func`, with `inputs` as its one argument."""
    return (lambda args: func(*args)) if isinstance(inputs, tuple) else func


def _direction(v: Any, like: Any) -> Any:
    if v is not None:
        return v
    if isinstance(like, tuple) or like.numel() != 1:
        raise ValueError("`v` may be left out only where it would be a single number.")
    return ones_like(like)


def jacobian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    with GradMode(create_graph):
        return transforms.jacrev(_of_one(func, inputs))(inputs)


def hessian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    with GradMode(create_graph):
        return transforms.jacrev(transforms.grad(_of_one(func, inputs)))(inputs)


def vjp(func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """The output, and `v` times the Jacobian."""
    with GradMode(create_graph):
        output, pull_back = transforms.vjp(_of_one(func, inputs), inputs)
        return output, pull_back(_direction(v, output))[0]


def jvp(func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """The output, and the Jacobian times `v`."""
    with GradMode(create_graph):
        return transforms.jvp(_of_one(func, inputs), (inputs,), (_direction(v, inputs),))


def hvp(func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """The scalar output, and its Hessian times `v`."""
    both = transforms.value_and_grad(_of_one(func, inputs))
    with GradMode(create_graph):
        _, pull_back, output = transforms.vjp(lambda x: both(x)[::-1], inputs, has_aux=True)
        return output if create_graph else output.detach(), pull_back(_direction(v, inputs))[0]


vhp = hvp  # a Hessian is symmetric

"""Operations with several results, whose one rule needs the gradients of them all.

Each result has a tape node of its own. That hands its gradient, under a key, to the operation's joint node.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from schuss.core.base import CustomOp, GradEdge, TapeNode
from schuss.core.memory.buffers import TensorStorage

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

# `rule(node, gradients, wanted)` gets the joint node, the gradients of the results that any has reached, by
# key, and whether each operand's gradient is wanted. It returns those, as a rule of `custom_gradient` does.
JointRule = Callable[[TapeNode, dict[Any, "Tensor"], list[bool]], Any]

SOLE = object()

_NO_VALUE = TensorStorage(np.zeros(0))


class JointOp(CustomOp):
    """Its rule is a `JointRule`. The node may itself be the history of a sole result, whose key is `SOLE`."""


class _InnerResult(CustomOp):
    """Others of the operation's results were computed from it, on a path that the tape does not show."""


class ResultGradient(NamedTuple):
    key: Hashable
    values: Tensor


def joint_node(
    name: str, rule: JointRule, operands: Sequence[Any], parents: Sequence[GradEdge | None]
) -> TapeNode:
    """`operands` are as in any tape node, and the rule finds them in `node.inputs`."""
    return TapeNode(JointOp(name, rule), {}, operands, parents, _NO_VALUE)


def joint_of(node: TapeNode) -> TapeNode | None:
    """The joint node, if this is the history of one of its results."""
    parent = node.parents[0] if node.parents else None
    is_joint = isinstance(parent, TapeNode) and type(parent.op) is JointOp and node.saved[1] is _NO_VALUE
    return parent if is_joint else None  # type: ignore[return-value]


def result_node(joint: TapeNode, key: Hashable, result: TensorStorage, inner: bool = False) -> TapeNode:
    """The history of one result. More may be asked for at any time, also under a key that has one."""
    op = (_InnerResult if inner else CustomOp)(joint.op.name, lambda g, *_: [ResultGradient(key, g)])
    return TapeNode(op, {}, [_NO_VALUE], [joint], result)


def require_whole_gradient(source: GradEdge) -> None:
    """Before a gradient is shown to the user."""
    if isinstance(source, TapeNode) and type(source.op) is _InnerResult:
        raise RuntimeError(
            "A compiled function computed other results from this tensor, and that part of its gradient "
            "stays within the program. Take the gradient inside the function, or call it as it was before "
            "(a module's `_orig_mod`). A `clone()` of the tensor gets the part that comes from outside."
        )

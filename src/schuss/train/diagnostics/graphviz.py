"""The computation behind a tensor, as Graphviz text."""

from collections.abc import Mapping

import numpy as np

from schuss import core
from schuss.core import Tensor, autograd
from schuss.core.base import TapeNode, grad_edge
from schuss.nn import Module

_MOST_SHOWN = 6  # elements; a larger tensor shows its shape and norm
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "&": "&amp;"})


def to_dot(output: Tensor, names: Module | Mapping[str, Tensor] | None = None) -> str:
    """The graph from the leaves to the scalar `output`, with each node's value and gradient.

    Call it before `backward`, which frees the graph. `names` labels tensors, or a model's parameters.
    """
    tape = autograd.tape_of([output])
    nodes: dict[object, Tensor] = {_key(output): output}
    edges = []
    for grad_fn in tape:
        for operand in grad_fn.inputs:
            if isinstance(operand, Tensor):
                nodes.setdefault(_key(operand), operand)
                edges.append((_key(operand), grad_fn))
    traced = [key for key, tensor in nodes.items() if tensor.requires_grad]
    found = autograd.grad(output, [nodes[key] for key in traced], retain_graph=True, allow_unused=True)
    gradients = dict(zip(traced, found, strict=True))
    named = names.named_parameters() if isinstance(names, Module) else (names or {}).items()
    titles = {_key(tensor): name for name, tensor in named}
    numbers = {key: number for number, key in enumerate(nodes)}

    lines = ["digraph {", "  rankdir=LR", '  node [shape=box, fontname="sans-serif"]']
    for key, tensor in nodes.items():
        label = "\n".join(_label(key, titles.get(key), tensor, gradients.get(key))).translate(_ESCAPES)
        style = "rounded" if isinstance(key, TapeNode) else "filled" if tensor.requires_grad else "dashed"
        lines.append(f'  n{numbers[key]} [label="{label}", style={style}]')
    lines += [f"  n{numbers[source]} -> n{numbers[target]}" for source, target in edges]
    return "\n".join([*lines, "}\n"])


def _key(tensor: Tensor) -> object:
    source = grad_edge(tensor)
    return tensor.storage if source is None else source


def _label(key: object, title: str | None, value: Tensor, gradient: Tensor | None) -> list[str]:
    heading = " = ".join(filter(None, [title, key.op.name if isinstance(key, TapeNode) else None]))
    lines = [heading, f"value {_shown(value)}", "" if gradient is None else f"grad {_shown(gradient)}"]
    return list(filter(None, lines))


def _shown(tensor: Tensor) -> str:
    array = tensor.detach().to(core.float64).numpy(force=True)
    if array.size > _MOST_SHOWN:
        return f"{'×'.join(map(str, array.shape))}, norm {np.linalg.norm(array):.4g}"
    return np.array2string(array, separator=", ", formatter={"all": "{:.4g}".format}).replace("\n", "")

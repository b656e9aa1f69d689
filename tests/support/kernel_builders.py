"""Runs the shared passes on a function, for tests of one pass."""

import re

import numpy as np

from schuss.compiler.lowering.pipeline import to_kernels
from schuss.compiler.passes.simplify import simplify
from schuss.compiler.unit import CompileUnit
from schuss.core.tracing import Trace


def graph_of(function, *shapes):
    """`function` takes float32 tensors of `shapes`, and returns a list of tensors."""
    with Trace() as trace:
        return trace.finish(function(*(trace.argument(shape, np.dtype(np.float32)) for shape in shapes)))


def kernels_of(function, *shapes, observe=lambda name, text: None):
    graph = graph_of(function, *shapes)
    return to_kernels(CompileUnit(graph), [None] * len(graph.inputs), simplify, observe).kernels


def extents(kernels):
    """Each kernel's free extents and its reduced ones."""
    return [([a.extent for a in kernel.free], [a.extent for a in kernel.reduced]) for kernel in kernels]


def text_after(name, function, *shapes):
    """As `explain` prints it, with no numbers on the axes."""
    texts = {}
    kernels_of(function, *shapes, observe=lambda name, text: texts.update({name: text()}))
    return re.sub(r"\bi\d+<", "<", texts[name])

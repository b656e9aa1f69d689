"""The passes, in order."""

import math
from collections.abc import Callable, Iterable

from schuss.compiler.cache import Executable
from schuss.compiler.cpu import jit
from schuss.compiler.cpu.chunks import chunk_long_reductions
from schuss.compiler.cpu.driver import emit_program
from schuss.compiler.cpu.layout import lay_out
from schuss.compiler.cpu.phases import schedule
from schuss.compiler.cpu.target import Target
from schuss.compiler.fuse import fuse
from schuss.compiler.indexing import dense_strides
from schuss.compiler.inplace import update_in_place
from schuss.compiler.kernel import Buffer
from schuss.compiler.lower import lower
from schuss.compiler.simplify import fuse_multiply_adds, simplify
from schuss.compiler.source import Layout, Source

# Is told each pass's name, and given a function that prints what the pass made.
Observer = Callable[[str, Callable[[], str]], None]


def compile_source(
    source: Source, target: Target, most_threads: int, observe: Observer = lambda name, text: None
) -> Executable:
    graph = source.generalised()
    observe("trace", graph.__str__)
    graph = fuse_multiply_adds(simplify(graph))
    observe("simplify", graph.__str__)

    inputs = []
    for slot, (node, layout) in enumerate(zip(graph.inputs, (*source.layouts(), None), strict=True)):
        strides, padded = layout or Layout(dense_strides(node.shape))
        state, size = node in graph.updates, math.prod(node.shape)
        inputs.append(Buffer(node.shape, node.dtype, slot, strides, padded, state, size=size))
    movable = [buffer for buffer in inputs if buffer.strides is None]
    kernels, updates, checks = lower(graph, inputs)
    observe("lower", lambda: _listed(kernels))
    kernels = update_in_place(fuse(kernels, updates), updates)
    observe("fuse", lambda: _listed(kernels))

    vectorised = chunk_long_reductions(lay_out(kernels, target), target)
    phases, threads = schedule(vectorised, target, most_threads)
    observe("schedule", lambda: _listed(phases))
    module, arena_bytes, inlined = emit_program(phases, threads, len(checks), target)
    text = module.text(jit.ATTRIBUTES)
    observe("llvm", lambda: text)
    observe("assembly", lambda: jit.assembly(text, target, inlined))

    moves = [(buffer.slot or 0, buffer.strides, buffer.size) for buffer in movable if buffer.strides]
    return Executable(jit.machine_code(text, target, inlined), arena_bytes, threads, moves, checks)


def _listed(items: Iterable[object]) -> str:
    return "\n".join(map(str, items))

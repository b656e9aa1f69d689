"""Tensors that a traced call leaves in attributes and variables, as `self.last_attention = weights` does.

If the call has not read what was there before, they are results like any other, which each run assigns.
"""

from typing import Any

from schuss.core.jit import pytree
from schuss.core.jit.guards import claim_outputs
from schuss.core.jit.guards.checks import PLAIN
from schuss.core.jit.guards.variables import Variable
from schuss.core.jit.records import opened
from schuss.core.tensors import Tensor
from schuss.core.tracing import Trace, is_traced
from schuss.ir.sizes import is_symbolic


def kept_variables(trace: Trace) -> list[Variable]:
    """Those of the call that is being observed, which then need no guards."""

    def is_result(old: Any, new: Any) -> bool:
        tensors = [
            leaf
            for leaf in pytree.flatten(opened(new))[0]
            if not (isinstance(leaf, PLAIN) or is_symbolic(leaf))
        ]
        if not tensors or not all(isinstance(x, Tensor) and is_traced(x.storage) for x in tensors):
            return False
        # schuss's own code is not observed, so only the graph shows whether it has read the old tensors.
        roots = [x.storage.root or x.storage for x in pytree.flatten(old)[0] if isinstance(x, Tensor)]
        return not any(root in trace.graph.states or root in trace.written for root in roots)

    return claim_outputs(is_result)

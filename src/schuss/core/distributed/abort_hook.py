"""Ends the whole MPI job when one of its ranks dies of an uncaught error.

Left alone, that rank would wait for the others in MPI's finaliser, while they wait for it in `fit`.
"""

import atexit
import sys


@atexit.register
def _abort_after_error() -> None:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not hasattr(sys, "last_value") or not mpi.Is_initialized() or mpi.Is_finalized():
        return
    if mpi.COMM_WORLD.size > 1:
        from mpi4py.run import set_abort_status

        set_abort_status(1)

"""schuss trains small and medium neural networks on compiled native code."""

from schuss import core
from schuss.compiler import get_num_threads, set_num_threads
from schuss.core import *  # noqa: F403

__all__ = ["get_num_threads", "set_num_threads"]
__all__ += core.__all__

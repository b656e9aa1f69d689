"""schuss trains small and medium neural networks on compiled native code."""

from schuss import core
from schuss.core import *  # noqa: F403

__all__ = []
__all__ += core.__all__

"""Tensors, their derivatives, and the tracing that turns tensor code into graphs.

The public names are those of the modules' `__all__`, and those that are imported here `as` themselves.
"""

# ruff: noqa: F403
import math as _math
import types as _types
import typing as _typing

from numpy import iinfo as iinfo

from schuss.core import autograd as autograd
from schuss.core import dtypes as _dtypes
from schuss.core import random as random
from schuss.core import tracing as tracing
from schuss.core.activations import log_softmax as log_softmax
from schuss.core.activations import logsumexp as logsumexp
from schuss.core.activations import relu as relu
from schuss.core.activations import sigmoid as sigmoid
from schuss.core.activations import softmax as softmax
from schuss.core.arithmetic import *
from schuss.core.autograd.checking import check_grads as check_grads
from schuss.core.autograd.transforms import grad as grad
from schuss.core.autograd.transforms import hessian as hessian
from schuss.core.autograd.transforms import hvp as hvp
from schuss.core.autograd.transforms import jacobian as jacobian
from schuss.core.autograd.transforms import value_and_grad as value_and_grad
from schuss.core.compiled import compile as compile
from schuss.core.creation import *
from schuss.core.dispatch import clone as clone
from schuss.core.dispatch import custom_gradient as custom_gradient
from schuss.core.dispatch import from_numpy as from_numpy
from schuss.core.dtypes import finfo as finfo
from schuss.core.dtypes import float32 as float32
from schuss.core.dtypes import float64 as float64
from schuss.core.dtypes import int32 as int32
from schuss.core.dtypes import int64 as int64
from schuss.core.dtypes import uint8 as uint8
from schuss.core.indexing import *
from schuss.core.jit.alerts import SlowCompileWarning as SlowCompileWarning
from schuss.core.jit.alerts import StaleTraceWarning as StaleTraceWarning
from schuss.core.jit.versioned import Watched as Watched
from schuss.core.jit.warmup import get_eager_compilation as get_eager_compilation
from schuss.core.jit.warmup import set_eager_compilation as set_eager_compilation
from schuss.core.loops.scan import scan as scan
from schuss.core.loops.vmap import vmap as vmap
from schuss.core.memory.buffers import TraceError as TraceError
from schuss.core.memory.devices import device as device
from schuss.core.memory.fast_paths import stacking_rows as _stacking_rows
from schuss.core.modes import enable_grad as enable_grad
from schuss.core.modes import inference_mode as inference_mode
from schuss.core.modes import is_grad_enabled as is_grad_enabled
from schuss.core.modes import no_grad as no_grad
from schuss.core.modes import set_grad_enabled as set_grad_enabled
from schuss.core.ops import spellings as _spellings
from schuss.core.ops.arranging import *
from schuss.core.ops.counting import *
from schuss.core.ops.elementwise import *
from schuss.core.ops.linalg.norms import *
from schuss.core.ops.linalg.solving import *
from schuss.core.ops.linalg.spectra import *
from schuss.core.ops.making import *
from schuss.core.ops.matrices import *
from schuss.core.ops.running import *
from schuss.core.ops.scattering import *
from schuss.core.ops.sorting import *
from schuss.core.ops.sparse import *
from schuss.core.ops.special import *
from schuss.core.ops.statistics import *
from schuss.core.products import *
from schuss.core.random import *
from schuss.core.reductions import *
from schuss.core.shapes import *
from schuss.core.tensors import *
from schuss.ir.arrays import DeviceError as DeviceError

e, inf, nan, pi = _math.e, _math.inf, _math.nan, _math.pi
bool, double, float, int, long = _dtypes.boolean, float64, float32, int32, int64


if not _typing.TYPE_CHECKING:
    stack = _stacking_rows(stack)  # noqa: F405
    _spellings.publish(globals())
    __all__ = ["autograd", "random", "tracing"]
    __all__ += [
        n for n, x in globals().items() if not n.startswith("_") and not isinstance(x, _types.ModuleType)
    ]

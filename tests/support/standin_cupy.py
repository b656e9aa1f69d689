"""A stand-in for the part of CuPy that schuss uses, for machines without a GPU.

Its arrays keep their elements in NumPy arrays, and are as strict as CuPy's: they neither turn into NumPy's
nor mix with them. Where CuPy promises less than NumPy, they take care to differ from NumPy.
"""

import functools
import math
import sys
from types import SimpleNamespace

import numpy as np

MEMORY = 1 << 32  # the most bytes in one array

_FUNCTIONS = """
    all any arange argsort argwhere array_equal ascontiguousarray atleast_1d broadcast_to concatenate
    empty_like isfinite isnan may_share_memory shares_memory take where zeros_like
"""
_METHODS = """
    all any argmax argmin astype copy cumsum fill max mean min prod ravel reshape squeeze sum take transpose
    view
"""
_ATOMIC_TYPES = ("int32", "uint32", "uint64", "float32", "float64")


def install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", sys.modules[__name__])


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


def _inner(value):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if type(value) in (tuple, list):
        return type(value)(map(_inner, value))
    return value._host if isinstance(value, ndarray) else value


def _outer(value, *operands):
    """Even a single number stays on the device."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    arrays = [operand for operand in operands if isinstance(operand, ndarray)]
    for array in arrays:
        if value is array._host:
            return array
    viewed = next((array for array in arrays if np.may_share_memory(value, array._host)), None)
    return ndarray(np.asarray(value), viewed if viewed is None or viewed.base is None else viewed.base)


def _on_device(function):
    def call(*args, **kwargs):
        with np.errstate(all="ignore"):
            result = function(*_inner(args), **{name: _inner(value) for name, value in kwargs.items()})
        return _outer(result, *args)

    return call


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __hash__ = None

    def __init__(self, host, base=None):
        self._host, self.base = host, base
        for name in ("shape", "dtype", "strides", "ndim", "size", "itemsize", "nbytes"):
            setattr(self, name, getattr(host, name))

    @property
    def data(self):
        return SimpleNamespace(ptr=self._host.ctypes.data)

    @property
    def flags(self):
        own = self._host.flags
        return SimpleNamespace(
            c_contiguous=own.c_contiguous, f_contiguous=own.f_contiguous, owndata=self.base is None
        )

    @property
    def T(self):
        return self.transpose()

    def __getattr__(self, name):
        if name in ("item", "tolist"):
            return getattr(self._host, name)
        if name not in _METHODS.split():
            raise AttributeError(name)
        if name == "copy":
            _reserve(self.shape, self.dtype)
        return functools.partial(_on_device(getattr(np.ndarray, name)), self)

    def get(self, out=None):
        if out is None:
            return self._host.copy()
        out[...] = self._host
        return out

    def set(self, array):
        if not isinstance(array, np.ndarray) or array.dtype != self.dtype:
            raise TypeError(f"Only a NumPy array of {self.dtype} can be set")
        if array.shape != self.shape:
            raise ValueError("Shape mismatch")
        if not self._host.flags.forc:
            raise RuntimeError("Cannot set to non-contiguous array")
        self._host[...] = array

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return _on_device(ufunc)(*inputs, **kwargs) if method == "__call__" else NotImplemented

    def __array_function__(self, function, types, args, kwargs):
        known = function.__name__ in [*_FUNCTIONS.split(), "copyto"]
        return getattr(sys.modules[__name__], function.__name__)(*args, **kwargs) if known else NotImplemented

    def __getitem__(self, key):
        return _outer(self._host[_key(key)], self)

    def __setitem__(self, key, value):
        key, value = _key(key), _inner(value)
        if all(isinstance(part, np.ndarray) and part.dtype.kind != "b" for part in key[:-1]) and key[:-1]:
            # Where an index repeats, any value may stay. Here the first does.
            indices = np.broadcast_arrays(*key[:-1])
            values = np.broadcast_to(value, self._host[key].shape)
            self._host[tuple(map(np.flip, indices))] = np.flip(values, tuple(range(indices[0].ndim)))
            return
        target = self._host[key]
        if np.may_share_memory(target, value) and target.ctypes.data != value.ctypes.data:
            raise RuntimeError("A copy between overlapping arrays is undefined")
        self._host[key] = value

    def __len__(self):
        return len(self._host)

    def __bool__(self):
        return bool(self._host)

    def __int__(self):
        return int(self._host)

    def __float__(self):
        return float(self._host)

    def __reduce__(self):
        return asarray, (self.get(),)

    def __repr__(self):
        return repr(self._host)


def _key(key):
    """Indices may come from the host. The closing `...` makes a single element a view, as in CuPy."""
    parts = [
        part._host if isinstance(part, ndarray) else part for part in (key if type(key) is tuple else [key])
    ]
    return tuple(parts) if any(part is ... for part in parts) else (*parts, ...)


def _reserve(shape, dtype):
    if (size := math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize) > MEMORY:
        raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes.")


def zeros(shape, dtype=float):
    _reserve(shape, dtype)
    return ndarray(np.zeros(shape, dtype))


def empty(shape, dtype=float):
    array = zeros(shape, dtype)
    array._host.reshape(-1).view(np.uint8)[:] = 0xFF if array.dtype != bool else 1  # NaN, in floats
    return array


def asarray(values, dtype=None):
    if isinstance(values, ndarray):
        return values.astype(dtype or values.dtype, copy=False)
    return ndarray(np.array(values, dtype))


def asnumpy(array):
    return array.get() if isinstance(array, ndarray) else np.asarray(array)


def copyto(target, source):
    _on_device(np.copyto)(target, source)


def argsort(array, axis=-1, kind=None):
    return _on_device(np.argsort)(array, axis, kind="stable")


def _atomic(ufunc):
    def at(target, indices, values):
        if target.dtype.name not in _ATOMIC_TYPES:
            raise TypeError(f"cupy.{ufunc.__name__}.at only supports {', '.join(_ATOMIC_TYPES)}")
        ufunc.at(*_inner((target, indices, values)))

    function = _on_device(ufunc)
    function.at = at
    return function


add, maximum = _atomic(np.add), _atomic(np.maximum)
lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_on_device(np.lib.stride_tricks.as_strided)))
cuda = SimpleNamespace(
    Device=lambda id=0: SimpleNamespace(id=id, compute_capability="90", use=lambda: None),
    get_current_stream=lambda: SimpleNamespace(ptr=0),
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 1,
        deviceSynchronize=lambda: None,
        memGetInfo=lambda: (MEMORY, MEMORY),
        CUDARuntimeError=CUDARuntimeError,
    ),
)


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=lambda: 0, total_bytes=lambda: 0)


def __getattr__(name):
    if name not in _FUNCTIONS.split():
        raise AttributeError(f"The stand-in for CuPy has no {name!r}")
    return _on_device(getattr(np, name))

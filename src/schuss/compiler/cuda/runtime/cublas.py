"""The few calls to cuBLAS. CuPy's own refuse to run while a graph is being captured."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_double, c_float, c_int64, c_size_t, c_void_p

from schuss.compiler.cuda.executable import WORKSPACE_BYTES, Gemm
from schuss.ir.arrays import DeviceError

_TYPES = {4: (c_float, 0), 8: (c_double, 1)}  # CUDA_R_32F and CUDA_R_64F
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_16BF = 68, 70, 75
_DEFAULT_ALGORITHM = -1


class Cublas:
    """A handle whose work goes to `stream`."""

    def __init__(self, stream: int) -> None:
        from cuda import pathfinder

        try:
            found = pathfinder.load_nvidia_dynamic_lib("cublas")
        except pathfinder.DynamicLibNotFoundError as error:
            raise DeviceError('cuBLAS is missing. Install it with `pip install "schuss[cuda]"`.') from error
        self._library, self._handle = ctypes.CDLL(found.abs_path), c_void_p()
        self._library.cublasGetStatusString.restype = ctypes.c_char_p
        self._check(self._library.cublasCreate_v2(byref(self._handle)))
        self._call("cublasSetStream_v2", c_void_p(stream))  # first, since it forgets the workspace

    def multiply(self, gemm: Gemm, pointers: Sequence[int], workspace: int, precision: str) -> None:
        scalar, type = _TYPES[gemm.itemsize]
        narrow = _COMPUTE_32F_FAST_16BF if precision == "bfloat16" else _COMPUTE_32F
        a, b, c = (
            (c_void_p(pointer), type, c_int64(pitch), c_int64(stride))
            for pointer, pitch, stride in zip(pointers, gemm.pitches, gemm.strides, strict=True)
        )
        self._call("cublasSetWorkspace_v2", c_void_p(workspace), c_size_t(WORKSPACE_BYTES))
        self._call(
            "cublasGemmStridedBatchedEx_64",
            *map(int, gemm.transposed[:2]),
            *map(c_int64, (gemm.m, gemm.n, gemm.k)),
            *(byref(scalar(1)), *a, *b, byref(scalar(0)), *c),
            c_int64(gemm.batch),
            narrow if scalar is c_float else _COMPUTE_64F,
            _DEFAULT_ALGORITHM,
        )

    def _call(self, name: str, *arguments: object) -> None:
        self._check(getattr(self._library, name)(self._handle, *arguments))

    def _check(self, status: int) -> None:
        if status:
            raise DeviceError(f"cuBLAS failed: {self._library.cublasGetStatusString(status).decode()}.")

"""Everything that is asked of NVIDIA's driver. Memory on the GPU comes from CuPy."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from schuss.compiler.cuda.runtime.cublas import Cublas
from schuss.compiler.cuda.target import BLOCK, Gpu
from schuss.ir import locks, nccl
from schuss.ir.arrays import DeviceError, cupy
from schuss.ir.primitives import Array, DType


class Handle:
    """Something of the driver's, which is freed with this object."""

    def __init__(self, value: Any, free: Callable[[Any], object]) -> None:
        self.value = value
        weakref.finalize(self, free, value).atexit = False


class Driver:
    """For the GPU that is CuPy's current one at first use. Work goes to CuPy's current stream."""

    def __init__(self) -> None:
        self._cupy = cupy()
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise DeviceError(
                'Compiled steps on the GPU need cuda-bindings. Install it with `pip install "schuss[cuda]"`.'
            ) from error
        self._api: Any = driver
        self._call("cuInit", 0)
        device = self._call("cuDeviceGet", self._cupy.cuda.runtime.getDevice())
        self._context = self._call("cuDevicePrimaryCtxRetain", device)
        self.enter()
        names = "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT"
        attributes = [getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}") for name in names]
        major, minor, sm_count = (self._call("cuDeviceGetAttribute", each, device) for each in attributes)
        self.gpu = Gpu(10 * major + minor, sm_count)
        self._recorder = self._call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        self._recording = locks.lock()

    def enter(self) -> None:
        """Each thread calls this before any other method."""
        self._call("cuCtxSetCurrent", self._context)

    def load(self, ptx: bytes) -> Handle:
        return Handle(self._call("cuModuleLoadData", ptx + b"\0"), self._api.cuModuleUnload)

    def pinned(self, size: int) -> Array:
        """Bytes on the host that the GPU can copy without the CPU's help."""
        return np.frombuffer(self._cupy.cuda.alloc_pinned_memory(size), np.uint8, size)

    # Recording a graph

    def record(self, work: Callable[[], None]) -> Handle:
        """The graph of the launches and products that `work` asks for."""
        with self._recording:
            relaxed = self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED  # other threads carry on
            self._call("cuStreamBeginCapture", self._recorder, relaxed)
            try:
                work()
            except BaseException:
                self._api.cuStreamEndCapture(self._recorder)
                raise
            graph = Handle(self._call("cuStreamEndCapture", self._recorder), self._api.cuGraphDestroy)
        return Handle(self._call("cuGraphInstantiate", graph.value, 0), self._api.cuGraphExecDestroy)

    def launch(
        self,
        module: Handle,
        name: str,
        blocks: int,
        pointers: Sequence[int],
        numbers: Sequence[int],
        early: bool,
    ) -> None:
        """If `early`, it is set up while the launch before it runs, and its code then waits for that."""
        config = self._api.CUlaunchConfig()
        config.gridDimX, config.blockDimX, config.hStream = blocks, BLOCK, self._recorder
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        if early:
            overlap = self._api.CUlaunchAttribute()
            overlap.id = self._api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        function = self._call("cuModuleGetFunction", module.value, name.encode())
        parameters = (
            (*pointers, *numbers),
            (ctypes.c_void_p,) * len(pointers) + (ctypes.c_int64,) * len(numbers),
        )
        self._call("cuLaunchKernelEx", config, function, parameters, 0)

    def all_reduce(self, handle: int, address: int, count: int, dtype: DType) -> None:
        nccl.all_reduce(handle, address, count, dtype, int(self._recorder))

    @locks.cached_property
    def cublas(self) -> Cublas:
        return Cublas(int(self._recorder))

    # Running one

    def upload(self, address: int, source: Array) -> None:
        self._call("cuMemcpyHtoDAsync", address, source.ctypes.data, source.nbytes, self._stream())

    def run(self, graph: Handle) -> None:
        self._call("cuGraphLaunch", graph.value, self._stream())

    def download(self, target: Array, address: int) -> None:
        """Also waits for all the work so far."""
        self._call("cuMemcpyDtoHAsync", target.ctypes.data, address, target.nbytes, self._stream())
        self._call("cuStreamSynchronize", self._stream())

    def _stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream().ptr)

    def _call(self, name: str, *arguments: object) -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        if status == self._api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError('The GPU is full. Use smaller batches or a smaller model, or device="cpu".')
        if status != self._api.CUresult.CUDA_SUCCESS:
            reason = self._api.cuGetErrorString(status)[1] or b"unknown error"
            raise DeviceError(f"NVIDIA's driver failed in {name}: {reason.decode()}.")
        return results[0] if results else None


@cache
def shared_driver() -> Driver:
    return Driver()

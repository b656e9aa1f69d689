import functools
import platform

import pytest
import simulated_grid
import standin_cupy

from schuss.compiler.cuda import pipeline
from schuss.compiler.cuda.runtime import driver
from schuss.ir import arrays


@functools.cache
def has_gpu():
    try:
        arrays.cupy()
    except arrays.DeviceError:
        return False
    return True


simulated_driver = functools.cache(simulated_grid.SimulatedDriver)


def pytest_report_header():
    return f"GPU: {'real' if has_gpu() else 'simulated'}"


@pytest.fixture
def gpu(monkeypatch):
    """The real one if there is one, and otherwise stand-ins for CuPy and for the driver."""
    if has_gpu():
        return
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("The simulated grid needs Linux on x86-64.")
    standin_cupy.install(monkeypatch)
    monkeypatch.setattr(driver, "shared_driver", simulated_driver)
    monkeypatch.setattr(pipeline, "assemble", simulated_grid.assemble)


@pytest.fixture
def costs(gpu, monkeypatch):
    """Changes fields of the GPU's cost model, for this test alone."""

    def change(**fields):
        device = driver.shared_driver()
        monkeypatch.setattr(device, "gpu", device.gpu._replace(costs=device.gpu.costs._replace(**fields)))

    return change

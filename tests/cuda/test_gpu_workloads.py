"""The benchmark's eight workloads: their PTX is valid, and they train on the GPU as they do elsewhere."""

import copy
import dataclasses
import functools
import re
import subprocess

import numpy as np
import pytest

import networks
import schuss
from schuss.compiler.cuda import pipeline
from schuss.compiler.cuda.target import Gpu
from schuss.compiler.unit import CompileUnit
from schuss.core.tracing import Trace
from workloads import WORKLOADS


def stepper(workload, model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = networks.loss(schuss, workload)(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def traced(workload):
    model = networks.network(schuss, workload)
    step = stepper(workload, model, networks.optimizer(schuss, workload, model))
    with Trace() as trace:
        batch = [trace.argument((workload.batch, *each.shape[1:]), each.dtype) for each in workload.data()]
        return CompileUnit(trace.finish([step(*batch)]))


@functools.cache
def compiled_for(name, capability):
    return pipeline.compile_unit(traced(WORKLOADS[name]), Gpu(capability, sm_count=132))


@pytest.mark.parametrize(("name", "capability"), [*((name, 90) for name in WORKLOADS), ("tiny", 75)])
def test_ptxas_accepts_the_kernels(name, capability, tmp_path):
    ptxas = pytest.importorskip("cuda.pathfinder").find_nvidia_binary_utility("ptxas")
    executable = compiled_for(name, capability)
    (tmp_path / "step.ptx").write_bytes(executable.code)
    subprocess.run(
        [ptxas, f"-arch=sm_{capability}", "step.ptx", "-o", "step.cubin"], cwd=tmp_path, check=True
    )
    binary = (tmp_path / "step.cubin").read_bytes()
    assert all(call.function.encode() in binary for call in executable.calls if call.function)
    if capability >= 90:  # a launch starts early, so it must touch no memory until the one before has ended
        for entry in executable.code.decode().split(".entry")[1:]:
            assert entry.index("griddepcontrol.wait") < re.search(r"(ld|st|atom)\.global", entry).start()
            assert "ld.global.nc" not in entry


@pytest.mark.parametrize("name", WORKLOADS)
def test_compiled_steps_agree_with_eager_ones_on_the_cpu(gpu, name):
    """With plain descent, so that the change in each weight shows its gradient."""
    workload = dataclasses.replace(WORKLOADS[name], full_batches=1)
    schuss.manual_seed(0)
    ours = networks.network(schuss, workload)
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    x, y = map(schuss.from_numpy, workload.data())
    steps = [
        stepper(workload, m, schuss.optim.SGD(m.parameters(), 0.05, 0.9)) for m in (ours.to("cuda"), theirs)
    ]
    compiled = schuss.compile(steps[0])
    for _ in range(2):
        assert compiled(x.cuda(), y.cuda()).item() == pytest.approx(steps[1](x, y).item(), rel=1e-4)
    for key, value in ours.state_dict().items():
        expected = theirs.state_dict()[key].numpy()
        change = np.linalg.norm(expected - start[key].numpy())
        assert np.linalg.norm(value.cpu().numpy() - expected) <= 0.01 * change + 1e-6, key


@pytest.mark.parametrize(("name", "most"), [("online", 1), ("tiny", 3), ("table", 8), ("transformer", 20)])
def test_a_step_takes_few_launches(name, most):
    assert len(compiled_for(name, 90).calls) <= most

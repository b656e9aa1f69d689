import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from schuss.compiler import Program
from schuss.ir import primitives as p
from schuss.ir.collectives import ALL_REDUCE
from schuss.ir.graph import Graph


def test_three_real_ranks_pass_every_case():
    script = Path(__file__).parents[2] / "support" / "summing_ranks.py"
    launcher = Path(sys.executable).with_name("mpiexec.gforker")
    command = [launcher, "-n", "3", sys.executable, "-m", "mpi4py", script]
    job = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert job.stdout.split() == re.findall(r"^def (\w+)", script.read_text(), re.MULTILINE), job.stderr
    assert job.returncode == 0


def test_products_write_straight_into_the_message():
    graph = Graph()
    handles = graph.argument((7,), p.INT64)
    x, y = (graph.argument((64, 32), np.dtype(np.float32)) for _ in range(2))
    products = [graph.apply(p.CONTRACT, x, other, left=(0, 1), right=(0, 2), out=(1, 2)) for other in (x, y)]
    graph.apply(ALL_REDUCE, handles, *products)
    kernels = re.findall(r"^for .*", Program(graph).explain("fuse"), re.MULTILINE)
    assert ["reduce" in kernel for kernel in kernels] == [True, True, False]

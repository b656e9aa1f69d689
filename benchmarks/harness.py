"""Times libraries side by side on Linux. Each lives in a worker process, and one works at a time."""

import json
import os
import re
import select
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from worker import SAMPLE_SECONDS
from workloads import parse


def _place(cpu: int) -> tuple[bool, int]:
    """Hyperthreads go last, so that the first few are whole cores."""
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings.exists() and re.split(r"\D", siblings.read_text())[0] != str(cpu), cpu


CORES = sorted(os.sched_getaffinity(0), key=_place)
# A pinned OpenBLAS kernel slows the peers that are built on NumPy. Without bytecode, an editable schuss
# would parse its source at every import, which an installed library never does.
HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OMP_NUM_THREADS", "PYTHONDONTWRITEBYTECODE")
HOPELESS = 2  # a peer that is this many times slower than another is not sampled again
SETTLE_SECONDS = 0.03  # for the threads of the last worker to stop spinning


def environment(**variables: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in HANDICAPS} | variables


class WorkerError(Exception):
    pass


class Worker:
    """A process that runs worker.py. It is ended if a call takes more than `patience` seconds."""

    def __init__(self, cores: int = len(CORES), patience: float = 600, **variables: str) -> None:
        self.cores, self.patience = cores, patience
        # Thread pools are sized on import, so the process must have its cores from the start.
        pinned = ["taskset", "--cpu-list", ",".join(map(str, CORES[:cores]))] if cores < len(CORES) else []
        self.process = subprocess.Popen(
            [*pinned, sys.executable, Path(__file__).with_name("worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment(**variables),
            bufsize=0,
        )

    def call(self, *request: Any) -> Any:
        if self.process.poll() is not None:
            raise WorkerError("its process had ended")
        with suppress(BrokenPipeError):  # the missing answer reports it
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
        if not select.select([self.process.stdout], [], [], self.patience)[0]:
            self.close()
            raise WorkerError(f"no answer within {self.patience} s")
        if not (line := self.process.stdout.readline()):
            raise WorkerError(f"its process ended with status {self.process.wait()}")
        if "error" in (answer := json.loads(line)):
            raise WorkerError(answer["error"])
        return answer["value"]

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


@dataclass(eq=False)
class Trial:
    """One runner on one workload. A runner is `LIBRARY:MODE` or `LIBRARY:MODE:PRECISION`."""

    runner: str
    workload: str
    worker: Worker
    options: dict[str, str] = field(default_factory=dict)
    first_seconds: float | None = None  # from before the library's import to the end of the first epoch
    samples: list[float] = field(default_factory=list)  # microseconds for a step

    @property
    def ours(self) -> bool:
        return self.runner.startswith("schuss")

    def prepare(self) -> None:
        library, mode, *precision = self.runner.split(":")
        options = self.options | ({"precision": precision[0]} if precision else {})
        with self.reporting_failure():
            self.first_seconds = self.worker.call("prepare", id(self), self.workload, library, mode, options)

    def sample(self, seconds: float = SAMPLE_SECONDS) -> None:
        time.sleep(SETTLE_SECONDS)
        with self.reporting_failure():
            epoch = self.worker.call("sample", id(self), seconds)
            self.samples.append(epoch / parse(self.workload).steps * 1e6)

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            self.first_seconds = None
            print(f"{self.runner} failed on {self.workload}: {error}", file=sys.stderr)


def prepare_together(trials: Iterable[Trial], seconds: float = float("inf")) -> None:
    """Builds and compiles in all the workers at once. No trial is begun after `seconds`."""
    queues, deadline = defaultdict(list), time.monotonic() + seconds
    for trial in trials:
        queues[trial.worker].append(trial)

    def work_through(queue: list[Trial]) -> None:
        for trial in queue:
            with trial.reporting_failure():
                if time.monotonic() > deadline:
                    raise WorkerError("no time was left to compile it")
                trial.prepare()

    with ThreadPoolExecutor(len(queues) or 1) as pool:
        list(pool.map(work_through, queues.values()))


def race(trials: Sequence[Trial], rounds: int, seconds: float = SAMPLE_SECONDS) -> dict[str, float]:
    """Each runner's median time for a step in microseconds, at its best if it has several trials.

    The trials take turns, so that a drift in the machine's speed affects them alike.
    """
    for done in range(rounds):
        best = min((min(trial.samples) for trial in trials if trial.samples and not trial.ours), default=0)
        for trial in trials:
            hopeless = not trial.ours and trial.samples and min(trial.samples) > HOPELESS * best
            if trial.first_seconds is not None and len(trial.samples) <= done and not hopeless:
                trial.sample(seconds)
    times: dict[str, list[float]] = defaultdict(list)
    for trial in trials:
        if trial.samples:
            times[trial.runner].append(statistics.median(trial.samples))
    return {runner: min(medians) for runner, medians in times.items()}

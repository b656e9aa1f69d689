"""Batch norm's statistics for weights that no step has run with, as their average."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from schuss import core
from schuss.core.distributed import batch_shard
from schuss.nn.inputs import attributes_kept
from schuss.nn.normalization import Estimate, estimating, holding_frozen
from schuss.train.checkpoint.snapshot import Snapshot
from schuss.train.problem import Batch, Task
from schuss.train.step.epoch_runner import Sweep

_ROWS = 2048  # a mean over these is off by 2% of the spread, which is less than a running one is


class Statistics:
    """Measured by forward passes in training mode, as PyTorch's `update_bn` does, but on a few batches.

    The rows and the random draws are the same each time, so the result depends on the weights alone.
    """

    def __init__(self, task: Task) -> None:
        self._task = _sampled(task)
        self._estimate, self._random = Estimate(core.zeros((), dtype=core.float64)), core.Generator(0)
        self._sweep = Sweep(self._task, self._forward)

    @classmethod
    def of(cls, task: Task) -> "Statistics | None":
        """None if the model keeps none."""
        if not any(each.is_floating_point() for each in task.model.buffers()):
            return None
        with attributes_kept(task.model), estimating(estimate := Estimate(core.zeros(()))):
            task.graph()
        return cls(task) if estimate.statistics & set(task.model.buffers()) else None

    def _forward(self, batch: Batch) -> None:
        with core.no_grad(), core.random.using(self._random), batch_shard.within(batch.share):
            with holding_frozen(), estimating(self._estimate):
                self._task.forward(batch)
            self._estimate.batches.add_(1)

    def measure(self) -> None:
        others = Snapshot(self._sweep.changes - {each.storage for each in self._estimate.statistics})
        try:
            for block in self._sweep.slices(self._task.examples.rows()):
                self._sweep.run(block)
        finally:
            others.restore()

    @contextmanager
    def measured(self) -> Iterator[None]:
        """Until the block ends."""
        own = Snapshot(self._estimate.statistics)
        try:
            self.measure()
            yield
        finally:
            own.restore()


def _sampled(task: Task) -> Task:
    """The task on whole batches of rows that are drawn at random, or on a source's first batches."""
    if task.source is not None:
        task = task.held(task.source, _ROWS * task.examples.nbytes // len(task.examples))
    size, whole, _ = task.batching()
    wanted = size * min(whole, math.ceil(_ROWS / size))
    rows = task.examples.rows()
    chosen = np.random.default_rng(0).choice(rows, math.ceil(len(rows) * wanted / sum(task.shards)), False)
    return replace(task, examples=replace(task.examples, subset=chosen))

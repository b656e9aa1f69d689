"""A model may initialise itself in its first call, which a trace or a trial run must not use up."""

from dataclasses import replace

import numpy as np

from schuss.train.problem import Task
from schuss.train.step.epoch_runner import Sweep
from schuss.train.step.traced import UserCode


def make_first_call(task: Task, shuffle: bool) -> None:
    """If computing the loss changes Python state, do it once on a batch, before anything else looks."""
    if task.source is not None:
        task = replace(task, batch_size=sum(task.shards), source=None)
    task, rows = replace(task, code=UserCode()), task.examples.rows()
    sweep = Sweep(task, task.batch_loss)
    if task.team.any(sweep.has_effects):
        order = np.random.default_rng(0).permutation(rows) if shuffle else rows
        for block in sweep.slices(order, range(1)):
            sweep.run(block)

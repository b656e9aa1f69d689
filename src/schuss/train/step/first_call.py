"""A model may initialise itself in its first call, which a trace or a trial run must not use up."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from schuss import core
from schuss.nn import BatchNorm1d, BatchNorm2d
from schuss.train.problem import TrainingProblem
from schuss.train.step.epoch_runner import EpochRunner
from schuss.train.step.snapshot import Snapshot
from schuss.train.step.traced import UserCode


def make_first_call(problem: TrainingProblem, shuffle: bool) -> None:
    """If computing the loss changes Python state that it reads, do it once, before anything else looks."""
    if problem.source is not None:
        problem = replace(problem, batch_size=sum(problem.shard_sizes), source=None)
    problem, rows = replace(problem, code=UserCode()), problem.examples.rows()
    with closing(problem.code):
        runner, first = EpochRunner(problem, problem.batch_loss), problem.code.first_call
        if not problem.world.any(first is not None and first.initialises):
            return
        norms = [each for each in problem.model.modules() if isinstance(each, BatchNorm1d | BatchNorm2d)]
        # The first step comes to these again.
        before = Snapshot([core.random.current().state, *(each for norm in norms for each in norm.buffers())])
        for group in runner.slices(np.random.default_rng(0).permutation(rows) if shuffle else rows, range(1)):
            runner.run(group)
        before.restore()

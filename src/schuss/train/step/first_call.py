"""A model may initialise itself in its first call, which a trace or a trial run must not use up."""

from dataclasses import replace

import numpy as np

from schuss.train.problem import TrainingProblem
from schuss.train.step.epoch_runner import EpochRunner
from schuss.train.step.traced import UserCode


def make_first_call(problem: TrainingProblem, shuffle: bool) -> None:
    """If computing the loss changes Python state, do it once on a batch, before anything else looks."""
    if problem.source is not None:
        problem = replace(problem, batch_size=problem.size, source=None)
    problem, rows = replace(problem, code=UserCode()), problem.examples.rows()
    runner = EpochRunner(problem, problem.batch_loss)
    if problem.total(runner.has_effects):
        order = np.random.default_rng(0).permutation(rows) if shuffle else rows
        for group in runner.slices(order, range(1)):
            runner.run(group)

"""`lr="auto"` for mini-batches and adaptive methods: trial runs choose the rate."""

import math

from schuss.ir.primitives import Array
from schuss.train.divergence import LastGood
from schuss.train.method import Method
from schuss.train.steps import Report, Steps
from schuss.train.task import Task
from schuss.train.trials import Trials

_RETRIES = 12


class TunedSteps:
    def __init__(self, task: Task, method: Method, length: int) -> None:
        self._task, self._method, self._length = task, method, length
        self._steps = Steps(task, method)

    def epoch(self, order: Array, report: Report) -> float:
        return self._steps.epoch(order, report)

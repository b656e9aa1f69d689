"""Min-sum belief propagation: a label for each buffer and a candidate for each kernel, at a low total cost.

A candidate has a cost, and pays a penalty for each preference that a label fails. If a writer costs 10 by
rows and 11 by columns, and its reader pays 5 unless it finds columns, both take columns. Layouts and
partitions are chosen so, in linear time, and a preference at one end of a network can reach the other.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from operator import add, sub
from typing import Generic, NamedTuple, TypeVar

from schuss.compiler.loopir.kernel import Buffer

T = TypeVar("T")
Label = Hashable
Costs = dict[int, float]  # by the number of a label
Savings = list[tuple[int, int, float]]  # each with the numbers of its candidate and its label

_SWEEPS = 6
_ROUNDING = 1e-4  # cycles
_NO_NEWS = 1e-7  # a smaller change in a message is not worth passing on


class Preference(NamedTuple):
    buffer: Buffer
    labels: Sequence[Label]
    penalty: float  # if the buffer has none of them


class Candidate(NamedTuple, Generic[T]):
    choice: T
    cost: float
    preferences: list[Preference]

    def times(self, repeats: int) -> "Candidate[T]":
        if repeats == 1:
            return self
        preferences = [each._replace(penalty=each.penalty * repeats) for each in self.preferences]
        return Candidate(self.choice, self.cost * repeats, preferences)


def solve(kernels: Sequence[Sequence[Candidate[T]]]) -> tuple[list[T], dict[Buffer, Label]]:
    variables: dict[Buffer, _Variable] = defaultdict(_Variable)
    factors = [_Factor(candidates, variables) for candidates in kernels]
    contested: dict[_Variable, list[_Factor[T]]] = {}  # each with its kernels
    for variable in variables.values():
        variable.belief = [0.0] * len(variable.labels)
        if len(variable.labels) > 1:
            contested[variable] = []
    for factor in factors:
        factor.prune()
        for variable in factor.savings:
            contested[variable].append(factor)
    for sweep in range(_SWEEPS):
        for factor in factors[:: 1 if sweep % 2 else -1]:
            factor.update()

    # Settling one buffer at a time, and telling its kernels, breaks ties in the same way throughout.
    for variable, users in contested.items():
        for factor in users:
            factor.update()
        variable.settle()

    for variable, users in contested.items():
        costs = dict.fromkeys([variable.chosen, *variable.labels.values()], 0.0)
        for factor in users:
            for label, cost in factor.savings_by_label(variable).items():
                costs[label] += cost
        variable.chosen = _cheapest(costs)
    chosen = {buffer: list(each.labels)[each.chosen] for buffer, each in variables.items()}
    return [factor.best() for factor in factors], chosen


def _cheapest(costs: Costs) -> int:
    """The key of least cost: the first, among those that only rounding tells apart."""
    least = min(costs.values())
    return next(key for key, cost in costs.items() if cost <= least + _ROUNDING)


class _Variable:
    """One buffer in the factor graph."""

    def __init__(self) -> None:
        self.labels: dict[Label, int] = {}  # each with its number
        self.belief: list[float] = []  # the sum of its kernels' messages, by label
        self.changes = 0  # of its belief
        self.is_settled = False
        self.chosen = 0

    def settle(self) -> None:
        self.chosen = _cheapest(dict(enumerate(self.belief)))
        self.belief = [0.0 if label == self.chosen else math.inf for label in self.labels.values()]
        self.is_settled = True
        self.changes += 1


class _Factor(Generic[T]):
    """One kernel in the factor graph, with its messages to its buffers. It prefers few of their many labels,
    so a candidate's cost includes all its penalties, and each preferred label is a saving on that.
    """

    def __init__(self, candidates: Sequence[Candidate[T]], variables: dict[Buffer, _Variable]) -> None:
        self.candidates = candidates
        self.costs: list[float] = []
        self.savings: dict[_Variable, Savings] = {}
        for at, (_, cost, preferences) in enumerate(candidates):
            own: dict[tuple[_Variable, int], float] = {}
            for buffer, labels, penalty in preferences:
                cost += penalty
                for label in dict.fromkeys(labels):
                    variable = variables[buffer]
                    key = variable, variable.labels.setdefault(label, len(variable.labels))
                    own[key] = own.get(key, 0) + penalty
            self.costs.append(cost)
            for (variable, number), saving in own.items():
                self.savings.setdefault(variable, []).append((at, number, saving))
        self.sent: dict[_Variable, Costs] = {}
        self.heard = -1  # the changes of its buffers' beliefs, as of its last update

    def prune(self) -> None:
        """Drops the buffers that have one label, and the savings of candidates that lose even with them."""
        for variable in [variable for variable in self.savings if len(variable.labels) == 1]:
            for at, _, saving in self.savings.pop(variable):
                self.costs[at] -= saving
        bound, least = min(self.costs) + _ROUNDING, self._gains()[0]
        self.savings = {
            variable: kept
            for variable, savings in self.savings.items()
            if (kept := [each for each in savings if least[each[0]] <= bound])
        }
        self.sent = {variable: {} for variable in self.savings}

    def update(self) -> None:
        """Tell each buffer what each label would save this kernel, given what it has heard from others."""
        if self.heard == sum([variable.changes for variable in self.sent]):
            return
        for variable, sent in self.sent.items():
            if not variable.is_settled:
                for label, cost in sent.items():
                    variable.belief[label] -= cost
        totals, gains = self._gains()
        for (variable, savings), own in zip(self.savings.items(), gains, strict=True):
            if not variable.is_settled:
                self._send(variable, _message(savings, list(map(add, totals, own))))
        self.heard = sum([variable.changes for variable in self.sent])

    def savings_by_label(self, variable: _Variable) -> Costs:
        """What each label of one buffer saves it, while the others keep those that they have."""
        return _message(self.savings[variable], self._costs(without=variable))

    def best(self) -> T:
        return self.candidates[_cheapest(dict(enumerate(self._costs())))].choice

    def _gains(self) -> tuple[list[float], list[list[float]]]:
        """The candidates' least costs, and the most that each buffer saves each, less what others lose."""
        totals, gains = self.costs, []
        for variable, savings in self.savings.items():
            belief, floor, own = variable.belief, min(variable.belief), [0.0] * len(totals)
            for at, label, saving in savings:
                if (net := saving + floor - belief[label]) > own[at]:
                    own[at] = net
            totals = list(map(sub, totals, own))
            gains.append(own)
        return totals, gains

    def _send(self, variable: _Variable, message: Costs) -> None:
        last, self.sent[variable] = self.sent[variable], message
        is_news = last.keys() != message.keys()
        for label, cost in message.items():
            variable.belief[label] += cost
            is_news = is_news or abs(cost - last[label]) > _NO_NEWS
        variable.changes += is_news

    def _costs(self, without: _Variable | None = None) -> list[float]:
        """Of the candidates, under the chosen labels."""
        costs = self.costs.copy()
        for variable, savings in self.savings.items():
            for at, label, saving in savings if variable is not without else ():
                if label == variable.chosen:
                    costs[at] -= saving
        return costs


def _message(savings: Savings, without: list[float]) -> Costs:
    """How far each label of a buffer lowers the least cost, given the candidates' costs with none."""
    least, message = min(without), Costs()
    for at, label, saving in savings:
        if (net := without[at] - saving - least) < message.get(label, 0):
            message[label] = net
    return message

"""Min-sum belief propagation: a label for each buffer and a candidate for each kernel, at a low total cost.

A candidate has a cost, and pays a penalty for each preference that a label fails. If a writer costs 10 by
rows and 11 by columns, and its reader pays 5 unless it finds columns, both take columns. Layouts and
partitions are chosen so, in linear time, and a preference at one end of a network can reach the other.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from schuss.compiler.loopir.kernel import Buffer

T = TypeVar("T")
Label = Hashable
Costs = dict[int, float]  # by the number of a label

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
    for variable in variables.values():
        variable.belief = [0.0] * len(variable.labels)
    for factor in factors:
        factor.connect()
    for sweep in range(_SWEEPS):
        for factor in factors[:: 1 if sweep % 2 else -1]:
            factor.update()

    # Settling one buffer at a time, and telling its kernels, breaks ties in the same way throughout.
    contested = [variable for variable in variables.values() if len(variable.labels) > 1]
    for variable in contested:
        for factor in variable.factors:
            factor.update()
        variable.settle()

    for variable in contested:
        costs = dict.fromkeys([variable.chosen, *variable.labels.values()], 0.0)
        for factor in variable.factors:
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
        self.factors: list[_Factor[Any]] = []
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
        self.candidates: list[tuple[T, float, dict[_Variable, Costs]]] = []
        for choice, cost, preferences in candidates:
            savings: dict[_Variable, Costs] = {}
            for buffer, labels, penalty in preferences:
                cost += penalty
                for label in dict.fromkeys(labels):
                    variable = variables[buffer]
                    number = variable.labels.setdefault(label, len(variable.labels))
                    own = savings.setdefault(variable, {})
                    own[number] = own.get(number, 0) + penalty
            self.candidates.append((choice, cost, savings))
        self.sent: dict[_Variable, Costs] = {}
        self.heard = -1  # the changes of its buffers' beliefs, as of its last update

    def connect(self) -> None:
        """Drops the buffers that have one label, and the candidates that lose even with all their savings."""
        for at, (choice, cost, savings) in enumerate(self.candidates):
            for variable in [variable for variable in savings if len(variable.labels) == 1]:
                cost -= savings.pop(variable)[0]
            self.candidates[at] = choice, cost, savings
        bound = min(cost for _, cost, _ in self.candidates) + _ROUNDING
        self.candidates = [
            (choice, cost, savings)
            for choice, cost, savings in self.candidates
            if cost - sum([max(own.values()) for own in savings.values()]) <= bound
        ]
        self.sent = {variable: {} for _, _, savings in self.candidates for variable in savings}
        for variable in self.sent:
            variable.factors.append(self)

    def update(self) -> None:
        """Tell each buffer what each label would save this kernel, given what it has heard from others."""
        if self.heard == sum([variable.changes for variable in self.sent]):
            return
        floors = {}  # the cost of each buffer's best label, without what this kernel has told it
        for variable, sent in self.sent.items():
            if not variable.is_settled:
                for label, cost in sent.items():
                    variable.belief[label] -= cost
            floors[variable] = min(variable.belief)
        totals = []
        for _, cost, savings in self.candidates:
            gains = {}  # the most that each buffer can save it, less what that label costs the others
            for variable, own in savings.items():
                belief, floor, gain = variable.belief, floors[variable], 0.0
                for label, saving in own.items():
                    if (net := saving + floor - belief[label]) > gain:
                        gain = net
                gains[variable] = gain
                cost -= gain
            totals.append((cost, gains))
        for variable in self.sent:
            if not variable.is_settled:
                without = [total + gains.get(variable, 0) for total, gains in totals]
                self._send(variable, self._message(variable, without))
        self.heard = sum([variable.changes for variable in self.sent])

    def _send(self, variable: _Variable, message: Costs) -> None:
        last, self.sent[variable] = self.sent[variable], message
        is_news = last.keys() != message.keys()
        for label, cost in message.items():
            variable.belief[label] += cost
            is_news = is_news or abs(cost - last[label]) > _NO_NEWS
        variable.changes += is_news

    def savings_by_label(self, variable: _Variable) -> Costs:
        """What each label of one buffer saves it, while the others keep those that they have."""
        return self._message(variable, list(self._costs(without=variable)))

    def best(self) -> T:
        return self.candidates[_cheapest(dict(enumerate(self._costs())))][0]

    def _message(self, variable: _Variable, without: list[float]) -> Costs:
        """How far each label lowers the least cost, given the candidates' costs with none."""
        least, message = min(without), Costs()
        for cost, (_, _, savings) in zip(without, self.candidates, strict=True):
            if variable in savings:
                for label, saving in savings[variable].items():
                    if (net := cost - saving - least) < message.get(label, 0):
                        message[label] = net
        return message

    def _costs(self, without: _Variable | None = None) -> Iterator[float]:
        """Of the candidates, under the chosen labels."""
        for _, cost, savings in self.candidates:
            for variable, own in savings.items():
                if variable is not without:
                    cost -= own.get(variable.chosen, 0)
            yield cost

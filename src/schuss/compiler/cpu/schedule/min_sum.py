"""Min-sum belief propagation: a label for each buffer and a candidate for each kernel, at a low total cost.

A candidate has a cost, and pays a penalty for each preference that a label fails. If a writer costs 10 by
rows and 11 by columns, and its reader pays 5 unless it finds columns, both take columns. Layouts and
partitions are chosen so, in linear time, and a preference at one end of a network can reach the other.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

from schuss.compiler.loopir.kernel import Buffer

T = TypeVar("T")
Label = Hashable
Costs = dict[Label, float]

_SWEEPS = 6
_ROUNDING = 1e-4  # cycles


class Preference(NamedTuple):
    buffer: Buffer
    labels: Sequence[Label]
    penalty: float  # if the buffer has none of them


class Candidate(NamedTuple, Generic[T]):
    choice: T
    cost: float
    preferences: list[Preference]

    def times(self, repeats: int) -> "Candidate[T]":
        preferences = [each._replace(penalty=each.penalty * repeats) for each in self.preferences]
        return self if repeats == 1 else Candidate(self.choice, self.cost * repeats, preferences)


def solve(kernels: Sequence[Sequence[Candidate[T]]]) -> tuple[list[T], dict[Buffer, Label]]:
    labels: dict[Buffer, dict[Label, None]] = defaultdict(dict)
    for candidate in chain.from_iterable(kernels):
        for preference in candidate.preferences:
            labels[preference.buffer].update(dict.fromkeys(preference.labels))
    beliefs = {buffer: dict.fromkeys(own, 0.0) for buffer, own in labels.items() if len(own) > 1}
    factors = [_Factor(candidates, beliefs) for candidates in kernels]
    for sweep in range(_SWEEPS):
        for factor in factors[:: 1 if sweep % 2 else -1]:
            factor.update()

    # Settling one buffer at a time, and telling its kernels, breaks ties in the same way throughout.
    users = defaultdict(list)
    for factor in factors:
        for buffer in factor.sent:
            users[buffer].append(factor)
    chosen = {buffer: next(iter(own)) for buffer, own in labels.items() if own}
    for buffer, belief in beliefs.items():
        for factor in users[buffer]:
            factor.update()
        chosen[buffer] = _cheapest(belief)
        beliefs[buffer] = {chosen[buffer]: 0.0}

    for buffer in beliefs:
        costs = dict.fromkeys([chosen[buffer], *labels[buffer]], 0.0)
        for factor in users[buffer]:
            chosen[buffer] = None
            otherwise, _ = factor.best(chosen)
            for label in factor.preferred[buffer]:
                chosen[buffer] = label
                costs[label] += factor.best(chosen)[0] - otherwise
        chosen[buffer] = _cheapest(costs)
    return [factor.best(chosen)[1] for factor in factors], chosen


def _cheapest(costs: Costs) -> Label:
    """The label of least cost: the first, among those that only rounding tells apart."""
    least = min(costs.values())
    return next(label for label, cost in costs.items() if cost <= least + _ROUNDING)


class _Factor(Generic[T]):
    """One kernel in the factor graph, with its messages to its buffers. It prefers few of their many labels,
    so a candidate's cost includes all its penalties, and each preferred label is a saving on that.
    """

    def __init__(self, candidates: Sequence[Candidate[T]], beliefs: dict[Buffer, Costs]) -> None:
        self.beliefs = beliefs
        self.candidates: list[tuple[T, float, dict[Buffer, Costs]]] = []
        self.preferred: dict[Buffer, dict[Label, None]] = {}
        for choice, cost, preferences in candidates:
            savings: dict[Buffer, Costs] = {}
            for buffer, labels, penalty in preferences:
                if labels and buffer not in beliefs:  # nobody wants another
                    continue
                cost += penalty
                for label in dict.fromkeys(labels):
                    own = savings.setdefault(buffer, {})
                    own[label] = own.get(label, 0) + penalty
                    self.preferred.setdefault(buffer, {})[label] = None
            self.candidates.append((choice, cost, savings))
        self.sent: dict[Buffer, Costs] = {buffer: {} for buffer in self.preferred}

    def best(self, labels: dict[Buffer, Label]) -> tuple[float, T]:
        least, best = math.inf, self.candidates[0][0]
        for choice, cost, savings in self.candidates:
            for buffer, own in savings.items():
                cost -= own.get(labels[buffer], 0)
            if cost < least - _ROUNDING:
                least, best = cost, choice
        return least, best

    def update(self) -> None:
        """Tell each buffer what each label would save this kernel, given what it has heard from others."""
        floors = {buffer: self._withdraw(buffer) for buffer in self.sent}
        totals = []
        for _, cost, savings in self.candidates:
            gains = {}  # the most that each buffer can save it, less what that label costs the others
            for buffer, own in savings.items():
                belief, floor, gain = self.beliefs[buffer], floors[buffer], 0.0
                for label, saving in own.items():
                    if label in belief and (net := saving + floor - belief[label]) > gain:
                        gain = net
                gains[buffer] = gain
                cost -= gain
            totals.append((cost, gains, savings))

        for buffer, sent in self.sent.items():
            if len(belief := self.beliefs[buffer]) == 1:
                continue
            without = [total + gains.get(buffer, 0) for total, gains, _ in totals]
            least = min(without)
            for cost, (_, _, savings) in zip(without, totals, strict=True):
                for label, saving in savings.get(buffer, {}).items():
                    if (net := cost - saving - least) < sent.get(label, 0):
                        sent[label] = net
            for label, cost in sent.items():
                belief[label] += cost

    def _withdraw(self, buffer: Buffer) -> float:
        """Take back what this kernel told the buffer. Returns the cost of its best label without that."""
        belief, sent = self.beliefs[buffer], self.sent[buffer]
        if len(belief) > 1:
            for label, cost in sent.items():
                belief[label] -= cost
        sent.clear()
        return min(belief.values())

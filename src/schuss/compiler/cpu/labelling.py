"""Gives every buffer a label, and every kernel one of its options, so that the total cost is low.

An option has a cost of its own, and pays more for each buffer whose label it dislikes. Both the choice of
layouts and the choice of the threads' shares have this form. Min-sum belief propagation solves it in time
linear in the program's size, and lets a preference at one end of a network reach the other.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from schuss.compiler.kernel import Buffer

T = TypeVar("T")
Label = Hashable
Costs = dict[Label, float]

_SWEEPS = 6


class Wish(NamedTuple):
    buffer: Buffer
    labels: Sequence[Label]
    penalty: float  # if the buffer has none of them


class Option(NamedTuple, Generic[T]):
    choice: T
    cost: float
    wishes: list[Wish]


def solve(kernels: Sequence[Sequence[Option[T]]]) -> tuple[list[T], dict[Buffer, Label]]:
    labels: dict[Buffer, dict[Label, None]] = defaultdict(dict)
    for wish in (wish for options in kernels for option in options for wish in option.wishes):
        labels[wish.buffer].update(dict.fromkeys(wish.labels))
    beliefs = {buffer: dict.fromkeys(own, 0.0) for buffer, own in labels.items() if len(own) > 1}
    factors = [_Factor(options, beliefs) for options in kernels]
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
        chosen[buffer] = min(belief, key=belief.__getitem__)
        belief.update({label: math.inf for label in belief if label != chosen[buffer]})

    def local_cost(buffer: Buffer, label: Label) -> float:
        chosen[buffer] = label
        return sum(factor.best(chosen)[0] for factor in users[buffer])

    for buffer, belief in beliefs.items():
        chosen[buffer] = min([chosen[buffer], *belief], key=lambda label: local_cost(buffer, label))
    return [factor.best(chosen)[1] for factor in factors], chosen


class _Factor(Generic[T]):
    """One kernel, and what it has told its buffers of each label's cost."""

    def __init__(self, options: Sequence[Option[T]], beliefs: dict[Buffer, Costs]) -> None:
        self.beliefs = beliefs
        self.options: list[tuple[T, float, dict[Buffer, Costs]]] = []
        for choice, cost, wishes in options:
            penalties: dict[Buffer, Costs] = {}
            for buffer, labels, penalty in wishes:
                if not labels or buffer not in beliefs:  # no label would do, or nobody wants another
                    cost += 0 if labels else penalty
                    continue
                own = penalties.setdefault(buffer, dict.fromkeys(beliefs[buffer], 0.0))
                own.update({label: own[label] + penalty for label in own if label not in labels})
            self.options.append((choice, cost, penalties))
        self.sent = {b: dict.fromkeys(beliefs[b], 0.0) for *_, penalties in self.options for b in penalties}

    def best(self, labels: dict[Buffer, Label]) -> tuple[float, T]:
        totals = (
            (cost + sum(costs[labels[buffer]] for buffer, costs in penalties.items()), choice)
            for choice, cost, penalties in self.options
        )
        return min(totals, key=lambda total: total[0])

    def update(self) -> None:
        heard = {
            buffer: _from_zero({label: self.beliefs[buffer][label] - cost for label, cost in sent.items()})
            for buffer, sent in self.sent.items()
        }
        fresh = {buffer: dict.fromkeys(sent, math.inf) for buffer, sent in self.sent.items()}
        for _, cost, penalties in self.options:
            least = {
                b: min(heard[b][label] + c for label, c in costs.items()) for b, costs in penalties.items()
            }
            total = cost + sum(least.values())
            for buffer, message in fresh.items():
                others, own = total - least.get(buffer, 0), penalties.get(buffer, {})
                for label, known in message.items():
                    message[label] = min(known, others + own.get(label, 0))
        for buffer, message in fresh.items():
            for label, cost in _from_zero(message).items():
                self.beliefs[buffer][label] += cost - self.sent[buffer][label]
                self.sent[buffer][label] = cost


def _from_zero(costs: Costs) -> Costs:
    least = min(costs.values())
    return {label: cost - least for label, cost in costs.items()}

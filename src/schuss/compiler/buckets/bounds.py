"""What one padded graph takes for granted about the sizes at which it runs."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from schuss.compiler.unit import UNBOUNDED
from schuss.ir.sizes import Symbols, mapped, source_of

_POINTS = 64  # tried near the upper corner, to find the peak of a remainder such as `n % 16`


class Bounds:
    """Answers for `sizes`, and notes the conditions under which its answers are right for other ones."""

    def __init__(
        self, symbols: Symbols, sizes: Sequence[int], bucket: Sequence[int], unbounded: Iterable[str]
    ) -> None:
        self._symbols, self._sizes, self._bucket = symbols, sizes, bucket
        self._capacities = dict.fromkeys(unbounded, UNBOUNDED)
        self._conditions: dict[str, None] = {}

    def capacity(self, length: Any) -> int:
        """The greatest value that a length takes near the bucket's corners."""
        if length.source not in self._capacities:
            formula, named = self._symbols.function(length.source), length.numbers()
            values, choices = [1, formula(*self._sizes)], [[n] for n in self._sizes]
            for number, high in enumerate(self._bucket):
                if number in named:
                    choices[number] = [
                        high // 4,
                        *range(max(high - round(_POINTS ** (1 / len(named))), 0), high + 1),
                    ]
            for point in itertools.product(*choices):
                with contextlib.suppress(ArithmeticError):
                    values.append(formula(*point))
            self._capacities[length.source] = max(values)
            self.assume("{} <= {}", length, max(values))
        return self._capacities[length.source]

    def assume(self, condition: str, *numbers: Any) -> bool:
        """Whether the condition holds, with the numbers in its braces."""
        source = condition.format(*map(source_of, numbers))
        holds = bool(self._symbols.function(source)(*self._sizes))
        self._conditions[source if holds else f"not {source}"] = None
        return holds

    def fixed(self, tree: Any) -> Any:
        """Nested tuples, with the present value of each symbolic number."""

        def value(number: Any) -> Any:
            self.assume("{} == {}", number, present := self._symbols.function(number.source)(*self._sizes))
            return present

        return mapped(value, tree)

    def test(self) -> Callable[..., bool]:
        """Of all the conditions so far, as a function of the symbols."""
        return self._symbols.function(" and ".join(self._conditions) or "True")

"""Symbolic sizes, with which one trace stands for many shapes.

    with Binding(symbols := Symbols([37])):
        n = symbols[0]
        m = 2 * n + 1      # arithmetic gives a formula:          2 * s0 + 1
        m > 8              # a comparison gives True, and guards  2 * s0 + 1 > 8
        range(n)           # all else gets 37, and *pins* it:     s0 == 37

The trace stands for any sizes that pass the guards. So code that knows nothing of symbols may cost more
traces, but cannot go wrong. For that, `SymInt` is no subclass of `int`, whose value native code would read
unseen. Outside its `with` block it acts as the number that it was.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeGuard

import numpy as np

from schuss.ir import polynomials
from schuss.ir.polynomials import Polynomial

_PACKAGE = __name__.partition(".")[0] + "."
_COMMON = 8  # up to here, an equal number is as likely an axis or a count of something else
_RARE_FACTOR = 32  # a multiple of an odd length above this is hardly one by chance


class _Thread(threading.local):
    symbols: Symbols | None = None
    values: tuple[int, ...] = ()
    pool: Any = None


_thread = _Thread()


class Binding:
    """Within it this thread's symbolic numbers are live, and programs run at `values`."""

    __slots__ = ("_outer", "pool", "symbols", "values")

    def __init__(self, symbols: Symbols | None, values: tuple[int, ...] = (), pool: Any = None) -> None:
        """`pool` tells the compiler how to pad the graphs that it gets."""
        self.symbols, self.values, self.pool = symbols, values, pool

    @staticmethod
    def present() -> Binding:
        return Binding(_thread.symbols, _thread.values, _thread.pool)

    def __enter__(self) -> None:
        self._outer = _thread.symbols, _thread.values, _thread.pool
        _thread.symbols, _thread.values, _thread.pool = self.symbols, self.values, self.pool

    def __exit__(self, *_: object) -> None:
        _thread.symbols, _thread.values, _thread.pool = self._outer


class Formula(str):
    """The source of a number that a traced call gave back."""

    def value(self) -> Any:
        return _function(len(_thread.values), self)(*_thread.values)


class Symbols:
    """The symbols of one trace, with their values in it and what it has assumed of them."""

    def __init__(self, values: Sequence[int]) -> None:
        self.values = tuple(values)
        self.guards: dict[str, None] = {}  # in order, since an earlier one may keep a divisor from being 0
        self.pinned: dict[str, Any] = {}  # by their source
        self._formulas: dict[str, Any] = {}  # one object for each, so that equal shapes compare at once
        self._test: tuple[int, Callable[..., Any]] = 0, lambda *_: True

    def __getitem__(self, number: int) -> Any:
        return self.integer({(f"s{number}",): 1}, self.values[number])

    def admit(self, values: Sequence[int]) -> bool:
        if self._test[0] != len(self.guards):
            self._test = len(self.guards), self.function(" and ".join(self.guards))
        try:
            return bool(self._test[1](*values))
        except (ArithmeticError, ValueError):  # which the traced code will raise too
            return False

    def function(self, source: str) -> Callable[..., Any]:
        """A formula, as a function of the symbols' values."""
        return _function(len(self.values), source)

    def filled_in(self, message: str, values: Sequence[int]) -> str:
        """With the value of each formula that `quoted` has put in it."""
        return re.sub("⟨(.*?)⟩", lambda found: str(self.function(found[1])(*values)), message)

    def integer(self, terms: Polynomial, value: int) -> Any:
        if not any(terms):
            return value
        source = f"({polynomials.source(terms)})"
        if source not in self._formulas:
            self._formulas[source] = SymInt(self, source, value, terms)
        return self._formulas[source]

    def formula(self, source: str, value: float) -> Any:
        """One that is not a polynomial."""
        return self.integer({(source,): 1}, value) if type(value) is int else SymFloat(self, source, value)


@functools.lru_cache(maxsize=1024)
def _function(symbols: int, source: str) -> Callable[..., Any]:
    parameters = ", ".join(f"s{number}" for number in range(symbols))
    function: Callable[..., Any] = eval(f"lambda {parameters}: {source}", dict(vars(math)))
    return function


def _arithmetic(sign: str, operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator's method, and the reflected one."""

    def combine(a: Any, b: Any) -> Any:
        if not all(isinstance(x, _NUMBERS) for x in (a, b)):
            return NotImplemented
        value, symbols = operation(_value(a), _value(b)), _thread.symbols
        if symbols is None or not (is_symbolic(a) or is_symbolic(b)):
            return value
        if type(value) is bool:
            if a is not b or isinstance(a, float):
                symbols.guards[f"{'' if value else 'not '}{source_of(a)} {sign} {source_of(b)}"] = None
            return value
        if sign in ("/", "//", "%"):
            bool(b)  # guards against a division by zero
        if type(value) is int and (terms := _polynomial(sign, a, b)) is not None:
            return symbols.integer(terms, value)
        if type(value) in (int, float) and sign != "**":
            return symbols.formula(f"({source_of(a)} {sign} {source_of(b)})", value)
        if type(value) is float and not is_symbolic(b) and a > 0:  # the type of other powers varies
            return symbols.formula(f"({source_of(a)} ** {source_of(b)})", value)
        return operation(pin(a), pin(b))

    return (lambda a, b: combine(a, b)), (lambda a, b: combine(b, a))


def _polynomial(sign: str, left: Any, right: Any) -> Polynomial | None:
    a, b = (x.terms if is_symbolic(x) else polynomials.constant(int(x)) for x in (left, right))
    match sign:
        case "+" | "-":
            return polynomials.add(a, b, 1 if sign == "+" else -1)
        case "*":
            return polynomials.multiply(a, b)
        case "**" if not is_symbolic(right):
            return functools.reduce(polynomials.multiply, [a] * right, polynomials.constant(1))
        case "//" | "%":
            quotient, rest = polynomials.divide(a, b)
            if any(rest) or (rest and any(b)):
                floor = f"(({polynomials.source(rest)}) // ({polynomials.source(b)}))"
                quotient = polynomials.add(quotient, {(floor,): 1})
            return quotient if sign == "//" else polynomials.add(a, polynomials.multiply(quotient, b), -1)
    return None


def _rounding(function: Callable[[Any], int]) -> Callable[..., Any]:
    def method(x: Symbolic, *digits: int) -> Any:
        if digits or not is_symbolic(x):
            return function(pin(x), *digits)
        source = f"{function.__name__}({x.source})"
        return x if type(x) is SymInt else x.symbols.formula(source, function(x.value))

    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(pin, operands))


class Symbolic:
    """A number that is a formula of the symbols. `isinstance` takes it for the plain kind."""

    __slots__ = ("source", "symbols", "value")

    def __init__(self, symbols: Symbols, source: str, value: Any) -> None:
        self.symbols, self.source, self.value = symbols, source, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __hash__(self) -> int:
        """A user's dictionary may hold any number. Ours are caches, in which a miss does no harm."""
        if is_symbolic(self) and sys._getframe(1).f_globals.get("__name__", "").startswith(_PACKAGE):
            return hash((self.symbols, self.source))
        return hash(pin(self))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[Any]]:
        return type(self.value), (pin(self),)

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # asking for what it lacks pins nothing
        return getattr(pin(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(pin(self), dtype)

    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __pow__, __rpow__ = _arithmetic("**", operator.pow)
    __lt__, __le__ = _arithmetic("<", operator.lt)[0], _arithmetic("<=", operator.le)[0]
    __gt__, __ge__ = _arithmetic(">", operator.gt)[0], _arithmetic(">=", operator.ge)[0]
    __eq__ = _arithmetic("==", operator.eq)[0]
    __ceil__, __floor__ = _rounding(math.ceil), _rounding(math.floor)
    __trunc__, __round__ = _rounding(math.trunc), _rounding(round)
    __int__, __float__ = _pinning(int), _pinning(float)
    __repr__, __format__ = _pinning(repr), _pinning(format)


class SymFloat(Symbolic):
    __slots__ = ()


class SymInt(Symbolic):
    __slots__ = ("terms",)

    def __init__(self, symbols: Symbols, source: str, value: int, terms: Polynomial) -> None:
        super().__init__(symbols, source, value)
        self.terms = terms

    def numbers(self) -> set[int]:
        """Of the symbols in it."""
        return set(map(int, re.findall(r"\bs(\d+)", self.source)))

    def __invert__(self) -> Any:
        return -1 - self

    __index__ = _pinning(int)
    __and__ = __rand__ = _pinning(operator.and_)
    __or__ = __ror__ = _pinning(operator.or_)
    __xor__ = __rxor__ = _pinning(operator.xor)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(">>", operator.rshift)


_NUMBERS = (int, float, complex, np.number)


def is_symbolic(value: object) -> TypeGuard[Any]:
    return issubclass(type(value), Symbolic) and value.symbols is _thread.symbols  # type: ignore[attr-defined]


def any_symbolic(values: Iterable[object]) -> bool:
    return _thread.symbols is not None and any(map(is_symbolic, values))


def _value(number: Any) -> Any:
    return number.value if issubclass(type(number), Symbolic) else number


def source_of(number: Any) -> str:
    return number.source if is_symbolic(number) else f"({_value(number)!r})"


def quoted(number: Any) -> str:
    """For the message of a check, which pins nothing."""
    return f"⟨{number.source}⟩" if is_symbolic(number) else str(number)


def pin(number: Any) -> Any:
    """The plain number, which the trace then assumes."""
    if is_symbolic(number):
        number.symbols.guards[f"{number.source} == {number.value!r}"] = None
        number.symbols.pinned[number.source] = number
    return _value(number)


def length(value: Any) -> Any:
    """`operator.index`, but a symbolic integer stays one.

    A pinned one becomes one again, so that the traces of `zeros(len(x))` at many lengths share their code.
    """
    if (symbols := _thread.symbols) is None:
        return operator.index(value)
    if type(value) is SymInt and value.symbols is symbols:
        return value
    whole = operator.index(value)
    for number in symbols.pinned.values():
        factor = number.value if type(number) is SymInt else 0
        if whole == factor > _COMMON or (factor > _RARE_FACTOR and factor % 2 and whole % factor == 0):
            return number * (whole // factor)
    return whole


def same(a: Any, b: Any) -> bool:
    """Whether two lengths are equal at all sizes. Unlike `==` it assumes nothing, so it suits a shortcut."""
    return a is b or not (is_symbolic(a) or is_symbolic(b) or a != b)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Nested tuples, with `function` applied to each symbolic number in them."""
    if issubclass(type(tree), Symbolic):
        return function(tree)
    if not isinstance(tree, tuple):
        return tree
    return getattr(type(tree), "_make", tuple)([mapped(function, item) for item in tree])


def broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """NumPy's would pin every length."""
    result = []
    for lengths in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [n for n in lengths if not same(n, 1)] or [1]
        for n in others:
            if n != first and n != 1:
                if first != 1:
                    raise ValueError(f"Shapes {' and '.join(map(str, shapes))} cannot be broadcast together.")
                first = n
        result.append(first)
    return tuple(reversed(result))

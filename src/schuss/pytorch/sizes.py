"""schuss's symbolic sizes as PyTorch's, so that one trace of its code serves many lengths.

`torch.SymInt` and its kin hand all their arithmetic to a *node*. This one hands it on to schuss's number,
which records a guard for each comparison, and is pinned by whatever needs its value.
"""

import math
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.fx.experimental.sym_node  # which gives `torch.SymInt` its operators

from schuss.ir.sizes import Binding, Symbols, is_symbolic, pin, source_of

_plain: weakref.WeakSet[Symbols] = weakref.WeakSet()  # the traces whose sizes PyTorch gets as plain numbers


def _method(function: Any) -> Callable[..., "_Node"]:
    return lambda *nodes: _Node(function(*(node.number for node in nodes)))


class _Node:
    constant = None

    def __init__(self, number: Any) -> None:
        self.number = number

    def is_int(self) -> bool:
        return isinstance(self.number, int) and not self.is_bool()

    def is_float(self) -> bool:
        return isinstance(self.number, float)

    def is_bool(self) -> bool:
        return type(self.number) is bool

    def is_symbolic(self) -> bool:
        return is_symbolic(self.number)

    def is_constant(self) -> bool:
        return not self.is_symbolic()

    def maybe_as_int(self) -> Any:
        return None if self.is_symbolic() else pin(self.number)

    def has_hint(self) -> bool:
        return True

    def is_nested_int(self) -> bool:
        return False

    def nested_int(self) -> None:
        return None

    def _wrap(self, number: Any) -> "_Node":
        return _Node(number)

    def _value(self, *_: object) -> Any:
        return pin(self.number)

    def str(self) -> Any:
        return source_of(self.number)

    wrap_int = wrap_float = wrap_bool = _wrap
    constant_int = constant_bool = maybe_as_int
    int_ = bool_ = guard_int = guard_float = guard_bool = expect_true = expect_size = _value
    guard_size_oblivious = guard_or_false = guard_or_true = statically_known_true = _value
    _graph_repr = __repr__ = str
    add, sub, mul, mod, neg = map(
        _method, (operator.add, operator.sub, operator.mul, operator.mod, operator.neg)
    )
    eq, ne, lt, le = map(_method, (operator.eq, operator.ne, operator.lt, operator.le))
    gt, ge, abs, clone = map(_method, (operator.gt, operator.ge, operator.abs, lambda number: number))
    floordiv = int_floordiv = _method(operator.floordiv)
    truediv = int_truediv = float_truediv = _method(operator.truediv)
    pow = pow_by_natural = float_pow = _method(operator.pow)
    sym_and = and_ = _method(operator.and_)
    sym_or = or_ = _method(operator.or_)
    sym_not, sym_min, sym_max, pos = map(_method, (operator.not_, min, max, operator.pos))
    ceil, floor, trunc = map(_method, (math.ceil, math.floor, math.trunc))
    sym_float, sym_sqrt = _method(lambda number: number * 1.0), _method(lambda number: number**0.5)
    sym_ite = _method(lambda condition, yes, no: yes if condition else no)


def pin_all_sizes() -> bool:
    """From now on, in this trace. Whether that changes anything."""
    if (symbols := Binding.present().symbols) is None or symbols in _plain:
        return False
    _plain.add(symbols)
    return True


def their_size(number: Any) -> Any:
    if not is_symbolic(number) or number.symbols in _plain:
        return pin(number)
    return (torch.SymInt if isinstance(number, int) else torch.SymFloat)(_Node(number))


def our_size(number: Any) -> Any:
    return number.node.number if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number

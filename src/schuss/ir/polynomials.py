"""Polynomials with integer coefficients, in which equal sizes have equal forms.

    3·s0·s1 + (s0 // 2) − 1    is    {("s0", "s1"): 3, ("(s0 // 2)",): 1, (): -1}

A factor is the Python source of a symbol, or of anything else that is not a polynomial.
"""

from collections import Counter

Monomial = tuple[str, ...]  # sorted
Polynomial = dict[Monomial, int]  # without zeros


def constant(value: int) -> Polynomial:
    return {(): value} if value else {}


def add(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    """a + factor·b"""
    total = {monomial: a.get(monomial, 0) + factor * b.get(monomial, 0) for monomial in a | b}
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, factor in a.items():
        total = add(total, {tuple(sorted(left + right)): c for right, c in b.items()}, factor)
    return total


def divide(a: Polynomial, b: Polynomial) -> tuple[Polynomial, Polynomial]:
    """A quotient and a remainder, by long division. `b` is not zero."""
    quotient: Polynomial = {}
    remainder: Polynomial = {}
    divisor = min(b, key=_rank)
    while a:
        leading = min(a, key=_rank)
        factors, (whole, left) = Counter(leading), divmod(a[leading], b[divisor])
        if factors >= Counter(divisor) and not (leading and left):
            term = {tuple((factors - Counter(divisor)).elements()): whole}
            quotient, a = add(quotient, term), add(a, multiply(term, b), -1)
        if leading in a:
            remainder[leading] = a[leading]
            a = add(a, {leading: a[leading]}, -1)
    return quotient, remainder


def source(a: Polynomial) -> str:
    terms = [" * ".join(m if m and a[m] == 1 else (str(a[m]), *m)) for m in sorted(a, key=_rank)]
    return " + ".join(terms) or "0"


def _rank(monomial: Monomial) -> tuple[int, Monomial]:
    """The graded lexicographic order, greatest first."""
    return -len(monomial), monomial

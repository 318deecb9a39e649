"""Sizes that vary between calls: polynomials in a program's numbered symbols."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

Term = tuple[int, ...]
"""A coefficient, and then the symbols that it multiplies, in order."""


@dataclass(frozen=True, slots=True)
class Polynomial:
    """Has at least one symbol. Arithmetic gives a plain int once none is left."""

    terms: tuple[Term, ...]

    def __add__(self, other: "Size") -> "Size":
        return _add(self, other)

    def __mul__(self, other: "Size") -> "Size":
        return _multiply(self, other)

    def __sub__(self, other: "Size") -> "Size":
        return self + other * -1

    def __rsub__(self, other: "Size") -> "Size":
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        factors = ([f"{c}"] * (c != 1 or not s) + [f"s{i}" for i in s] for c, *s in self.terms)
        return " + ".join(map("*".join, factors))


Size: TypeAlias = int | Polynomial


def symbol(number: int) -> Size:
    return Polynomial(((1, number),))


def terms_of(size: Size) -> tuple[Term, ...]:
    return size.terms if isinstance(size, Polynomial) else ((size,),) * (size != 0)


def _collect(terms: Iterable[Term]) -> Size:
    sums: Counter[tuple[int, ...]] = Counter()
    for coefficient, *symbols in terms:
        sums[tuple(sorted(symbols))] += coefficient
    kept = tuple((total, *symbols) for symbols, total in sorted(sums.items()) if total)
    return Polynomial(kept) if any(term[1:] for term in kept) else sums[()]


# Each layer of a model repeats the arithmetic of the one before.
@functools.lru_cache(4096)
def _add(a: Size, b: Size) -> Size:
    return _collect([*terms_of(a), *terms_of(b)])


@functools.lru_cache(4096)
def _multiply(a: Size, b: Size) -> Size:
    return _collect((x[0] * y[0], *x[1:], *y[1:]) for x in terms_of(a) for y in terms_of(b))


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


@functools.lru_cache(4096)
def divide(size: Size, divisor: Size) -> Size | None:
    """The quotient, if it is exact for all values of the symbols."""
    if size == divisor:
        return 1
    if divisor == 0:
        return None
    factor, *factors = _leading(divisor)
    quotient: Size = 0
    while size != 0:
        coefficient, *symbols = _leading(size)
        if coefficient % factor or Counter(factors) - Counter(symbols):
            return None
        rest = Counter(symbols) - Counter(factors)
        part = _collect([(coefficient // factor, *rest.elements())])
        quotient, size = quotient + part, size - part * divisor
    return quotient


def _leading(size: Size) -> Term:
    """By degree and then by symbols, an order that multiplying keeps, so long division ends."""
    return max(terms_of(size), key=lambda term: (len(term), term[:0:-1]))


def floor_divide(size: Size, divisor: int) -> Size | None:
    """The quotient rounded down, if the remainder is the same for all values of the symbols."""
    constant = sum(term[0] for term in terms_of(size) if len(term) == 1)
    return divide(size - constant % divisor, divisor) if divisor > 0 else None


def evaluate(size: Size, symbols: Sequence[int]) -> int:
    if isinstance(size, int):
        return size
    return sum(math.prod(map(symbols.__getitem__, rest), start=c) for c, *rest in size.terms)

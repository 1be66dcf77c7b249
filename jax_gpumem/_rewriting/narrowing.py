"""Computes positions in int32. `jax_enable_x64` makes them too wide for a kernel."""

import math
from collections.abc import Callable

import numpy as np

from jax_gpumem._rewriting import terms
from jax_gpumem._rewriting.terms import CONSTANT, CONVERT, INT32, SELECT, Term

_MOST = np.iinfo(INT32).max
# How large each op's result can be, given how large its arguments are.
_BOUNDS: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("abs", "clamp", "div", "max", "min", "neg", "rem", "sign", SELECT), max),
    **{"add": sum, "mul": math.prod, "sub": sum},
}


def without_int64(term: Term) -> Term:
    """An equal term. If it compares or converts int64s that are small, it does so in int32."""
    if term.op not in (*terms.COMPARISONS, CONVERT) or term.arguments[0].dtype != np.int64:
        return term
    is_small = [_magnitude(x) < _MOST for x in term.arguments]
    if not any(is_small):
        return term
    pairs = zip(term.arguments, is_small, strict=True)
    return terms.with_arguments(term, *(_narrowed(x) if fits else _clamped(x) for x, fits in pairs))


def _narrowed(term: Term) -> Term:
    if term.dtype != np.int64:
        return term
    if term.op in _BOUNDS:
        return terms.apply(term.op, *map(_narrowed, term.arguments))
    return terms.convert(term.arguments[0] if term.op == CONVERT else term, INT32)


def _clamped(term: Term) -> Term:
    """An int32 that compares with any small number as the term does."""
    low, high = (terms.constant(x, np.int64) for x in (-_MOST, _MOST))
    return terms.convert(terms.apply("clamp", low, term, high), INT32)


def _magnitude(term: Term) -> float:
    """A bound on an integer, and on all the steps towards it."""
    if term.dtype == bool:
        return 1
    if term.op == CONSTANT:
        return max(abs(int(term.number)), 1)
    if term.op == terms.POSITION:
        return term.detail.size
    if term.op == CONVERT and term.arguments[0].dtype == INT32:
        return _magnitude(*term.arguments)
    return _BOUNDS[term.op](map(_magnitude, term.arguments)) if term.op in _BOUNDS else math.inf

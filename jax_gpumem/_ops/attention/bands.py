"""Recognises masks that only bound the distance from a query to a key, and the keys' number."""

import collections
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from jax_gpumem._core.graph import Value
from jax_gpumem._ops.attention.scoring import Scoring

# A sum of multiples of "i", "j", operands (by their numbers) and "one".
_Sum = collections.Counter[Hashable]
# A larger constant might make the mask's own int32 arithmetic wrap.
_LARGEST_CONSTANT = 2**29


class Band(NamedTuple):
    """Query i sees key j if `least <= j - i <= greatest` and `j < operands[lengths] + extra`."""

    least: int | None = None
    greatest: int | None = None
    lengths: int | None = None
    extra: int = 0


def band_of_array(mask: np.ndarray) -> Band | None:
    """What a mask of [..., T, S] says, if it is a band."""
    queries, keys = mask.shape[-2:]
    first = mask.reshape(-1, queries, keys)[0]
    diagonals = np.concatenate([first[:0:-1, 0], first[0]])
    (allowed,) = diagonals.nonzero()
    if not allowed.size or allowed[-1] - allowed[0] >= allowed.size:
        return None
    if not (mask == np.lib.stride_tricks.sliding_window_view(diagonals, keys)[::-1]).all():
        return None
    least, greatest = (int(x) - (queries - 1) for x in (allowed[0], allowed[-1]))
    return Band(None if diagonals[0] else least, None if diagonals[-1] else greatest)


def band_of_scoring(scoring: Scoring) -> Band | None:
    """What its mask says of the rows within `query_lengths`, if that is plainly a band."""
    band = Band()
    if scoring.mask_function is None:
        return band
    program = scoring.mask_function.program
    names = dict(zip(program.inputs, ["i", "j", *range(len(program.inputs))], strict=False))
    try:
        bounds = _bounds(program.outputs[0], names)
    except _NotLinear:
        return None
    for bound in bounds:
        constant, terms = bound["one"], {x: n for x, n in bound.items() if n and x != "one"}
        operand = next((x for x in terms if isinstance(x, int)), None)
        if terms == {"i": 1, "j": -1}:
            band = band._replace(greatest=_tighter(min, band.greatest, constant))
        elif terms == {"i": -1, "j": 1}:
            band = band._replace(least=_tighter(max, band.least, -constant))
        elif terms == {operand: 1, "j": -1} and band.lengths is None:
            band = band._replace(lengths=operand, extra=constant + 1)
        elif (terms, constant) != ({scoring.query_lengths: 1, "i": -1}, -1):
            return None
    return band


class _NotLinear(Exception):
    pass


def _tighter(pick: Any, old: int | None, new: int) -> int:
    return new if old is None else pick(old, new)


def _bounds(condition: Value, names: dict[Value, Any]) -> list[_Sum]:
    """Sums that are all at least 0 exactly where the condition holds."""
    if condition.name == "and":
        return [bound for x in condition.arguments for bound in _bounds(x, names)]
    if condition.constant is not None and np.all(condition.constant):
        return []
    if condition.name not in ("ge", "gt", "le", "lt"):
        raise _NotLinear
    larger, smaller = (_sum(x, names) for x in condition.arguments)
    if condition.name in ("le", "lt"):
        larger, smaller = smaller, larger
    larger.subtract(smaller)
    larger["one"] -= condition.name in ("gt", "lt")
    return [larger]


def _sum(value: Value, names: dict[Value, Any]) -> _Sum:
    if value.aval.dtype != np.int32:
        raise _NotLinear
    if value in names:
        return collections.Counter([names[value]])
    if value.constant is not None and abs(int(value.constant)) <= _LARGEST_CONSTANT:
        return collections.Counter({"one": int(value.constant)})
    if value.name not in ("add", "sub", "convert_element_type"):
        raise _NotLinear
    total, *rest = (_sum(x, names) for x in value.arguments)
    (total.subtract if value.name == "sub" else total.update)(*rest)
    return total

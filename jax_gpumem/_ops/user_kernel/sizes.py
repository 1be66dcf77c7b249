"""Reads the whole numbers in a user's launch or tensor map."""

import operator
from collections.abc import Sequence
from typing import Any, TypeGuard

Sizes = int | Sequence[int]


def whole(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name} takes whole numbers that are known while tracing; got {value!r}"
        ) from None


def is_list(value: Any) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def wholes(name: str, values: Sizes, repeat: int = 1) -> tuple[int, ...]:
    """One number stands for `repeat` of itself."""
    listed = values if is_list(values) else [values] * repeat
    return tuple(whole(name, value) for value in listed)


def check_range(name: str, values: Sequence[int], low: int, high: int) -> None:
    if not all(low <= value <= high for value in values):
        shown = values[0] if len(values) == 1 else tuple(values)
        raise ValueError(f"{name} must be from {low} to {high}; got {shown}")

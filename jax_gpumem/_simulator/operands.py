"""The syntax of an instruction's operands."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_gpumem._simulator.faults import lacking

# A name, an int, a NumPy float, an `Address`, or a list for `{a, b}`, `(a, b)` and `a|b`.
Operand = Any

_TOKEN = re.compile(r"[\[\]{}()]|[^\[\]{}(),]+")


class Address(NamedTuple):
    base: str | int
    offset: int
    coordinates: list[Operand]
    """Those of a tensor copy, whose base is a tensor map."""


def parse_operands(text: str) -> list[Operand]:
    return _sequence(iter(_TOKEN.findall("".join(text.split()))))


def _sequence(tokens: Iterator[str]) -> list[Operand]:
    """Reads up to the closing bracket, or the end."""
    operands: list[Operand] = []
    for token in tokens:
        if token in "]})":
            break
        if token == "[":
            base, offset = split_offset(next(tokens))
            coordinates = _sequence(tokens)
            operands.append(Address(_atom(base), offset, coordinates[0] if coordinates else []))
        elif token in "{(":
            operands.append(_sequence(tokens))
        else:
            operands.append(token.split("|") if "|" in token else _atom(token))
    return operands


def split_offset(text: str) -> tuple[str, int]:
    """Splits `name+16`."""
    base, *offsets = text.split("+")
    return base, sum(int(number(offset)) for offset in offsets)


def _atom(text: str) -> Operand:
    return number(text) if text[0] in "-0123456789" else text


def number(text: str) -> int | np.floating:
    try:
        if text[:2].lower() in ("0f", "0d"):
            bits = bytes.fromhex(text[2:])
            return np.frombuffer(bits, f">f{len(bits)}")[0]
        return np.float64(text) if "." in text else int(text.rstrip("U"), 0)
    except ValueError:
        raise lacking(f"constant expressions such as {text}") from None

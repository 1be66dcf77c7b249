"""Comparisons and selections."""

import operator
from collections.abc import Callable

import numpy as np

from jax_gpumem._simulator import rounding
from jax_gpumem._simulator.decoding import Instruction, Run, instruction
from jax_gpumem._simulator.dtypes import DTYPES, FLOATS, element_of, register_dtype, unpacked
from jax_gpumem._simulator.warp import Warp

type _Relation = Callable[[np.ndarray, np.ndarray], np.ndarray]

_OF_INTEGERS: dict[str, _Relation] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge},
}
# Those that end in "u" also hold if an operand is NaN.
_OF_FLOATS: dict[str, _Relation] = {
    **{name: _OF_INTEGERS[name] for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_COMBINATIONS = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def _relation(op: Instruction, type_: str) -> _Relation:
    """For a pair, its result has a column for each half."""
    element = DTYPES[element_of(type_)]
    relations = _OF_FLOATS if element_of(type_) in FLOATS else _OF_INTEGERS
    relation, flushes = relations[op.need(*relations)], op.has("ftz")
    if not flushes and element == DTYPES[type_]:
        return relation

    def prepared(x: np.ndarray) -> np.ndarray:
        x = x if element == x.dtype else unpacked(x, element)
        return rounding.flushed(x, element) if flushes else x

    return lambda a, b: relation(prepared(a), prepared(b))


@instruction("setp")
def _set_predicate(op: Instruction) -> Run:
    type_ = op.type()
    relation, combination = _relation(op, type_), op.take(*_COMBINATIONS)
    if isinstance(op.operands[0], str) and not combination:
        return op.elementwise(relation, "pred", type_, type_)
    writes = op.targets(op.operands[0], "pred")
    a, b = (op.source(x, type_) for x in op.operands[1:3])
    other = op.source(op.operands[3] if combination else 1, "pred")
    combine = _COMBINATIONS[combination or "and"]

    def run(warp: Warp) -> None:
        holds, given = relation(a(warp), b(warp)), other(warp)
        for write, result in zip(
            writes, holds.T if holds.ndim == 2 else (holds, ~holds), strict=False
        ):
            write(warp, combine(result, given))

    return run


@instruction("set")
def _set(op: Instruction) -> Run:
    """True is 1.0 in a float, and all ones in an integer."""
    result, type_ = op.type(), op.type()
    relation, combination = _relation(op, type_), op.take(*_COMBINATIONS)
    halves = DTYPES[type_].itemsize // DTYPES[element_of(type_)].itemsize
    true = np.array(-1, f"i{DTYPES[result].itemsize // halves}")
    if element_of(result) in FLOATS:
        true = np.ones((), DTYPES[element_of(result)]).view(true.dtype)

    def apply(a: np.ndarray, b: np.ndarray, *given: np.ndarray) -> np.ndarray:
        holds = relation(a, b)
        if combination:
            holds = _COMBINATIONS[combination](holds.T, given[0]).T
        return (holds * true).ravel().view(DTYPES[result])

    return op.elementwise(apply, result, type_, type_, *["pred"] * bool(combination))


@instruction("selp")
def _select(op: Instruction) -> Run:
    type_ = op.type()
    if register_dtype(type_) != DTYPES[type_]:
        type_ = f"b{type_[1:]}"

    def select(a: np.ndarray, b: np.ndarray, which: np.ndarray) -> np.ndarray:
        return np.where(which, a, b)

    return op.elementwise(select, type_, type_, type_, "pred")


@instruction("slct")
def _select_by_sign(op: Instruction) -> Run:
    type_ = op.type()
    return op.elementwise(lambda a, b, c: np.where(c >= 0, a, b), type_, type_, type_, op.type())

"""`cvt`."""

import functools
from collections.abc import Callable

import numpy as np

from jax_gpumem._simulator import rounding
from jax_gpumem._simulator.decoding import Instruction, Run, instruction
from jax_gpumem._simulator.dtypes import DTYPES, FLOATS, INTEGERS, element_of, packed, unpacked

type _Step = Callable[[np.ndarray], np.ndarray]


@instruction("cvt")
def _convert(op: Instruction) -> Run:
    to, source = op.type(), op.type()
    if source in INTEGERS:
        steps = _between_integers(op, to, source) if to in INTEGERS else _from_integer(op, to)
    elif to in INTEGERS:
        steps = _to_integer(op, to, source)
    else:
        steps = _between_floats(op, element_of(to), element_of(source))
    convert = functools.reduce(_then, steps)
    dtype, element = DTYPES[to], DTYPES[element_of(source)]
    if len(op.operands) == 3:  # The first of the two goes in the upper half.
        return op.elementwise(
            lambda upper, lower: convert(packed([lower, upper], element)).view(dtype),
            to,
            source,
            source,
        )
    if source != element_of(source):
        return op.elementwise(
            lambda x: convert(unpacked(x, element).ravel()).view(dtype), to, source
        )
    return op.elementwise(convert, to, source)


def _then(first: _Step, second: _Step) -> _Step:
    return lambda x: second(first(x))


def _cast(type_: str) -> _Step:
    dtype = DTYPES[type_]
    return lambda x: x.astype(dtype)


def _between_integers(op: Instruction, to: str, source: str) -> list[_Step]:
    if not op.has("sat"):
        return [_cast(to)]
    ours, theirs = np.iinfo(DTYPES[source]), np.iinfo(DTYPES[to])
    return [lambda x: x.clip(max(ours.min, theirs.min), min(ours.max, theirs.max)), _cast(to)]


def _from_integer(op: Instruction, to: str) -> list[_Step]:
    op.ignore("ftz")
    mode = op.need(*rounding.MODES)
    if to in ("f32", "f64"):
        steps = [rounding.directed(_cast(to), mode)]
    else:
        steps = [rounding.directed(_cast("f64"), mode), rounding.narrowing(to, mode)]
    return steps + [rounding.saturated] * op.has("sat")


def _to_integer(op: Instruction, to: str, source: str) -> list[_Step]:
    op.ignore("sat")  # It always saturates.
    to_whole = rounding.TO_WHOLE[op.need(*(f"{x}i" for x in rounding.MODES))[:2]]
    dtype, limits = DTYPES[to], np.iinfo(DTYPES[to])
    top_bit = limits.min or limits.max // 2 + 1
    for_nan = dtype.type(top_bit if source == "f64" or limits.bits == 64 else 0)

    def convert(x: np.ndarray) -> np.ndarray:
        whole = np.maximum(to_whole(x.astype(np.float64)), limits.min)
        result = np.where(
            whole >= float(limits.max + 1), dtype.type(limits.max), whole.astype(dtype)
        )
        return np.where(np.isnan(whole), for_nan, result)

    return [_flush] * op.has("ftz") + [convert]


def _between_floats(op: Instruction, to: str, source: str) -> list[_Step]:
    flushes, mode = op.has("ftz"), op.take(*rounding.TO_WHOLE) or "rn"
    steps: list[_Step] = [_flush] * (flushes and source == "f32")
    if whole := op.take(*(f"{x}i" for x in rounding.MODES)):
        steps.append(rounding.TO_WHOLE[whole[:2]])
    steps += [rounding.saturated] * op.has("sat") + [rounding.rectified] * op.has("relu")
    if op.has("satfinite"):
        limit = rounding.largest(to)
        steps.append(lambda x: x.astype(np.float32).clip(-limit, limit))
    if to in ("f32", "f64"):
        steps.append(rounding.directed(_cast(to), mode))
    elif mode == "rn" and to != "tf32" and source == "f32":
        steps.append(_cast(to))
    elif to in FLOATS:
        steps += [_cast("f64"), rounding.narrowing(to, mode)]
    else:
        raise op.unsupported()
    return steps + [_flush] * (flushes and to == "f32")


def _flush(x: np.ndarray) -> np.ndarray:
    return rounding.flushed(x, x.dtype)

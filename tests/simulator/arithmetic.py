"""The instructions that touch only registers. Each register holds its bits in a uint64."""

import operator

import jax.numpy as jnp
import numpy as np

from tests.simulator.machine import LANES, instruction

_SIZES = (8, 16, 32, 64)
TYPES = {
    **{f"{kind}{bits}": np.dtype(f"uint{bits}") for kind in "bu" for bits in _SIZES},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in _SIZES},
    **{"pred": np.dtype(bool), "f32": np.dtype("float32"), "f16": np.dtype("float16")},
    **{"bf16": np.dtype(jnp.bfloat16), "tf32": np.dtype("float32")},
    **{"e4m3": np.dtype(jnp.float8_e4m3fn), "e5m2": np.dtype(jnp.float8_e5m2)},
}
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_SAME_TYPE = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN.f32": np.minimum,
    "max.NaN.f32": np.maximum,
    "div.u32": operator.floordiv,
    "rem.u32": operator.mod,
}
_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def read(warp, operand, type_name):
    dtype = TYPES[type_name]
    return warp[operand].astype(_UNSIGNED[dtype.itemsize]).view(dtype)


def bits(values):
    return values.view(_UNSIGNED[values.dtype.itemsize]).astype(np.uint64)


def to_tf32(values, increment):
    """Truncates float32, after adding `increment` to the bits of those that are finite."""
    words = values.view(np.uint32) + np.where(np.isfinite(values), increment, 0).astype(np.uint32)
    return (words & np.uint32(0xFFFFE000)).view(np.float32)


@instruction(*_SAME_TYPE)
def _same_type(warp, opcode, result, *operands):
    apply = _SAME_TYPE.get(".".join(opcode)) or _SAME_TYPE[opcode[0]]
    warp[result] = bits(apply(*(read(warp, x, opcode[-1]) for x in operands)))


@instruction(*(f"{name}.{half}" for name in ("mul", "mad") for half in ("lo", "hi", "wide")))
def _multiply(warp, opcode, result, a, b, addend=0):
    _, half, name = opcode
    width = int(name[1:])
    wide = name if half == "lo" else f"{name[0]}{2 * width}"
    product = read(warp, a, name).astype(TYPES[wide]) * read(warp, b, name).astype(TYPES[wide])
    if half == "hi":
        product, wide = (product >> width).astype(TYPES[name]), name
    warp[result] = bits(product + read(warp, addend, wide))


@instruction("mul.hi.u64")
def _multiply_long(warp, opcode, result, a, b):
    warp[result] = warp[a].astype(object) * warp[b].astype(object) >> 64


@instruction("shl", "shr")
def _shift(warp, opcode, result, a, count):
    values = read(warp, a, opcode[-1])
    count = np.minimum(read(warp, count, "u32"), 64).astype(values.dtype)
    warp[result] = bits(values << count if opcode[0] == "shl" else values >> count)


@instruction("bfe.u32", "bfe.u64")
def _extract_field(warp, opcode, result, a, start, length):
    warp[result] = bits(read(warp, a, opcode[-1])) >> warp[start] & (1 << warp[length]) - 1


@instruction("bfi")
def _insert_field(warp, opcode, result, field, a, start, length):
    mask = (1 << warp[length]) - 1 << warp[start]
    merged = warp[a] & ~mask | warp[field] << warp[start] & mask
    warp[result] = merged.astype(TYPES[opcode[-1]])


@instruction("setp")
def _compare(warp, opcode, result, a, b):
    relation, name = opcode[1], opcode[-1]
    a, b = read(warp, a, name), read(warp, b, name)
    unordered = (a != a) | (b != b)
    if relation in ("nan", "num"):
        warp[result] = unordered == (relation == "nan")
    else:
        holds = getattr(operator, relation.removesuffix("u"))(a, b)
        warp[result] = np.where(unordered, relation.endswith("u"), holds)


@instruction("selp")
def _select(warp, opcode, result, a, b, predicate):
    warp[result] = np.where(warp[predicate] != 0, warp[a], warp[b])


@instruction("mov", "cvta")
def _move(warp, opcode, result, source):
    if opcode[-1] == "pred":
        warp[result] = warp[source] != 0
    elif isinstance(source, tuple):
        width = int(opcode[-1][1:]) // len(source)
        warp[result] = sum(
            bits(read(warp, x, f"b{width}")) << i * width for i, x in enumerate(source)
        )
    elif isinstance(result, tuple):
        width = int(opcode[-1][1:]) // len(result)
        for i, name in enumerate(result):
            warp[name] = warp[source] >> i * width & 2**width - 1
    else:
        warp[result] = warp[source]


@instruction("cvt")
def _convert(warp, opcode, result, *sources):
    *_, to, source_type = opcode
    values = [read(warp, x, source_type) for x in sources]
    if opcode[1:3] == ("rna", "tf32"):
        warp[result] = bits(to_tf32(values[0], 0x1000))
    elif "sat" in opcode:
        warp[result] = bits(np.clip(np.nan_to_num(values[0]), 0, 1))
    elif opcode[1] in _TO_WHOLE:
        warp[result] = bits(_TO_WHOLE[opcode[1]](values[0]).astype(TYPES[to]))
    elif to.endswith("x2"):
        half = TYPES[to[:-2]]
        limit = float(jnp.finfo(half).max) if "satfinite" in opcode else np.inf
        upper, lower = (bits(x.clip(-limit, limit).astype(half)) for x in values)
        warp[result] = upper << 8 * half.itemsize | lower
    else:
        warp[result] = bits(values[0].astype(TYPES[to]))


@instruction("shfl.sync.idx", convergent=True)
def _shuffle(warp, opcode, results, values, lane, *_):
    warp[results[0]] = warp[values][warp[lane] % 32]


@instruction("shfl.sync.bfly", convergent=True)
def _exchange(warp, opcode, results, values, distance, *_):
    warp[results[0]] = warp[values][LANES ^ warp[distance]]


@instruction("vote.sync.ballot", convergent=True)
def _ballot(warp, opcode, result, predicate, mask):
    warp[result] = np.full(32, sum(1 << int(lane) for lane in np.flatnonzero(warp[predicate])))


@instruction("popc")
def _count_ones(warp, opcode, result, source):
    warp[result] = np.bitwise_count(read(warp, source, opcode[-1]))


@instruction("elect", convergent=True)
def _elect(warp, opcode, results, mask):
    warp[results[1]] = LANES == 0


@instruction("createpolicy", "prefetch", "fence", "setmaxnreg", "wgmma.fence")
def _no_effect_on_values(warp, opcode, *operands):
    pass

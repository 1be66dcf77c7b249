"""Instructions on registers, against Python's exact arithmetic. A card runs them too."""

import math
import operator
from fractions import Fraction

import jax.numpy as jnp
import numpy as np

from tests.library.run.launching import Written

COUNT = 64
FLOATS = {"f64": np.float64, "f32": np.float32, "f16": np.float16, "bf16": jnp.bfloat16}
ROUNDINGS = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
INF, NAN = math.inf, math.nan


def dtype_of(name):
    return np.dtype(FLOATS.get(name) or f"{'int' if name[0] == 's' else 'uint'}{name[1:]}")


def drawn(name, rng):
    """Finite numbers: the type's extremes, some near 1, and then any."""
    dtype = dtype_of(name)
    values = rng.integers(0, 256, COUNT * dtype.itemsize, np.uint8).view(dtype)
    if name not in FLOATS:
        values[:24] = [np.iinfo(dtype).min + 2, np.iinfo(dtype).max, *rng.integers(1, 40, 22)]
        return values.tolist()
    values[:32] = [
        jnp.finfo(dtype).max,
        jnp.finfo(dtype).smallest_subnormal,
        *rng.normal(size=30) * 9,
    ]
    with np.errstate(invalid="ignore"):
        return [
            x if math.isfinite(x) else 2.5 for x in rng.permutation(values).astype(float).tolist()
        ]


def rounded(exact, name, mode):
    info, exact = jnp.finfo(FLOATS[name]), Fraction(exact)
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    result, sign = ROUNDINGS[mode](exact / step) * step, 1 if exact > 0 else -1
    if abs(result) <= float(info.max):
        return float(result)
    return sign * (INF if mode in ("rn", "rp" if sign > 0 else "rm") else float(info.max))


def arithmetic(name, function, count, type_, modes=ROUNDINGS):
    for mode in modes:
        exact = lambda *xs, mode=mode: rounded(function(*map(Fraction, xs)), type_, mode)  # noqa: E731
        yield f"{name}.{mode}.{type_}", [type_] * (count + 1), exact


def clamped(value, name):
    return min(max(value, np.iinfo(dtype_of(name)).min), np.iinfo(dtype_of(name)).max)


def field(a, start, length, width, signed):
    start, length = start & 255, length & 255
    sign = signed and length > 0 and a >> min(start + length - 1, width - 1) & 1
    inside = range(min(length, max(width - start, 0)))
    return sum((a >> start + i & 1 if i in inside else sign) << i for i in range(width))


def permuted(a, b, selector):
    source = (b << 32 | a).to_bytes(8, "little")
    picks = [selector >> 4 * i & 15 for i in range(4)]
    return int.from_bytes(
        [255 * (source[x - 8] >> 7) if x > 7 else source[x] for x in picks], "little"
    )


def bytes_of(word, dtype):
    return np.uint32([word]).view(dtype).tolist()


def fma(a, b, c):
    return a * b + c


def quotient(a, b):
    return math.trunc(Fraction(a, b))


# An opcode, the types of its result and inputs, and a function or examples with the result last.
CASES = [
    *(x for t in ("f32", "f64") for x in arithmetic("add", operator.add, 2, t)),
    *(x for t in ("f32", "f64") for x in arithmetic("div", operator.truediv, 2, t)),
    *(x for t in ("f32", "f64") for x in arithmetic("fma", fma, 3, t)),
    *arithmetic("mul", operator.mul, 2, "f32"),
    *(x for t in ("f16", "bf16") for x in arithmetic("fma", fma, 3, t, ["rn"])),
    *(x for t in ("f16", "bf16") for x in arithmetic("sub", operator.sub, 2, t, ["rn"])),
    *(
        (f"cvt.{mode}.{to}.{of}", [to, of], lambda x, to=to, mode=mode: rounded(x, to, mode))
        for to, of in map(str.split, ["f32 f64", "f16 f32", "bf16 f32", "f32 u64", "f16 s32"])
        for mode in ROUNDINGS
    ),
    *(
        (f"cvt.{mode}i.{to}.{of}", [to, of], lambda x, to=to, whole=whole: clamped(whole(x), to))
        for to, of in map(str.split, ["s32 f32", "u64 f64", "s64 f32", "u16 f16"])
        for mode, whole in ROUNDINGS.items()
    ),
    # Rounding the exact sum to float64 first would leave a tie, and break it the wrong way.
    ("fma.rn.f32", ["f32"] * 4, [(1 + 2**-12, 1 + 2**-12, 2**-80, 1 + 2**-11 + 2**-23)]),
    ("fma.rn.bf16", ["bf16"] * 4, [(1 + 2**-4, 1 + 2**-4, 2**-80, 1 + 2**-3 + 2**-7)]),
    ("add.ftz.f32", ["f32"] * 3, [(2**-127, 2**-127, 0), (2**-125, -1.5 * 2**-126, 0)]),
    ("add.sat.f32", ["f32"] * 3, [(0.25, 0.25, 0.5), (1, 1, 1), (-1, 0, 0), (NAN, 0, 0)]),
    ("max.f32", ["f32"] * 3, [(NAN, 1, 1), (1, NAN, 1), (NAN, NAN, NAN), (-INF, 2, 2)]),
    ("min.NaN.f32", ["f32"] * 3, [(NAN, 1, NAN), (1, NAN, NAN), (3, 2, 2)]),
    ("min.f32", ["u32"] * 3, [(0, 2**31, 2**31), (2**31, 0, 2**31)]),
    ("max.bf16x2", ["u32"] * 3, [(0x8000_3F80, 0x0000_7FC0, 0x0000_3F80)]),
    ("fma.rn.relu.f16x2", ["u32"] * 4, [(0x4000_4000, 0xC000_4000, 0x3C00_3C00, 0x0000_4500)]),
    ("set.ltu.f16x2.f16x2", ["u32"] * 3, [(0x7E00_4000, 0x3C00_3C00, 0x3C00_0000)]),
    ("set.ne.u32.f32", ["u32", "f32", "f32"], [(NAN, 1, 0), (2, 1, 2**32 - 1), (1, 1, 0)]),
    ("ex2.approx.ftz.f32", ["f32"] * 2, [(3, 8), (-INF, 0), (-130, 0), (200, INF)]),
    ("cvt.rzi.s32.f32", ["s32", "f32"], [(NAN, 0), (INF, 2**31 - 1), (-INF, -(2**31))]),
    ("cvt.rna.tf32.f32", ["f32"] * 2, [(1 + 2**-11, 1 + 2**-10), (-1 - 2**-12, -1)]),
    ("cvt.rn.relu.bf16x2.f32", ["u32", "f32", "f32"], [(1, -1, 0x3F80_0000)]),
    ("cvt.rn.satfinite.e4m3x2.f32", ["u16", "f32", "f32"], [(1e9, -1.0625, 0x7E_B8)]),
    ("cvt.rn.f16x2.e5m2x2", ["u32", "u16"], [(0x3C_C1, 0x3C00_C100)]),
    ("cvt.sat.u16.s32", ["u16", "s32"], lambda a: clamped(a, "u16")),
    ("cvt.u64.s16", ["u64", "s16"], int),
    ("add.sat.s32", ["s32"] * 3, lambda a, b: clamped(a + b, "s32")),
    ("mul.hi.u64", ["u64"] * 3, lambda a, b: a * b >> 64),
    ("mul.hi.s64", ["s64"] * 3, lambda a, b: a * b >> 64),
    ("mad.hi.s32", ["s32"] * 4, lambda a, b, c: (a * b >> 32) + c),
    ("mad.wide.s32", ["s64", "s32", "s32", "s64"], fma),
    ("mul24.lo.u32", ["u32"] * 3, lambda a, b: a % 2**24 * (b % 2**24)),
    ("div.s32", ["s32"] * 3, quotient),
    ("div.u64", ["u64"] * 3, quotient),
    ("rem.s64", ["s64"] * 3, lambda a, b: a - b * quotient(a, b)),
    ("sad.s32", ["s32"] * 4, lambda a, b, c: abs(a - b) + c),
    ("max.s32.relu", ["s32"] * 3, lambda a, b: max(a, b, 0)),
    (
        *("dp4a.s32.u32", ["u32"] * 4),
        lambda a, b, c: math.sumprod(bytes_of(a, np.int8), bytes_of(b, np.uint8)) + c,
    ),
    ("vabsdiff4.u32.u32.u32.add", ["u32"] * 4, [(0x01FF_0005, 0x0300_0002, 7, 267)]),
    ("shl.b64", ["u64", "u64", "u32"], lambda a, count: a << min(count, 64)),
    ("shr.s32", ["s32", "s32", "u32"], lambda a, count: a >> min(count, 32)),
    ("shr.u16", ["u16", "u16", "u32"], lambda a, count: a >> min(count, 16)),
    ("shf.l.wrap.b32", ["u32"] * 4, lambda a, b, count: (b << 32 | a) << count % 32 >> 32),
    ("shf.r.clamp.b32", ["u32"] * 4, lambda a, b, count: (b << 32 | a) >> min(count, 32)),
    ("bfe.s32", ["s32", "s32", "u32", "u32"], lambda *xs: field(*xs, 32, signed=True)),
    ("bfe.u32", ["u32"] * 4, lambda *xs: field(*xs, 32, signed=False)),
    ("bfi.b32", ["u32"] * 5, [(0xAB, 0xFFFF_FFFF, 4, 8, 0xFFFF_FABF), (5, 0, 30, 8, 2**30)]),
    ("bfind.s32", ["u32", "s32"], [(0, -1), (-1, -1), (5, 2), (-8, 2)]),
    ("bfind.shiftamt.u64", ["u32", "u64"], lambda a: 64 - a.bit_length()),
    ("clz.b32", ["u32"] * 2, lambda a: 32 - a.bit_length()),
    ("popc.b64", ["u32", "u64"], int.bit_count),
    ("brev.b32", ["u32"] * 2, lambda a: sum((a >> i & 1) << 31 - i for i in range(32))),
    (
        "fns.b32",
        ["u32", "u32", "u32", "s32"],
        [(0xAAAA, 3, 2, 5), (0xAAAA, 2, -1, 1), (1, 1, 1, -1)],
    ),
    ("bmsk.clamp.b32", ["u32"] * 3, [(4, 8, 0xFF0), (28, 40, 0xF000_0000), (32, 1, 0)]),
    ("szext.wrap.s32", ["s32", "s32", "u32"], [(0x1F5, 8, -11), (0x175, 40, 0x75), (9, 0, 0)]),
    ("prmt.b32", ["u32"] * 4, permuted),
    ("prmt.b32.f4e", ["u32"] * 4, lambda a, b, selector: (b << 32 | a) >> selector % 4 * 8),
    ("slct.u32.s32", ["u32", "u32", "u32", "s32"], lambda a, b, c: a if c >= 0 else b),
]


def statement(number, opcode, types):
    """Each value has 8 bytes, and the result comes before the inputs."""
    names = [f"v{i}" for i in range(len(types))]
    widths = [8 * dtype_of(x).itemsize for x in types]
    places = [f"[%0 + {8 * COUNT * (5 * number + i)}]" for i in range(len(types))]
    lines = [f".reg .b{width} {name};" for width, name in zip(widths, names, strict=True)]
    lines += [f"ld.b{widths[i]} {names[i]}, {places[i]};" for i in range(1, len(types))]
    lines += [f"{opcode} {', '.join(names)};", f"st.b{widths[0]} {places[0]}, v0;"]
    return f'asm volatile("{{ {" ".join(lines)} }}" :: "l"(values + threadIdx.x) : "memory");'


def as_array(values, name):
    if name in FLOATS:
        return np.array(values, float).astype(FLOATS[name])
    return np.uint64([x % 2**64 for x in values]).astype(dtype_of(name))


def test_each_instruction(launch):
    rng, values, expected = (
        np.random.default_rng(0),
        np.zeros((len(CASES), 5, COUNT), np.uint64),
        [],
    )
    for slots, (_, types, meaning) in zip(values, CASES, strict=True):
        if callable(meaning):
            inputs = [drawn(name, rng) for name in types[1:]]
            results = list(map(meaning, *inputs))
        else:
            *inputs, results = zip(*(meaning * COUNT)[:COUNT], strict=True)
        for slot, name, column in zip(slots[1:], types[1:], inputs, strict=False):
            slot[:] = as_array(column, name).view(f"u{dtype_of(name).itemsize}")
        expected.append(as_array(results, types[0]))
    body = "\n".join(statement(i, *case[:2]) for i, case in enumerate(CASES))
    source = f"__global__ void each(unsigned long long* values) {{\n{body}\n}}"
    (values,) = launch(source, "each", Written(values), block=COUNT)

    wrong = {}
    for (opcode, types, _), slots, wanted in zip(CASES, values, expected, strict=True):
        found = slots[0].astype(f"u{wanted.itemsize}").view(wanted.dtype)
        if (differs := (found != wanted) & ((found == found) | (wanted == wanted))).any():
            i = differs.argmax()
            wrong[opcode] = [hex(x) for x in slots[1 : len(types), i]], found[i], wanted[i]
    assert not wrong

"""Writes an epilogue's arithmetic as C++, in terms of ffi/kernels/gemm/scalar_math.cuh.

Every operation is rounded to its own dtype, so all uses of a value see the same number. The code
takes two elements at a time, since the hardware adds and multiplies 16-bit floats in pairs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from jax_gpumem._cuda.type_names import TYPE_NAMES
from jax_gpumem._epilogue.expression import CONSTANT, FLOATS, OPERAND, PRODUCT, Expression, Node
from jax_gpumem._epilogue.reductions import Reduction, divided

_FORMATS = {"float32": "scalar::F32", "bfloat16": "scalar::BF16", "float16": "scalar::F16"}
_BOOL, _FLOAT32 = np.dtype(bool), np.dtype(np.float32)
_HALVES = tuple(x for x in FLOATS if x != _FLOAT32)


def _entries(code: str, ops: str) -> dict[str, str]:
    """A table in which each of `ops` has this code, with its own name in place of `OP`."""
    return {op: code.replace("OP", op) for op in ops.split()}


# In these tables `{}` is the next argument, `{format}` its format and `{numbers}` the node's.
_COMPARISONS = {
    "eq": "{} == {}",
    "ge": "{} >= {}",
    "gt": "{} > {}",
    "le": "{} <= {}",
    "lt": "{} < {}",
    "ne": "{} != {}",
}
_ORDERINGS = {
    "clamp": "scalar::min(scalar::max({}, {}), {})",
    **_entries("scalar::OP({}, {})", "max min"),
}
# Their results need no rounding.
_EXACT_ON_FLOATS = {
    **_COMPARISONS,
    **_ORDERINGS,
    "abs": "fabsf({})",
    "ceil": "ceilf({})",
    "floor": "floorf({})",
    "is_finite": "scalar::is_finite({})",
    "neg": "-{}",
    "nextafter": "scalar::nextafter<{format}>({}, {})",
    "reduce_precision": "scalar::reduce_precision<{format}, {numbers}>({})",
    "rem": "scalar::fmod({}, {})",
    "sign": "scalar::sign({})",
}
_ROUNDED_ON_FLOATS = {
    **_entries("OPf({})", "cbrt erf exp exp2 expm1 log log2 rsqrt"),
    **_entries("OPf({})", "acos asin atan atanh cosh sinh tanh"),
    "fast_exp": "fast_exp2({} * kLog2e)",
    "fast_exp2": "fast_exp2({})",
    **_entries("scalar::OP({})", "acosh asinh cos sin tan coarse_tanh fast_tanh"),
    **_entries("scalar::OP({})", "erf_inv erfc lgamma log1p logistic sqrt"),
    **_entries("scalar::OP({}, {})", "atan2 div pow"),
    # The compiler would merge plain operators into an fma, even where a product has other uses.
    **_entries("__fOP_rn({}, {})", "add mul sub"),
}
# The hardware's own tanh is one instruction, and errs by a quarter of bfloat16's rounding at most.
_SHORT_TANHS = {"bfloat16": "coarse_tanh"}
_ON_PACKED_FLOATS = ("add", "mul", "neg", "sub")
# Unsigned arithmetic wraps around, where signed overflow would be undefined.
_ON_INTEGERS = {
    **_COMPARISONS,
    **_ORDERINGS,
    **_entries("scalar::OP({})", "abs clz sign"),
    **_entries("scalar::OP({}, {})", "div rem"),
    **_entries("scalar::OP({}, {})", "shift_left shift_right_arithmetic shift_right_logical"),
    "add": "u32({}) + u32({})",
    "and": "{} & {}",
    "mul": "u32({}) * u32({})",
    "neg": "0u - u32({})",
    "not": "~{}",
    "or": "{} | {}",
    "population_count": "__popc(scalar::to_bits({}))",
    "sub": "u32({}) - u32({})",
    "xor": "{} ^ {}",
}
_ON_BOOLS = _ON_INTEGERS | {"not": "!{}"}
_ROUNDINGS = {
    int(lax.RoundingMethod.AWAY_FROM_ZERO): "roundf",
    int(lax.RoundingMethod.TO_NEAREST_EVEN): "rintf",
}


# Stands for 0 in the code of the first element, and for 1 in that of the second.
_EACH = "@"


def function_source(
    expression: Expression, stored_as: np.dtype, reductions: Sequence[Reduction] = ()
) -> str:
    """A struct whose `apply` takes the operands' bits, zero-extended, and gives the results'.

    The results that are arguments of `reductions` are given as float32.
    """
    body, fmas = _Body(), expression.fused_multiply_adds()
    matrices, reduced = divided(expression.results, reductions)
    summed = {expression.unconverted(xs[0]) for each, xs in reduced if each.kind == "sum"}
    values: list[_Value] = []
    for i, node in enumerate(expression.nodes):
        if node.op == "tanh" and expression.is_only_added_to_one(i):  # As in GELU.
            node = node._replace(op=_SHORT_TANHS.get(node.dtype.name, "fast_tanh"))
        if node.op in ("exp", "exp2") and i in summed:  # As in a softmax.
            node = node._replace(op=f"fast_{node.op}")
        if i in fmas:
            values.append(body.fma(*(values[x] for x in fmas[i])))
        else:
            values.append(body.evaluate(node, [values[x] for x in node.arguments]))
    dtypes = [stored_as] * len(matrices) + [_FLOAT32] * (len(expression.results) - len(matrices))
    results = zip(expression.results, dtypes, strict=True)
    words = [word for x, dtype in results for word in body.words(values[x], dtype)]
    stores = [f"results[{i}] = {word};" for i, word in enumerate(words)]
    return (
        "struct Function {\n"
        "  static GPUMEM_DEVICE void apply("
        "const float (*products)[2], const u32 (*operands)[2], u32* results) {\n"
        + "".join(f"    {line}\n" for line in (*body.lines, *stores))
        + "  }\n};\n"
    )


class _Value(NamedTuple):
    """A node's two elements."""

    name: str
    """Code for either of them. A 16-bit float is held in a float."""
    dtype: np.dtype
    packed: str = ""
    """For 16-bit floats, also a word with both. The compiler drops whichever form is not used."""


def _both(code: str) -> list[str]:
    return [code.replace(_EACH, element) for element in "01"]


class _Body:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def evaluate(self, node: Node, arguments: list[_Value]) -> _Value:
        op, dtype = node.op, node.dtype
        if op == PRODUCT:
            return self._define(dtype, f"products[{node.numbers[0]:d}][{_EACH}]")
        if op == OPERAND:
            return self._from_bits(dtype, f"operands[{node.numbers[0]:d}][{_EACH}]")
        if op == CONSTANT:
            return self._constant(node.value)
        if op == "convert_element_type":
            return self._convert(dtype, arguments[0])
        if op == "bitcast_convert_type":
            return self._bitcast(dtype, arguments[0])
        if op == "integer_pow":
            return self._integer_pow(arguments[0], node.numbers[0])
        if op == "round":
            return self._define(dtype, f"{_ROUNDINGS[node.numbers[0]]}({arguments[0].name})")
        if op == "select_n":
            return self._select(arguments[0], arguments[1:])
        if op == "square":
            return self._apply("mul", *arguments, *arguments)
        if op in ("mul", "pow"):  # JAX lets their arguments have other dtypes, and converts them.
            arguments = [self._convert(dtype, x) for x in arguments]
        return self._apply(op, *arguments, numbers=node.numbers)

    def fma(self, x: _Value, y: _Value, addend: _Value) -> _Value:
        return self._define(_FLOAT32, f"fmaf({x.name}, {y.name}, {addend.name})")

    def words(self, x: _Value, dtype: np.dtype) -> list[str]:
        x = self._convert(dtype, x)
        return [x.packed] if x.packed else _both(f"__float_as_uint({x.name})")

    def _declare(self, type_name: str, *initializers: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(
            f"[[maybe_unused]] const {type_name} {name}[] = {{{', '.join(initializers)}}};"
        )
        return name

    def _define(self, dtype: np.dtype, code: str, is_exact: bool = False) -> _Value:
        """Rounds or wraps to `dtype`. An `is_exact` float is rounded only for its packed form."""
        type_name = "float" if dtype in FLOATS else TYPE_NAMES[dtype.name]
        name = self._declare(type_name, *_both(f"static_cast<{type_name}>({code})"))
        value = _Value(f"{name}[{_EACH}]", dtype)
        if dtype not in _HALVES:
            return value
        rounded = self._unpacked(dtype, f"{_FORMATS[dtype.name]}::pack({name}[0], {name}[1])")
        return value._replace(packed=rounded.packed) if is_exact else rounded

    def _unpacked(self, dtype: np.dtype, word: str) -> _Value:
        packed = f"{self._declare('u32', word)}[0]"
        return _Value(f"{_FORMATS[dtype.name]}::from_bits({packed} >> 16 * {_EACH})", dtype, packed)

    def _apply(self, op: str, *arguments: _Value, numbers: tuple[int, ...] = ()) -> _Value:
        dtype, names = arguments[0].dtype, [x.name for x in arguments]
        result = _BOOL if op in _COMPARISONS or op == "is_finite" else dtype
        if dtype not in FLOATS:
            table = _ON_BOOLS if dtype == _BOOL else _ON_INTEGERS
            return self._define(result, table[op].format(*names))
        format_name = _FORMATS[dtype.name]
        if dtype in _HALVES and op in _ON_PACKED_FLOATS:
            words = ", ".join(x.packed for x in arguments)
            return self._unpacked(dtype, f"scalar::Packed<{format_name}>::{op}({words})")
        if op in _ROUNDED_ON_FLOATS:
            return self._define(result, _ROUNDED_ON_FLOATS[op].format(*names))
        listed = ", ".join(f"{x:d}" for x in numbers)
        code = _EXACT_ON_FLOATS[op].format(*names, format=format_name, numbers=listed)
        return self._define(result, code, is_exact=True)

    def _constant(self, value: np.ndarray) -> _Value:
        if value.dtype not in FLOATS:
            return self._define(value.dtype, f"{int(value)}LL")
        # Bits spell NaN and the infinities too.
        return self._from_bits(value.dtype, f"{int(value.view(f'u{value.itemsize}')):#x}u")

    def _from_bits(self, dtype: np.dtype, bits: str) -> _Value:
        if dtype in _HALVES:
            return self._unpacked(dtype, "{} | {} << 16".format(*_both(bits)))
        return self._define(dtype, f"__uint_as_float({bits})" if dtype == _FLOAT32 else bits)

    def _bitcast(self, dtype: np.dtype, x: _Value) -> _Value:
        return self._from_bits(dtype, f"{_FORMATS.get(x.dtype.name, 'scalar')}::to_bits({x.name})")

    def _convert(self, dtype: np.dtype, x: _Value) -> _Value:
        if dtype == x.dtype:
            return x
        if dtype.kind in "iu" and x.dtype in FLOATS:
            return self._define(dtype, f"scalar::saturate<{TYPE_NAMES[dtype.name]}>({x.name})")
        return self._define(dtype, x.name)

    def _integer_pow(self, x: _Value, exponent: int) -> _Value:
        """Multiplies in JAX's order, which decides how it rounds and when it overflows."""
        if exponent <= 0:
            one = self._constant(np.ones((), x.dtype))
            return self._apply("div", one, self._integer_pow(x, -exponent)) if exponent else one
        factors = []
        for bit in range(exponent.bit_length()):
            x = self._apply("mul", x, x) if bit else x
            if exponent >> bit & 1:
                factors.append(x)
        product = factors[0]
        for factor in factors[1:]:
            product = self._apply("mul", product, factor)
        return product

    def _select(self, which: _Value, cases: list[_Value]) -> _Value:
        """As in JAX, a selector out of range picks the nearest case."""
        chosen = cases[0]
        for i, case in enumerate(cases[1:]):
            condition = which.name if which.dtype == _BOOL else f"{which.name} > {i}"
            chosen = self._define(
                case.dtype, f"{condition} ? {case.name} : {chosen.name}", is_exact=True
            )
        return chosen

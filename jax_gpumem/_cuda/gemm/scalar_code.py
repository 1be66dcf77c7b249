"""Writes an epilogue's arithmetic as C++, in terms of ffi/kernels/scalar_math.cuh."""

from typing import NamedTuple

import numpy as np
from jax import lax

from jax_gpumem._cuda.type_names import TYPE_NAMES
from jax_gpumem._epilogue.expression import CONSTANT, FLOATS, OPERAND, PRODUCT, Expression, Node

_FORMATS = {"float32": "scalar::F32", "bfloat16": "scalar::BF16", "float16": "scalar::F16"}
_BOOL, _FLOAT32 = np.dtype(bool), np.dtype(np.float32)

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
    "max": "scalar::max({}, {})",
    "min": "scalar::min({}, {})",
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
    "rem": "fmodf({}, {})",
    "sign": "scalar::sign({})",
}
_ROUNDED_ON_FLOATS = {
    **{
        name: f"{name}f({{}})"
        for kind in (
            "cbrt erf exp exp2 expm1 log log2 rsqrt",
            "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh",
        )
        for name in kind.split()
    },
    **{name: f"scalar::{name}({{}})" for name in ("erfc", "log1p", "logistic", "sqrt")},
    "add": "{} + {}",
    "atan2": "atan2f({}, {})",
    "div": "scalar::div({}, {})",
    "erf_inv": "erfinvf({})",
    "lgamma": "lgammaf({})",
    "mul": "{} * {}",
    "pow": "powf({}, {})",
    "square": "{0} * {0}",
    "sub": "{} - {}",
    "tanh_beside_one": "scalar::tanh_beside_one({})",
}
# Unsigned arithmetic wraps around, where signed overflow would be undefined.
_ON_INTEGERS = {
    **_COMPARISONS,
    **_ORDERINGS,
    "abs": "scalar::abs({})",
    "add": "u32({}) + u32({})",
    "and": "{} & {}",
    "clz": "scalar::clz({})",
    "div": "scalar::div({}, {})",
    "mul": "u32({}) * u32({})",
    "neg": "0u - u32({})",
    "not": "~{}",
    "or": "{} | {}",
    "population_count": "__popc(scalar::to_bits({}))",
    "rem": "scalar::rem({}, {})",
    "shift_left": "scalar::shift_left({}, {})",
    "shift_right_arithmetic": "scalar::shift_right_arithmetic({}, {})",
    "shift_right_logical": "scalar::shift_right_logical({}, {})",
    "sign": "scalar::sign({})",
    "square": "u32({0}) * u32({0})",
    "sub": "u32({}) - u32({})",
    "xor": "{} ^ {}",
}
_ON_BOOLS = _ON_INTEGERS | {"not": "!{}"}
_ROUNDINGS = {
    int(lax.RoundingMethod.AWAY_FROM_ZERO): "roundf",
    int(lax.RoundingMethod.TO_NEAREST_EVEN): "rintf",
}


def function_source(expression: Expression) -> str:
    """A struct whose `apply` takes each operand's bits, zero-extended, and gives floats."""
    body = _Body()
    values: list[_Value] = []
    for i, node in enumerate(expression.nodes):
        if node.op == "tanh" and expression.is_only_added_to_one(i):  # As in GELU.
            node = node._replace(op="tanh_beside_one")
        values.append(body.evaluate(node, [values[x] for x in node.arguments]))
    stores = [f"results[{i}] = {values[x].name};" for i, x in enumerate(expression.results)]
    return (
        "struct Function {\n"
        "  static GPUMEM_DEVICE void apply("
        "const float* products, const u32* operands, float* results) {\n"
        + "".join(f"    {line}\n" for line in (*body.lines, *stores))
        + "  }\n};\n"
    )


class _Value(NamedTuple):
    """A variable. A 16-bit float is held in a float, already rounded."""

    name: str
    dtype: np.dtype


class _Body:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def evaluate(self, node: Node, arguments: list[_Value]) -> _Value:
        op, dtype = node.op, node.dtype
        if op == PRODUCT:
            return self._define(dtype, f"products[{node.numbers[0]:d}]")
        if op == OPERAND:
            return self._from_bits(dtype, f"operands[{node.numbers[0]:d}]")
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
        if op in ("mul", "pow"):  # JAX lets their arguments have other dtypes, and converts them.
            arguments = [self._convert(dtype, x) for x in arguments]
        return self._apply(op, *arguments, numbers=node.numbers)

    def _define(self, dtype: np.dtype, code: str) -> _Value:
        name = f"v{len(self.lines)}"
        if dtype in FLOATS:
            self.lines.append(f"const float {name} = {code};")
        else:
            self.lines.append(f"const auto {name} = static_cast<{TYPE_NAMES[dtype.name]}>({code});")
        return _Value(name, dtype)

    def _rounded(self, dtype: np.dtype, code: str) -> _Value:
        if dtype != _FLOAT32:
            code = f"{_FORMATS[dtype.name]}::round({code})"
        return self._define(dtype, code)

    def _apply(self, op: str, *arguments: _Value, numbers: tuple[int, ...] = ()) -> _Value:
        dtype, names = arguments[0].dtype, [x.name for x in arguments]
        result = _BOOL if op in _COMPARISONS or op == "is_finite" else dtype
        if dtype not in FLOATS:
            table = _ON_BOOLS if dtype == _BOOL else _ON_INTEGERS
            return self._define(result, table[op].format(*names))
        if op in _ROUNDED_ON_FLOATS:
            return self._rounded(result, _ROUNDED_ON_FLOATS[op].format(*names))
        listed = ", ".join(f"{x:d}" for x in numbers)
        code = _EXACT_ON_FLOATS[op].format(*names, format=_FORMATS[dtype.name], numbers=listed)
        return self._define(result, code)

    def _constant(self, value: np.ndarray) -> _Value:
        if value.dtype not in FLOATS:
            return self._define(value.dtype, f"{int(value)}LL")
        # Bits spell NaN and the infinities too.
        bits = int(value.astype(np.float32).view(np.uint32))
        return self._define(value.dtype, f"__uint_as_float({bits:#010x}u)")

    def _from_bits(self, dtype: np.dtype, bits: str) -> _Value:
        if dtype in FLOATS:
            return self._define(dtype, f"{_FORMATS[dtype.name]}::from_bits({bits})")
        return self._define(dtype, bits)

    def _bitcast(self, dtype: np.dtype, x: _Value) -> _Value:
        return self._from_bits(dtype, f"{_FORMATS.get(x.dtype.name, 'scalar')}::to_bits({x.name})")

    def _convert(self, dtype: np.dtype, x: _Value) -> _Value:
        if dtype == x.dtype:
            return x
        if dtype in FLOATS:
            return self._rounded(dtype, f"static_cast<float>({x.name})")
        if dtype != _BOOL and x.dtype in FLOATS:
            return self._define(dtype, f"scalar::saturate<{TYPE_NAMES[dtype.name]}>({x.name})")
        return self._define(dtype, x.name)

    def _integer_pow(self, x: _Value, exponent: int) -> _Value:
        """Multiplies in JAX's order, which decides how it rounds and when it overflows."""
        if exponent <= 0:
            one = self._constant(np.ones((), x.dtype))
            return self._apply("div", one, self._integer_pow(x, -exponent)) if exponent else one
        factors = []
        for bit in range(exponent.bit_length()):
            x = self._apply("square", x) if bit else x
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
            chosen = self._define(case.dtype, f"{condition} ? {case.name} : {chosen.name}")
        return chosen

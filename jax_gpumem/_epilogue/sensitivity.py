"""Which operations may differ in the last bit between a kernel and XLA, and which would notice.

Were `t` computed twice, `t < 1` could hold of one copy, and `log(1 - t)` be infinite for the other.
"""

from jax_gpumem._epilogue.expression import CONSTANT, FLOATS, OPERAND, PRODUCT, Expression

# IEEE 754 fixes their results. It does so for `mul` too, but a compiler may merge that into an add.
REPRODUCIBLE = frozenset(
    name
    for kind in (
        "abs add add_any clamp max min neg sign sub stop_gradient",
        "bitcast_convert_type ceil convert_element_type floor reduce_precision round",
        "eq ge gt is_finite le lt ne select_n",
    )
    for name in kind.split()
)
# They have no jump, kink or pole, so a small error in an argument stays small.
_SMOOTH = frozenset(
    name
    for kind in (
        "add add_any fmuladd mul neg one_minus_square polynomial square sub",
        "atan cos cosh erf erfc exp exp2 expm1 logistic sin sinh tanh",
        "select_n stop_gradient",
    )
    for name in kind.split()
)


def is_smooth(op: str, place: int, gives_floats: bool, exponent: int = 0) -> bool:
    """Whether it is so in its argument at `place`."""
    if op == "integer_pow":
        return exponent >= 0
    if op == "convert_element_type":
        return gives_floats
    return op in _SMOOTH or (op, place) == ("div", 0)


def depends_on_last_bits(expression: Expression) -> bool:
    """Whether a result could change by much, were another compiler to compute the same."""
    inexact: set[int] = set()
    for i, node in enumerate(expression.nodes):
        is_float = node.dtype in FLOATS
        places = [place for place, x in enumerate(node.arguments) if x in inexact]
        if not all(is_smooth(node.op, x, is_float, *node.numbers[:1]) for x in places):
            return True
        is_exact = node.op in (*REPRODUCIBLE, CONSTANT, OPERAND, PRODUCT) or not is_float
        if places or not is_exact:
            inexact.add(i)
    return False

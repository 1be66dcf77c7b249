"""Moves an epilogue's 16-bit arithmetic to float32, as XLA does within one of its fusions."""

import collections
import functools

import numpy as np

from jax_gpumem._epilogue.expression import CONSTANT, FLOATS, OPERAND, PRODUCT, Expression, Node

_FLOAT32, _CONVERT = np.dtype(np.float32), "convert_element_type"
# A rounding error could change their results by any amount, so their arguments are rounded.
_DISCONTINUOUS = frozenset(
    name
    for kind in (
        "eq ge gt is_finite le lt ne sign",
        "bitcast_convert_type ceil floor nextafter reduce_precision rem round",
    )
    for name in kind.split()
)


def widened(expression: Expression) -> Expression:
    """A cast that is a product's only use goes too, since it stands for that product's dtype."""
    old, numbers = expression.nodes, dict[Node, int]()
    uses = collections.Counter(index for node in old for index in node.arguments)

    def add(node: Node) -> int:
        return numbers.setdefault(node, len(numbers))

    def converted(index: int, dtype: np.dtype) -> int:
        is_already = list(numbers)[index].dtype == dtype
        return index if is_already else add(Node(_CONVERT, dtype, (index,)))

    def keeps_its_dtype(node: Node) -> bool:
        if node.op != _CONVERT:
            return node.op in _DISCONTINUOUS or node.op == OPERAND
        source = old[node.arguments[0]]
        is_its_dtype = source.op == PRODUCT and uses[node.arguments[0]] == 1
        return not is_its_dtype and not (node.dtype == _FLOAT32 and source.dtype in FLOATS)

    @functools.cache
    def exact(index: int) -> int:
        """In the dtype that it was written in."""
        node = old[index]
        if keeps_its_dtype(node) or node.op == CONSTANT:
            return add(node._replace(arguments=tuple(map(exact, node.arguments))))
        return converted(wide(index), node.dtype)

    @functools.cache
    def wide(index: int) -> int:
        node = old[index]
        dtype = _FLOAT32 if node.dtype in FLOATS else node.dtype
        if node.op == CONSTANT:
            return add(Node.constant(node.value.astype(dtype)))
        if keeps_its_dtype(node):
            return converted(exact(index), dtype)
        arguments = tuple(map(wide, node.arguments))
        if node.op == _CONVERT:
            return converted(arguments[0], dtype)
        return add(node._replace(dtype=dtype, arguments=arguments))

    results = tuple(map(wide, expression.results))
    return Expression(tuple(numbers), results, expression.products)

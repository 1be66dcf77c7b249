"""Adds a bias and a residual to a bfloat16 product before it is rounded, as cuBLAS does.

An addend under half of a rounded number's last place would be lost in every row alike. Biases are
often that small, and losing them doubled the error in the gradients of a briefly trained GPT-2.
"""

import numpy as np

from jax_gpumem._epilogue.expression import CONSTANT, PRODUCT, Expression, Node

_FLOAT32, _CONVERT = np.dtype(np.float32), "convert_element_type"


def with_wide_sums(expression: Expression) -> Expression:
    """For an `expression` that begins by rounding its products to bfloat16."""
    old, may_stay_wide = expression.nodes, _only_added(expression)
    nodes, places, wide = list[Node](), list[int](), set[int]()

    def append(node: Node) -> int:
        nodes.append(node)
        return len(nodes) - 1

    def converted(place: int, to: np.dtype) -> int:
        return place if nodes[place].dtype == to else append(Node(_CONVERT, to, (place,)))

    for i, node in enumerate(old):
        arguments = tuple(places[x] for x in node.arguments)
        if node.op == _CONVERT and old[node.arguments[0]].op == PRODUCT:
            (unrounded,) = arguments
        elif wide.intersection(node.arguments):
            widened = tuple(converted(x, _FLOAT32) for x in arguments)
            unrounded = append(Node(node.op, _FLOAT32, widened))
        else:
            places.append(append(node._replace(arguments=arguments)))
            continue
        wide |= may_stay_wide & {i}
        places.append(unrounded if i in wide else converted(unrounded, node.dtype))
    results = tuple(places[x] for x in expression.results)
    return Expression(tuple(nodes), results, expression.products)


def _only_added(expression: Expression) -> set[int]:
    """The nodes whose one use is in a sum, perhaps by way of a constant factor.

    With a second use, the two could see different numbers.
    """
    uses, found = expression.uses(), set[int]()
    for i, node in reversed([*enumerate(expression.nodes)]):
        has_constant = any(expression.nodes[x].op == CONSTANT for x in node.arguments)
        if node.op == "add" or (node.op == "mul" and has_constant and i in found):
            found.update(x for x in node.arguments if uses[x] == 1)
    return found

"""Computes an epilogue's expression in JAX, on arrays of any one shape."""

from collections.abc import Sequence

import jax
from jax import lax

from jax_gpumem._epilogue.expression import CONSTANT, OPERAND, PRODUCT, Expression, Node


def evaluate(
    expression: Expression, products: Sequence[jax.Array], operands: Sequence[jax.Array]
) -> list[jax.Array]:
    values: list[jax.Array] = []
    for node in expression.nodes:
        if node.op == CONSTANT:
            values.append(lax.broadcast(node.value, products[0].shape))
        elif node.op in (PRODUCT, OPERAND):
            values.append((products if node.op == PRODUCT else operands)[node.numbers[0]])
        else:
            values.append(apply_node(node, *(values[i] for i in node.arguments)))
    return [values[i] for i in expression.results]


def apply_node(node: Node, *arguments: jax.Array) -> jax.Array:
    if node.op in ("convert_element_type", "bitcast_convert_type"):
        return getattr(lax, node.op)(*arguments, node.dtype)
    if node.op == "round":
        return lax.round(arguments[0], lax.RoundingMethod(*node.numbers))
    name = f"bitwise_{node.op}" if node.op in ("and", "not", "or", "xor") else node.op
    return getattr(lax, name)(*arguments, *node.numbers)

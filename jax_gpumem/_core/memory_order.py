"""Sees through the transposition in `matmul(a, b.T)`, which XLA cannot fold into a custom call.

The answer is only a hint. The kernel's operand is still derived from the operand as given, by a
transposition that XLA cancels against the caller's.
"""

from typing import Any

from jax.extend.mlir import ir

from jax_gpumem._core.contraction import Labels

# Neither moves an element relative to the others.
_KEEP_ORDER = ("stablehlo.convert", "sdy.sharding_constraint")


def memory_order(value: Any, labels: Labels) -> Labels:
    """`labels`, which name the MLIR `value`'s axes, in the order of the array that it views."""
    while not isinstance(value.owner, ir.Block):
        producer = value.owner.operation
        if producer.name == "stablehlo.transpose":
            axes = list(ir.DenseI64ArrayAttr(producer.attributes["permutation"]))
            labels = tuple(labels[axes.index(axis)] for axis in range(len(axes)))
        elif producer.name not in _KEEP_ORDER:
            break
        value = producer.operands[0]
    return labels

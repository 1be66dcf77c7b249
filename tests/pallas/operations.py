"""Each operation that an epilogue can hold, on each dtype, beside its meaning in JAX."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._epilogue.expression import DTYPES, FLOATS, OPERAND, OPERATIONS, Expression, Node
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.dense.pallas import evaluate as _evaluate

BINARY = "add and atan2 div eq ge gt le lt max min mul ne nextafter or pow rem sub xor"
NUMBERS = {
    "integer_pow": [(0,), (1,), (3,), (-2,)],
    "reduce_precision": [(8, 7), (5, 10), (4, 3)],
    "round": [(0,), (1,)],
}


class Operation(NamedTuple):
    expression: Expression
    """Operands, and then the operation."""
    reference: Callable

    @property
    def node(self):
        return self.expression.nodes[-1]

    @property
    def dtypes(self):
        return [node.dtype for node in self.expression.nodes[:-1]]


def forms(op, dtype):
    """The function, its arguments' dtypes and its node's numbers."""
    fn = jnp.log2 if op == "log2" else getattr(lax, op, None) or getattr(lax, f"bitwise_{op}")
    if op in ("convert_element_type", "bitcast_convert_type"):
        for target in DTYPES:
            if op == "convert_element_type" or target.itemsize == dtype.itemsize:
                yield lambda x, target=target: fn(x, target), [dtype], ()
    elif op == "clamp" and dtype == np.dtype(bool):
        # Not all of XLA's emitters have it, so this is its definition.
        yield lambda low, x, high: lax.min(lax.max(low, x), high), [dtype] * 3, ()
    elif op == "select_n":
        yield fn, [np.dtype(bool), dtype, dtype], ()
        yield fn, [np.dtype(np.int32), dtype, dtype, dtype], ()
    else:
        arity = 3 if op == "clamp" else 2 if op in BINARY.split() or op.startswith("shift") else 1
        for numbers in NUMBERS.get(op, [()]):
            yield lambda *xs, numbers=numbers: fn(*xs, *numbers), [dtype] * arity, numbers


def accepted(dtypes):
    """Those on `dtypes` that JAX allows, and that the Pallas kernel takes."""
    for op, dtype in itertools.product(sorted(OPERATIONS), map(np.dtype, dtypes)):
        for fn, types, numbers in forms(op, dtype):
            if op == "integer_pow" and numbers[0] < 0 and dtype not in FLOATS:
                continue
            try:
                result = jax.eval_shape(fn, *(jax.ShapeDtypeStruct((1,), x) for x in types))
                nodes = [Node(OPERAND, x, numbers=(i,)) for i, x in enumerate(types)]
                nodes.append(Node(op, result.dtype, tuple(range(len(types))), numbers))
                expression = Expression(tuple(nodes), (len(types),), 1)
                _evaluate.check(expression)
            except (TypeError, Obstacle):
                continue
            yield Operation(expression, fn)

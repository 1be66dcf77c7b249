"""Turns a program's elementwise steps into an expression for one element."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_gpumem._core.graph import Step, Value
from jax_gpumem._epilogue import expression as ir
from jax_gpumem._epilogue.extraction import extract
from jax_gpumem._errors import Obstacle
from jax_gpumem._rewriting.constants import contents


def expression_of(of_scalars: Callable[..., Any], dtypes: Sequence[Any]) -> ir.Expression:
    """Its operands are the function's arguments, in their order."""
    if not {*map(np.dtype, dtypes)} <= {*ir.DTYPES}:
        raise Obstacle("an operand has a dtype that the kernel lacks")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr = jax.make_jaxpr(of_scalars)(*(jax.ShapeDtypeStruct((), x) for x in dtypes))
    extraction = extract(jaxpr, products=0)
    expression, leaves = extraction.expression, extraction.leaves
    if extraction.prepared or expression.calls or expression.operations > ir.MAX_OPERATIONS:
        raise Obstacle("its arithmetic would take longer than the pass that it saves")
    nodes = (
        x._replace(numbers=(leaves[x.numbers[0]].source,)) if x.op == ir.OPERAND else x
        for x in expression.nodes
    )
    return dataclasses.replace(expression, nodes=(*nodes,))


def on_scalars(step: Step, *scalars: Any) -> jax.Array:
    """Runs an elementwise step on one element of each argument."""
    unsharded = {"sharding": None} if "sharding" in step.params else {}
    return step.bind(*scalars, **unsharded)[0]


def is_literal(value: Value) -> bool:
    """Whether it is a number that an expression can hold."""
    return value.aval.shape == () and contents(value) is not None

"""Finds, in the module being lowered, the ops of `auto.lower` that lie next to a value."""

from collections.abc import Iterator
from typing import Any

from jax.extend.mlir import ir

_VIEWS = "stablehlo.convert", "stablehlo.transpose"


def producer(value: Any, *names: str) -> Any:
    """None unless it is an op with one of those names."""
    is_named = not isinstance(value.owner, ir.Block) and value.owner.operation.name in names
    return value.owner.operation if is_named else None


def calls_back(op: Any) -> bool:
    """`jax_private.lower_custom_partitioning` sets this attribute."""
    return "jax_gpumem.key" in op.attributes


def callbacks_that_read(value: Any) -> Iterator[Any]:
    """Those so far in the current block, that read any view of the same array."""
    while view := producer(value, *_VIEWS):
        value = view.operands[0]
    pending = [value]
    while pending:
        for user in (use.owner.operation for use in pending.pop().uses):
            if user.name in _VIEWS:
                pending.append(user.result)
            elif calls_back(user) and user.block == ir.InsertionPoint.current.block:
                yield user

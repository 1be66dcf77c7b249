"""Finds the steps that a kernel and XLA must not both compute. `sensitivity.py` says why."""

import jax.numpy as jnp

from jax_gpumem._accelerate import kinds
from jax_gpumem._accelerate.program import Program, Step, Value
from jax_gpumem._epilogue import sensitivity

_MOVES = (*kinds.VIEWS, "broadcast_in_dim", "concatenate", "pad", "rev", "slice", "split")


def steps_to_compute_once(program: Program) -> set[Step]:
    """Those whose last bit may differ, and can reach a comparison, a rounding or a pole."""
    sensitive: set[Value] = set()
    for step in reversed(program.steps):
        # A sum's last bits are arbitrary anyway, and what XLA cannot fuse reads one stored array.
        if step.name == "reduce_sum" or not kinds.is_fusible(step.equation):
            continue
        passes_on = not sensitive.isdisjoint(step.results)
        for place, value in enumerate(step.arguments):
            if _is_float(value) and (passes_on or not _is_smooth(step, place)):
                sensitive.add(value)
    return {x.step for x in sensitive if x.step and x.step.name not in sensitivity.REPRODUCIBLE}


def _is_smooth(step: Step, place: int) -> bool:
    gives_floats, exponent = all(map(_is_float, step.results)), step.params.get("y", 0)
    return step.name in _MOVES or sensitivity.is_smooth(step.name, place, gives_floats, exponent)


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(value.aval.dtype, jnp.floating)

"""Makes the arrays that a training step's `scan` stacks cheaper to write and to keep.

JAX fills each stack with zeros before the loop overwrites it, so the loop carries an uninitialised
one instead. And the gradient of a weight that is cast to 16 bits is made in 16 bits and then
widened. It is widened after the loop instead, where XLA does so as the optimiser reads it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jax_gpumem import _jax_private
from jax_gpumem._accelerate.selection import SCAN_CARRY, Selection
from jax_gpumem._core import calls
from jax_gpumem._core.graph import Program, Step, Value
from jax_gpumem._core.request import Request
from jax_gpumem._core.shardings import varying_like
from jax_gpumem._errors import Obstacle
from jax_gpumem._rewriting import kinds
from jax_gpumem._rewriting.candidate import Candidate, card_of
from jax_gpumem._rewriting.one_device import on_one_device

# Clearing less takes about as long as a launch.
_LEAST_BYTES = 16 * 2**20
_NARROW = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16)


def carry_results(program: Program, selection: Selection) -> None:
    request = Request.of(SCAN_CARRY, None)
    scans = [x for x in program.steps if x.name == "scan" and selection.allows(SCAN_CARRY, x)]
    if scans := [x for x in scans if _may_gain(x, request)]:
        storage = kinds.Storage(program, unstored_inputs=set(), fp8=set())
        candidates = (Candidate(program, storage, [x], request) for x in scans)
        program.substitute({x.step: _with_stacks_carried(x) for x in candidates})


def _may_gain(scan: Step, request: Request) -> bool:
    length = scan.params["length"]
    return (
        scan.params["unroll"] == 1
        and isinstance(length, int)
        and length > 1
        and not scan.equation.effects
        # The gradient of a carried stack would be a pass over a stack of cotangents.
        and "jvp(" in str(scan.name_stack)
        and bool(_large_stacks(scan))
        # XLA widens a whole 16-bit array to update it on a CPU.
        and card_of(request) is not None
        and on_one_device(scan, request)
        # These would report what happens to lie in uninitialised memory.
        and not (jax.debug_nans.value or jax.debug_infs.value)
    )


def _large_stacks(scan: Step) -> list[Value]:
    def is_large(aval: Any) -> bool:
        return (
            jnp.issubdtype(aval.dtype, jnp.floating)
            and not aval.weak_type
            and aval.memory_space == jax.memory.Space.Device
            and all(isinstance(size, int) for size in aval.shape)
            and aval.size * aval.dtype.itemsize >= _LEAST_BYTES
        )

    if not all(isinstance(x.aval, jax.core.ShapedArray) for x in (*scan.arguments, *scan.results)):
        return []
    _, carried = _jax_private.scan_groups(scan.params)
    return [x for x in scan.results[carried:] if is_large(x.aval)]


def _with_stacks_carried(candidate: Candidate) -> list[Step]:
    scan, storage = candidate.step, candidate.storage
    body = Program(scan.params["jaxpr"], lambda x: calls.name_of(x) in calls.PLAIN)
    dtypes = {}
    for stack in _large_stacks(scan):
        place = scan.results.index(stack)
        # If the wide stack has to be stored, a narrow one would only add to it.
        is_fused = not storage.is_demanded(stack)
        dtypes[place] = _dtype_as_made(body.outputs[place]) if is_fused else stack.aval.dtype
    function = functools.partial(_scan_carrying, scan, dtypes)
    try:
        return candidate.steps_giving(scan.results, function, scan.arguments)
    except Obstacle:
        return [scan]


def _dtype_as_made(value: Value) -> np.dtype:
    """A dtype that holds it exactly."""
    source = kinds.behind(value, *kinds.VIEWS)
    is_widened = source.name == "convert_element_type" and value.aval.dtype == jnp.float32
    if is_widened and (narrow := source.arguments[0].aval.dtype) in _NARROW:
        return narrow
    return value.aval.dtype


def _scan_carrying(scan: Step, dtypes: dict[int, np.dtype], *arrays: jax.Array) -> list[jax.Array]:
    """The scan's results. Those at the places in `dtypes` are carried, in those dtypes."""
    length, is_reversed = scan.params["length"], scan.params["reverse"]
    constants, carried = _jax_private.scan_groups(scan.params)
    run: Callable[..., list[jax.Array]] = core.jaxpr_as_fun(scan.params["jaxpr"])

    def turn(state: Any, slices: Any) -> tuple[Any, dict[int, jax.Array]]:
        layer, carry, stacks = state
        results = run(*arrays[:constants], *carry, *slices)
        others = dict([*enumerate(results)][carried:])
        stacks = {
            place: lax.dynamic_update_index_in_dim(
                stack, others.pop(place).astype(stack.dtype), layer, 0, allow_negative_indices=False
            )
            for place, stack in stacks.items()
        }
        return (layer + (-1 if is_reversed else 1), tuple(results[:carried]), stacks), others

    avals = [x.aval for x in scan.results]
    empty = {i: varying_like(lax.empty(avals[i].shape, x), avals[i]) for i, x in dtypes.items()}
    first = np.int32(length - 1 if is_reversed else 0)
    state, slices = (first, arrays[constants:][:carried], empty), arrays[constants + carried :]
    (_, carry, stacks), others = lax.scan(turn, state, slices, length, is_reversed)
    found = others | {place: x.astype(avals[place].dtype) for place, x in stacks.items()}
    return [*carry, *(found[place] for place in sorted(found))]

"""The primitive behind `quantize`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_gpumem._cuda import quantize as cuda_quantize
from jax_gpumem._errors import Obstacle
from jax_gpumem._options import Implementation
from jax_gpumem._rules import lowering
from jax_gpumem._rules.choice import Choice
from jax_gpumem._rules.fp8.scaled import refuse_derivative
from jax_gpumem._rules.memory_order import memory_order
from jax_gpumem._rules.movement_choice import (
    Plan,
    check_while_tracing,
    choose_movement,
    without_a_kernel,
)
from jax_gpumem._rules.movement_verdicts import Verdict
from jax_gpumem._rules.request import Request
from jax_gpumem._scaling import Block, quantized

# It gives the values and the scales. Parameters: `block`, `dtype` and `request`.
quantize_p = Primitive("gpumem_quantize")
quantize_p.multiple_results = True

# Below this, the launch takes most of the time, and there is nothing to gain for a compilation.
_MIN_BYTES = 2**20


def _plan(
    x: ShapedArray, transposed: bool, implementation: Implementation, block: Block, dtype: np.dtype
) -> Plan:
    if implementation == "pallas":
        raise Obstacle("there is no Pallas kernel for fp8")
    if x.size == 0:
        return without_a_kernel(functools.partial(quantized, block=block, dtype=dtype))
    function = cuda_quantize.plan(x, block, dtype, transposed)
    if x.size * x.dtype.itemsize < _MIN_BYTES:
        return Plan(function, Verdict(False, "there is nothing to gain on arrays this small"))
    if block == x.shape[-2:] and block.rows > 1:
        remark = "XLA first finds the largest element"
        return Plan(function, Verdict(False, "one scale for a matrix takes two passes"), remark)
    return Plan(function, Verdict(True, "it reads the input once"))


@quantize_p.def_abstract_eval
def _abstract_eval(x: ShapedArray, *, request: Request, **params: Any) -> Any:
    check_while_tracing(request, [x], functools.partial(_plan, x, False, **params))
    return jax.make_jaxpr(functools.partial(quantized, **params))(x).out_avals


def _choose(site: lowering.Site) -> Choice:
    (x,), axes = site.operands, tuple(range(site.operands[0].ndim))
    transposed = memory_order(site.values[0], axes) == (*axes[:-2], axes[-1], axes[-2])
    xla = functools.partial(quantized, **site.params)
    return choose_movement(site, xla, functools.partial(_plan, x, transposed, **site.params))


def _batch(_: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
    (x,), (axis,) = operands, axes
    if axis is None:
        return quantize_p.bind(x, **params), [None, None]
    return quantize_p.bind(jnp.moveaxis(x, axis, 0), **params), [0, 0]


ad.primitive_jvps[quantize_p] = refuse_derivative
batching.fancy_primitive_batchers[quantize_p] = _batch
lowering.register(quantize_p, _choose)

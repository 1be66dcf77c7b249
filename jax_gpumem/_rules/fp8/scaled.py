"""The product of scaled fp8 matrices: what the primitive means, and its transformations."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_gpumem._errors import UnsupportedError
from jax_gpumem._ragged import Form
from jax_gpumem._rules.ragged.primitive import xla_ragged_dot
from jax_gpumem._rules.ragged.transforms import in_a_loop
from jax_gpumem._rules.request import Request
from jax_gpumem._scaling import Block, spread

# Operands: `lhs` [..., M, K] and `rhs` [..., N, K], each with all the batch axes or none; int32
# sizes, if the rows of `lhs` are in groups, which `rhs` [G, N, K] counts; and the scales that there
# are, with their operands' batch axes. Parameters: `scaling`, `preferred_element_type`, `request`.
scaled_p = Primitive("gpumem_scaled_dot")


class Scaling(NamedTuple):
    """An operand with no block has no scales here, because an epilogue applies them."""

    lhs: Block | None
    rhs: Block | None
    grouped: bool

    @property
    def extra_operands(self) -> int:
        return self.grouped + (self.lhs is not None) + (self.rhs is not None)

    def scales[T](self, operands: Sequence[T]) -> list[T | None]:
        """Those of each side, among the primitive's operands."""
        rest = iter(operands[2 + self.grouped :])
        return [block and next(rest) for block in (self.lhs, self.rhs)]


def xla_scaled_dot(
    *operands: jax.Array, scaling: Scaling, preferred_element_type: np.dtype
) -> jax.Array:
    # bfloat16 holds all fp8 values. XLA would multiply those as fp8, with short sums by default.
    is_plain = scaling.lhs is None and scaling.rhs is None
    lhs, rhs = (x.astype(jnp.bfloat16 if is_plain else jnp.float32) for x in operands[:2])
    lhs, rhs = (
        x if scales is None or block is None else x * spread(scales, block, x.shape)
        for x, scales, block in zip((lhs, rhs), scaling.scales(operands), scaling[:2], strict=True)
    )
    precision = lax.Precision.HIGHEST if is_plain else lax.Precision.DEFAULT
    numerics: dict[str, Any] = {"precision": precision, "preferred_element_type": jnp.float32}
    if scaling.grouped:
        numerics |= {"form": Form.ROWS_BY_TRANSPOSE, "indexed": None, "segments": None}
        sums = xla_ragged_dot(lhs, rhs, operands[2], **numerics)
    else:
        sums = jnp.matmul(lhs, rhs.mT, **numerics)
    return sums.astype(preferred_element_type)


@scaled_p.def_abstract_eval
def _abstract_eval(*operands: ShapedArray, request: Request, **params: Any) -> Any:
    return jax.make_jaxpr(functools.partial(xla_scaled_dot, **params))(*operands).out_avals[0]


def refuse_derivative(*_: Any, request: Request, **__: Any) -> NoReturn:
    """A tangent of fp8 values would be fp8 too, and mostly round to zero."""
    raise UnsupportedError(
        f"{request.op} has no derivative by fp8 values or their block scales. Train through"
        " fp8_dot_general, or wrap its inputs in jax.lax.stop_gradient."
    )


def with_mapped_axis_first(
    size: int, operands: Sequence[jax.Array], axes: Sequence[int | None], scaling: Scaling
) -> list[jax.Array]:
    """The operands of a product with one more batch axis. It has no groups."""
    ranks = [x.ndim - (axis is not None) for x, axis in zip(operands, axes, strict=True)]
    widest = ranks.index(max(ranks))
    batch = [x for i, x in enumerate(operands[widest].shape) if i != axes[widest]][:-2]
    results = list(operands)
    for side, scales in enumerate(scaling.scales(range(len(operands)))):
        places = [side] if scales is None else [side, scales]
        # Where only an epilogue's operand is mapped, `lhs` gives the product its axis.
        is_needed = side == 0 and all(axis is None for axis in axes)
        if ranks[side] == 2 and all(axes[i] is None for i in places) and not is_needed:
            continue
        for i in places:
            x = batching.bdim_at_front(operands[i], axes[i], size)
            x = jnp.expand_dims(x, range(1, 1 + len(batch) + 2 - ranks[i]))
            results[i] = jnp.broadcast_to(x, (size, *batch, *x.shape[-2:]))
    return results


def _batch(
    axis_data: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int | None]:
    product = functools.partial(scaled_p.bind, **params)
    if all(axis is None for axis in axes):
        return product(*operands), None
    if params["scaling"].grouped:
        return in_a_loop(product, operands, axes), 0
    return product(*with_mapped_axis_first(axis_data.size, operands, axes, params["scaling"])), 0


ad.primitive_jvps[scaled_p] = refuse_derivative
batching.fancy_primitive_batchers[scaled_p] = _batch

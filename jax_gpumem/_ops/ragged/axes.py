"""How a ragged product splits between devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from jax_gpumem._core.contraction import Side
from jax_gpumem._core.partition.factors import Factors, Labels, in_order
from jax_gpumem._core.partition.shard import Shard
from jax_gpumem._core.request import Request
from jax_gpumem._ops.ragged.forms import Form, group_bounds
from jax_gpumem._ops.ragged.primitive import ragged_p, split_routing

Bind = Callable[..., Any]


def ragged_axes(*types: ShapedArray, form: Form, indexed: Side | None, **params: Any) -> Factors:
    # Any device may want any row of an indexed array.
    lhs, rhs, out = ([None if x == "t" else x for x in side] for side in form.letters(indexed))
    matrices = len(split_routing(types, indexed)[0])
    labels: list[Labels] = [lhs, rhs] * (matrices // 2)
    labels += [[None]] if indexed is None else [[None], ["r"]]
    params |= {"form": form, "indexed": indexed}

    def local(
        shard: Shard, request: Request, *operands: jax.Array, bind: Bind = ragged_p.bind
    ) -> Any:
        product = functools.partial(bind, request=request, **params)
        return in_groups(product, shard, operands, labels, out, sizes_at=matrices)

    return Factors(in_order(*labels), [out], local, granules={"g": 1}, whole_in_xla=("r", "g"))


def in_groups(
    product: Bind,
    shard: Shard,
    operands: Sequence[jax.Array],
    labels: Sequence[Labels],
    out: Labels,
    sizes_at: int,
) -> Any:
    """Every device has all the group sizes, and cuts them to its own rows and groups."""
    if not shard.is_split("r") and not shard.is_split("g"):
        return shard.total(product(*operands))
    bounds = group_bounds(operands[sizes_at], shard.layout.sizes["r"])
    bounds = jnp.clip(bounds - shard.start("r"), 0, shard.size("r"))
    if shard.is_split("g"):
        bounds = lax.dynamic_slice_in_dim(bounds, shard.start("g"), shard.size("g") + 1)

    def rolled(array: jax.Array, own: Labels, sign: int) -> jax.Array:
        """The kernel's first group starts at the first row."""
        moves = shard.is_split("g") and "r" in own
        return jnp.roll(array, sign * bounds[0], own.index("r")) if moves else array

    operands = [rolled(*x, -1) for x in zip(operands, labels, strict=True)]
    part = product(*operands[:sizes_at], jnp.diff(bounds), *operands[sizes_at + 1 :])
    return shard.total(rolled(part, out, 1))

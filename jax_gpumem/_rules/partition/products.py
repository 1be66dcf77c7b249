"""The factors of dense, ragged and fp8 products, and of convolutions.

A product's `local` takes the keyword `bind`, through which a fused product adds its epilogue.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from jax_gpumem._contraction import Contraction
from jax_gpumem._convolution import Convolution, operand_sides
from jax_gpumem._ragged import Form, Side, group_bounds
from jax_gpumem._rules.conv.primitive import conv_p
from jax_gpumem._rules.dot import dot_p
from jax_gpumem._rules.fp8.scaled import Scaling, scaled_p
from jax_gpumem._rules.partition.blocks import granules_of, labels_of_scales
from jax_gpumem._rules.partition.factors import Factors, Labels, describes, in_order
from jax_gpumem._rules.partition.shard import Shard
from jax_gpumem._rules.ragged.primitive import ragged_p, split_routing
from jax_gpumem._rules.request import Request
from jax_gpumem._scaling import Block

Bind = Callable[..., Any]


@describes(dot_p)
def _dot(*_: ShapedArray, contraction: Contraction, **params: Any) -> Factors:
    params |= {"contraction": contraction, "out_sharding": None}

    def local(shard: Shard, request: Request, *operands: jax.Array, bind: Bind = dot_p.bind) -> Any:
        return shard.total(bind(*operands, request=request, **params))

    operands = in_order(contraction.lhs, contraction.rhs)
    return Factors(operands, [contraction.out], local, has_a_match_in_xla=True)


@describes(ragged_p)
def _ragged(*types: ShapedArray, form: Form, indexed: Side | None, **params: Any) -> Factors:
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
        return _in_groups(product, shard, operands, labels, out, sizes_at=matrices)

    return Factors(in_order(*labels), [out], local, granules={"g": 1}, whole_in_xla=("r", "g"))


@describes(scaled_p)
def _scaled(*types: ShapedArray, scaling: Scaling, **params: Any) -> Factors:
    lhs: Labels = [*range(-types[0].ndim, -2), "r", "k"]
    rhs: Labels = [*range(-types[1].ndim, -2), "n", "k"]
    out: Labels = [*max(lhs, rhs, key=len)[:-2], "r", "n"]
    if scaling.grouped:
        # A device with some of the groups moves their rows to the front, which would break blocks.
        moves = scaling.lhs is None or scaling.lhs.rows in (1, types[0].shape[0])
        rhs, out = ["g" if moves else None, "n", "k"], ["r", "n"]
    labels, granules = [lhs, rhs, *[[None]] * scaling.grouped], []
    for values, block, scales in zip((lhs, rhs), scaling, scaling.scales(types), strict=False):
        if isinstance(block, Block) and scales is not None:
            labels.append(labels_of_scales(values, scales.shape))
            granules.append((labels[-1], block))

    def local(
        shard: Shard, request: Request, *operands: jax.Array, bind: Bind = scaled_p.bind
    ) -> Any:
        blocks = (
            block and Block.within(x.shape, *block)
            for x, block in zip(operands, (scaling.lhs, scaling.rhs), strict=False)
        )
        own = Scaling(next(blocks), next(blocks), scaling.grouped)
        product = functools.partial(bind, request=request, scaling=own, **params)
        if scaling.grouped:
            return _in_groups(product, shard, operands, labels, out, sizes_at=2)
        return shard.total(product(*operands))

    return Factors(in_order(*labels), [out], local, granules_of([*lhs, *rhs], granules))


def _in_groups(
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


@describes(conv_p)
def _conv(
    *_: ShapedArray, convolution: Convolution, result: Side, shape: tuple[int, ...], **params: Any
) -> Factors:
    """The spatial axes stay whole, since windows cross the edges of shards."""
    batch = "n" if convolution.batch_group_count == 1 else None
    inputs, outputs = "io" if batch and convolution.feature_group_count == 1 else (None, None)
    sides = []
    pairs = (batch, inputs), (outputs, inputs), (batch, outputs)
    for spec, pair in zip(convolution.dimension_numbers, pairs, strict=True):
        sides.append([*map(dict(zip(spec, pair, strict=False)).get, range(len(shape)))])
    params |= {"convolution": convolution, "result": result, "out_sharding": None}

    def local(shard: Shard, request: Request, *operands: jax.Array) -> jax.Array:
        axes = zip(sides[result], shape, strict=True)
        own = tuple(size if label is None else shard.size(label) for label, size in axes)
        return shard.total(conv_p.bind(*operands, shape=own, request=request, **params))

    operands = in_order(*(sides[x] for x in operand_sides(result)))
    return Factors(operands, [sides[result]], local, has_a_match_in_xla=True)

"""Gives a match's arrays the axes that our product takes, and says whether that gains."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.typing import DTypeLike

from jax_gpumem._card import Card
from jax_gpumem._core import gate
from jax_gpumem._core.kernel_op import Task
from jax_gpumem._core.op import Site
from jax_gpumem._core.request import Request
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import against_xla, cost
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._ops.fp8 import api
from jax_gpumem._ops.fp8.op import SCALED
from jax_gpumem._ops.fp8.primitive import Scaling
from jax_gpumem._ops.fp8.rewrite.matching import Match, Side
from jax_gpumem._ops.fp8.scaling import BLOCK, Block
from jax_gpumem._ops.ragged.forms import as_int32
from jax_gpumem._ops.ragged.op import RAGGED
from jax_gpumem._rewriting.indices import (
    Axis,
    Digit,
    Element,
    Index,
    digits_of,
    merged,
    rearranged,
    reshaped,
    size_of,
    split_like,
)

# On an H100, a product with block scales ran this many times as fast as one in bfloat16.
_GAIN_OVER_16_BITS = 1.6


class Binding:
    def __init__(self, match: Match, request: Request) -> None:
        self._match, self._request = match, request
        scales = (x.scale.element.value for x in match.sides if x.scale)
        self.values = [*(x.values.value for x in match.sides), *match.sizes, *scales]
        """The program's, which `multiply` takes."""
        lhs, rhs = match.sides
        self._result = *filter(None, [lhs.batch]), lhs.rows, rhs.rows

    def multiply(self, *arrays: jax.Array) -> jax.Array:
        match, given = self._match, dict(zip(self.values, arrays, strict=True))

        def arranged(element: Element, axes: Index) -> jax.Array:
            return rearranged(jnp.asarray(given[element.value]), element.at, axes)

        def operand(name: str, side: Side) -> api.Operand:
            block, axes = self._blocks(side)
            scales = jnp.float32(1)
            if side.scale:
                scales = arranged(side.scale.element, axes).astype(jnp.float32)
                scales = 1 / scales if side.scale.divides else scales
            values = arranged(side.values, self._axes(side))
            return api.Operand(self._request.op, name, values, scales, block)

        sides = operand("lhs", match.sides[0]), operand("rhs", match.sides[1])
        sizes = [as_int32(jnp.asarray(given[x])) for x in match.sizes]
        product = api.multiply(self._request, sides, sizes, None, match.result.value.aval.dtype)
        return rearranged(product, self._result, match.result.at)

    def check(self, card: Card) -> None:
        """Raises an `Obstacle` if the kernel cannot run, or if it is not named and may not gain."""
        site, implementation = self._site(), self._request.implementation or "cuda"
        SCALED.admit(site, card)
        if self._request.implementation is None:
            gate.check_measured(SCALED, card)
            if any(x.scale and x.scale.divides for x in self._match.sides):
                raise Obstacle("it divides by a scale, whose reciprocal might not fit in float32")
        problem = SCALED.problem(site, implementation)
        assert problem is not None
        task = Task(site, implementation, problem, card)
        config, copying = SCALED.kernel(task, None).config, self._with_transpositions(problem)
        if self._request.implementation:
            return
        if self._match.sizes:
            # To widen the weights moves more bytes than to transpose them.
            counted = problem if self._match.is_widened else copying
            RAGGED.why_default(task._replace(problem=counted), config, fused=False)
            return
        # XLA multiplies these in 16 bits. It writes out requantised operands even for one scale.
        if self._match.has_fine_scales or self._match.is_requantized:
            (ours,) = cost.predicted(problem, cost.Table([config], card), card)
            theirs = against_xla.perfect_time(problem, card, _GAIN_OVER_16_BITS)
            against_xla.check_worth_compiling(theirs)
            if ours + against_xla.copying_time(copying, card) <= theirs:
                return
        # Beside XLA's own fp8 products, ours made it transpose the weights by a slower kernel.
        varies = any(x.scale and x.scale.element.digits for x in self._match.sides)
        if not (self._match.is_widened or varies):
            raise Obstacle("XLA's own fp8 product is as fast, with one scale for each operand")
        # XLA fuses the scales too, so they count for nothing.
        against_xla.why_it_keeps_up(copying, config, card, fused=False, plain_dtype=None)

    def _axes(self, side: Side) -> Index:
        # A ragged product's weights keep the axis of their groups, even if there is only one.
        is_batched = side.batch or (self._match.sizes and side is self._match.sides[1])
        return *[side.batch] * bool(is_batched), side.rows, self._match.depth

    def _blocks(self, side: Side) -> tuple[Block, Index]:
        """The block that shares a scale, and the axes that count the blocks."""
        *batch, rows, depth = self._axes(side)
        varying = side.scale.element.digits if side.scale else ()
        (down, height), (across, width) = _cut(rows, varying), _cut(depth, varying)
        return Block(height, width), (*batch, down, across)

    def _site(self) -> Site:
        def array(axes: Index, dtype: DTypeLike) -> ShapedArray:
            return ShapedArray(tuple(map(size_of, axes)), jnp.dtype(dtype))

        match = self._match
        blocks, counts = zip(*map(self._blocks, match.sides), strict=True)
        is_early = bool(match.sizes) or any(x[-1] for x in counts)
        operands = [
            *(array(self._axes(x), x.values.value.aval.dtype) for x in match.sides),
            *(x.aval for x in match.sizes),
            *(array(x, jnp.float32) for x in counts * is_early),
        ]
        result = array(self._result, match.result.value.aval.dtype)
        params = {"scaling": Scaling(blocks * is_early, grouped=bool(match.sizes))}
        return Site(SCALED, self._request, operands, [result], params, [None] * len(operands))

    def _with_transpositions(self, problem: Arrangement) -> Arrangement:
        match = self._match
        arrays = *((x.values, self._axes(x)) for x in match.sides), (match.result, self._result)
        a, b, c = (
            dataclasses.replace(stack, transposed=merged(x.digits) != merged(digits_of(axes)))
            for stack, (x, axes) in zip((problem.a, problem.b, problem.c), arrays, strict=True)
        )
        return dataclasses.replace(problem, a=a, b=b, c=c)


def _cut(axis: Axis, varying: Sequence[Digit]) -> tuple[Axis, int]:
    """The digits that count an axis's blocks, and the size of a block."""
    from_last = reversed(split_like(axis, varying))
    size = size_of(itertools.takewhile(lambda x: not any(map(x.overlaps, varying)), from_last))
    if size == size_of(axis):
        return (), size
    size = math.gcd(size, BLOCK)
    if (parts := reshaped(axis, (size_of(axis) // size, size))) is None:
        raise Obstacle("a block of scales spans several axes")
    return parts[0], size

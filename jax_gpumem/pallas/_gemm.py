"""The Pallas GEMM, plain or with an epilogue, for Hopper and Blackwell."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_gpumem._card import MAX_SHARED_BYTES, Card
from jax_gpumem._epilogue.expression import PRODUCT, Expression, Node
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import budget, menu, planner
from jax_gpumem._gemm.arrangement import Arrangement, Stack
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.fusion import Fusion
from jax_gpumem.pallas import _evaluate, _tiling
from jax_gpumem.pallas._operands import Operands, Reader
from jax_gpumem.pallas._pipeline import Consumer, Pipeline, Producer, load_AB, main_loop
from jax_gpumem.pallas._scheduler import TileScheduler
from jax_gpumem.pallas._shared_memory import Chunk, Ref, atom_width, rows_of_chunks, store_chunk
from jax_gpumem.pallas._target import apply_options
from jax_gpumem.pallas._tiling import Tile, Tiling

_PLAIN = Fusion(Expression((Node(PRODUCT, np.dtype(np.float32), numbers=(0,)),), (0,), 1), ())
_MIN_STAGES = 2


def plan(
    problem: Arrangement,
    config: GemmConfig | None,
    card: Card,
    interpret: bool,
    fusion: Fusion | None = None,
) -> GemmConfig:
    """Completes `config`, or picks one. Raises an `Obstacle` if the kernel cannot run."""
    if max(problem.k.size, *problem.c.shape) > _tiling.MAX_SIZE:
        raise Obstacle(f"a dimension is above {_tiling.MAX_SIZE}")
    fusion = fusion or _PLAIN
    _evaluate.check(fusion.expression)
    for candidate in [config] if config else _defaults(problem, card, interpret):
        fitted = _tiling.fitted(candidate, problem.a.dtype, card, interpret)
        tiling = Tiling(card, fitted, problem.a.dtype, problem.k.size, False, False)
        needed = _operands(problem, fusion, tiling).shared_bytes
        # Stages give way, so that a config which suits a product suits its fused forms too.
        for stages in range(tiling.stages, _MIN_STAGES - 1, -1):
            fitted = dataclasses.replace(fitted, stages=stages)
            if budget.reserved_shared_bytes(fitted, card) + needed <= MAX_SHARED_BYTES:
                return fitted
    raise Obstacle(
        f"the epilogue's whole-matrix operands need {needed} bytes of shared memory, which leaves"
        f" too little for {fitted}"
    )


def _defaults(problem: Arrangement, card: Card, interpret: bool) -> list[GemmConfig]:
    """The best, and then one that leaves the most shared memory to an epilogue's operands."""
    if card.has_tmem:
        return [_tiling.default_config(card, interpret), menu.tiling(budget.TMEM_LANES, 64)]
    return [planner.choose_for_pallas(problem, card), menu.tiling(budget.WGMMA_ROWS, 128)]


def _operands(problem: Arrangement, fusion: Fusion, tiling: Tiling) -> Operands:
    chunk_shape = tiling.mma_rows, atom_width(problem.c.dtype)
    return Operands(problem, fusion.operands, tiling.consumers, chunk_shape)


# Jitted so that a program with many products of one shape traces and lowers the kernel once.
@functools.partial(jax.jit, static_argnums=(0, 1))
def gemm(problem: Arrangement, config: GemmConfig, a: jax.Array, b: jax.Array) -> jax.Array:
    return _launch(problem, config, _PLAIN, a, b)[0]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def fused_gemm(
    problem: Arrangement, config: GemmConfig, fusion: Fusion, *arrays: jax.Array
) -> list[jax.Array]:
    """Takes `a`, `b` and the operands, and gives an array like `c` for each result."""
    return _launch(problem, config, fusion, *arrays)


def _launch(
    problem: Arrangement, config: GemmConfig, fusion: Fusion, *arrays: jax.Array
) -> list[jax.Array]:
    assert fusion.expression.products == 1
    pipeline = Pipeline(
        problem.a.dtype,
        min(stack.shape[stack.runs.index(problem.k)] for stack in (problem.a, problem.b)),
        config,
        transpose_a=not problem.is_k_major(problem.a),
        transpose_b=problem.is_k_major(problem.b),
    )
    batch = problem.batch[::-1]
    scheduler = TileScheduler(pipeline, problem.m.size, problem.n.size, [x.size for x in batch])
    operands = _operands(problem, fusion, pipeline._tiling)

    def matrix(ref: Ref, stack: Stack, tile: Tile) -> Ref:
        index = dict(zip(batch, tile.batch, strict=True))
        return ref.at[tuple(index.get(run, slice(None)) for run in stack.runs)]

    def gpumem_pallas_gemm(a: Ref, b: Ref, *refs: Any) -> None:
        *buffers, scratch, staging, operand_scratch = refs
        sources, results = buffers[: len(fusion.operands)], buffers[len(fusion.operands) :]

        def produce(producer: Producer) -> None:
            @scheduler.for_each_tile
            def _(tile: Tile) -> None:
                load_AB(producer, matrix(a, problem.a, tile), matrix(b, problem.b, tile), tile)

        def consume(consumer: Consumer) -> None:
            @scheduler.for_each_tile
            def _(tile: Tile) -> None:
                outs = [matrix(c, problem.c, tile) for c in results]
                reader = operands.reader(sources, operand_scratch, consumer.index, tile.batch)
                _finish_tile(consumer, tile, fusion.expression, reader, outs, staging)

        pipeline.run(scratch, produce, consume)

    result = jax.ShapeDtypeStruct(problem.c.shape, problem.c.dtype)
    kernel = plgpu.kernel(
        gpumem_pallas_gemm,
        out_type=[result] * len(fusion.expression.results),
        scratch_types=[pipeline.scratch, pipeline.staging(result.dtype), operands.scratch],
        **scheduler.mesh,
    )
    a, b, *others = arrays
    return list(apply_options(kernel)(_rounded(a), _rounded(b), *operands.prepared(others)))


def _finish_tile(
    consumer: Consumer,
    tile: Tile,
    expression: Expression,
    reader: Reader,
    outs: Sequence[Ref],
    staging: Ref,
) -> None:
    """Multiplies, and stores each result. Operands load behind the main loop or the last chunk."""
    tiling, shape = consumer._roles.tiling, outs[0].shape
    row, staging = tile.m + consumer.first_row, staging.at[consumer.index]
    rows = rows_of_chunks((tiling.consumer_rows, tiling.config.tile_n), row, tile.n, staging)

    def store(chunk: Chunk, following: Chunk | None) -> None:
        operands = reader.read(chunk)
        if following is not None:
            reader.fetch(following, shape)
        values = _evaluate.evaluate(expression, chunk.of(accumulator), operands)
        for i, (out, value) in enumerate(zip(outs, values, strict=True)):
            store_chunk(out, value, chunk, staging, chunk.turn * len(outs) + i)

    reader.fetch(rows[0][0], shape)
    with main_loop(consumer, tile) as accumulator:
        for chunks in rows:
            if chunks is not rows[0]:
                reader.fetch(chunks[0], shape)
            for chunk, following in itertools.zip_longest(chunks, chunks[1:]):
                pl.when(chunk.is_inside(shape))(functools.partial(store, chunk, following))


def _rounded(x: jax.Array) -> jax.Array:
    """The tensor cores would truncate to TF32, and Mosaic's tensor maps cannot round."""
    return lax.reduce_precision(x, 8, 10) if x.dtype == jnp.float32 else x

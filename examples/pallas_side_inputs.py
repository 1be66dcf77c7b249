"""A product whose epilogue reads two more arrays: a scale for each column, and a residual."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import jax_gpumem as gm
from jax_gpumem import pallas as gmp

TILE = 128


@jax.jit
def scaled_residual(x: jax.Array, w: jax.Array, scale: jax.Array, residual: jax.Array) -> jax.Array:
    """`(x @ w) * scale + residual`."""
    (m, k), n = x.shape, w.shape[1]
    pipeline = gmp.Pipeline(x.dtype, k, gm.GemmConfig(tile_m=TILE, tile_n=TILE, cluster_m=1))
    scheduler = gmp.TileScheduler(pipeline, m, n)
    # Unlike TMA, a load does not stop at an array's edge, so these two are padded to whole tiles.
    scale = jnp.pad(scale, (0, -n % TILE))
    residual = jnp.pad(residual, ((0, -m % TILE), (0, -n % TILE)))

    def body(*refs: jax.Ref) -> None:
        x, w, scale, residual, out, scratch, staging = refs

        def produce(producer: gmp.Producer) -> None:
            scheduler.for_each_tile(lambda tile: gmp.load_AB(producer, x, w, tile))

        def consume(consumer: gmp.Consumer) -> None:
            @scheduler.for_each_tile
            def _(tile: gmp.Tile) -> None:
                row = tile.m + consumer.first_row
                rows, columns = pl.ds(row, pipeline.consumer_rows), pl.ds(tile.n, TILE)
                with gmp.main_loop(consumer, tile) as accumulator:
                    product = accumulator[...]
                factors = plgpu.load(scale.at[columns], optimized=False)
                added = plgpu.load(residual.at[rows, columns], optimized=False)
                value = product * lax.broadcast_in_dim(factors, product.shape, [1]) + added
                gmp.store_tile(out, value, row, tile.n, staging.at[consumer.index])

        pipeline.run(scratch, produce, consume)

    kernel = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((m, n), x.dtype),
        scratch_types=[pipeline.scratch, pipeline.staging(x.dtype)],
        **scheduler.mesh,
    )
    return gmp.apply_options(kernel)(x, w, scale, residual)


if __name__ == "__main__":
    # Small integers, whose products sum exactly in any order.
    draw = np.random.default_rng(0).integers
    x, w = (draw(-3, 4, shape).astype(jnp.bfloat16) for shape in ((72, 64), (64, 192)))
    scale, residual = (draw(-3, 4, shape).astype(np.float32) for shape in (192, (72, 192)))
    on_hopper = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
    with gm.options(interpret=not on_hopper):
        result = scaled_residual(x, w, scale, residual)
    expected = jnp.matmul(x, w, preferred_element_type=jnp.float32) * scale + residual
    np.testing.assert_array_equal(result, expected.astype(x.dtype))
    print("The result agrees with jax.numpy.")

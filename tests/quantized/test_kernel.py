"""The kernel's values: in the simulator, and on a card where there is one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from tests.helpers import BF16, F16, F32, assert_same, into_poison, needs_cuda_tools
from tests.quantized import reference
from tests.quantized.reference import E2M1, E4M3, E8M0, FORMATS, S4, S8, U4, U8, codes, normal

pytestmark = needs_cuda_tools
slow = pytest.mark.slow


def config(rows, columns, **fields):
    return gm.GemmConfig(tile_m=rows, tile_n=columns, cluster_m=1, **fields)


def multiply(x, values, scales, zeros=None, *, sizes=None, transposed=False, **keywords):
    def product(x, stored, scales, zeros, sizes):
        op = gm.quantized_matmul if sizes is None else gm.quantized_ragged_dot
        routing = () if sizes is None else (sizes,)
        return op(x, stored.mT if transposed else stored, scales, *routing, zeros, **keywords)

    return into_poison(product, x, values.mT.copy() if transposed else values, scales, zeros, sizes)


# The two main loops differ in where they apply a scale.
FEW_ROWS, MANY_ROWS = config(8, 128), config(32, 128)
each_loop = pytest.mark.parametrize(
    "loop", [pytest.param(FEW_ROWS, id="mma.sync"), pytest.param(MANY_ROWS, id="wgmma", marks=slow)]
)


def weights_of(dtype, values, scales, zeros=None, *, loop):
    """As the kernel makes them. Only the first row is read, since 0 * NaN would spoil any other."""
    rows = np.zeros((64, values.size), values.dtype)
    rows[0] = values
    strips = (x if x is None else np.stack([x, np.ones_like(x)]) for x in (scales, zeros))
    x = np.eye(1, 64, dtype=dtype)
    return multiply(x, rows, *strips, preferred_element_type=F32, config=loop)[0]


def named(*parts):
    return "-".join(jnp.dtype(x).name for x in parts)


@pytest.mark.parametrize(
    ("narrow", "dtype"),
    [
        pytest.param(x, y, id=named(x, y), marks=[slow] * (y == F16 and x != E2M1))
        for x in FORMATS
        for y in (BF16, F16)
    ],
)
@each_loop
def test_every_value_is_exact(place, narrow, dtype, loop):
    """Each is tried beside every other in its byte, and NaN stays NaN."""
    values = reference.every_value(narrow)
    values = np.stack(np.meshgrid(values, values), -1).ravel() if values.size == 16 else values
    found = weights_of(dtype, values, np.ones(values.size, dtype), loop=loop)
    assert_same(found, values.astype(F32))


@pytest.mark.parametrize(
    ("narrow", "dtype"),
    [
        (E8M0, BF16),
        *(pytest.param(*x, marks=slow) for x in ((E8M0, F16), (E4M3, BF16), (E4M3, F16))),
    ],
    ids=named,
)
@each_loop
def test_every_scale_byte(place, narrow, dtype, loop):
    scales = reference.every_value(narrow)
    values = np.resize(np.array([1, -0.5], E2M1), scales.size)
    with np.errstate(over="ignore"):
        exact = values.astype(np.float64) * scales.astype(np.float64)
        expected = exact.astype(F32 if loop is FEW_ROWS else dtype)
    found = np.array(weights_of(dtype, values, scales, loop=loop))
    # A weight that is infinite or NaN spoils its group's zeros too. The sums flush subnormals.
    is_normal = np.isfinite(expected) & (abs(expected.astype(F32)) >= np.finfo(F32).tiny)
    assert_same(found[is_normal], expected[is_normal].astype(F32))
    assert not np.isfinite(found[~np.isfinite(expected)]).any()
    assert (abs(found[np.isfinite(expected) & ~is_normal]) < np.finfo(F32).tiny).all()


@pytest.mark.parametrize("dtype", [BF16, pytest.param(F16, marks=slow)], ids=named)
@each_loop
def test_a_float32_scale_is_not_rounded_first(place, dtype, loop):
    """In float16 these would be subnormal, and lose most of their bits."""
    values, scales = codes((256,), S8), reference.scales((256,), F32) / 2**14
    exact = values.astype(np.float64) * scales
    error = abs(np.asarray(weights_of(dtype, values, scales, loop=loop)) - exact)
    assert (error <= 1.02 * np.spacing(abs(exact).astype(dtype)).astype(F32) / 2).all()


@pytest.mark.parametrize(
    ("narrow", "zero", "dtype"),
    [(U4, S4, BF16), *(pytest.param(*x, marks=slow) for x in ((S8, S8, BF16), (U8, F32, F16)))],
    ids=named,
)
@each_loop
def test_a_zero_point_never_wraps_and_is_not_rounded(place, narrow, zero, dtype, loop):
    values = codes((256,), narrow)
    zeros = values.astype(F32) - 2**-8 if zero == F32 else codes((256,), zero, 1)
    found = weights_of(dtype, values, np.ones(256, dtype), zeros, loop=loop)
    assert_same(found, values.astype(F32) - zeros.astype(F32))


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    "narrow", [S4, *(pytest.param(x, marks=slow) for x in (S8, E2M1, E4M3))], ids=named
)
@each_loop
def test_small_scales_keep_large_sums_finite(place, groups, narrow, loop):
    x, values = np.full((1, 256), 2.0**124, BF16), np.full((256, 32), 4, narrow)
    row = np.resize([1.5 * 2.0**-20, -(2.0**-7), 1.25 * 2.0**-120, 0], (1, 32))
    arrays, expected = (x, values, row.repeat(groups, 0).astype(BF16)), row * 2.0**134
    assert_same(multiply(*arrays, config=loop), expected.astype(BF16))
    assert_same(gm.quantized_matmul(*arrays, implementation="xla"), expected.astype(BF16))


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("narrow", [S4, pytest.param(E2M1, marks=slow)], ids=named)
@each_loop
def test_large_scales_keep_small_sums_exact(place, groups, narrow, loop):
    x, values = np.full((1, 256), 1.5 * 2.0**-124, BF16), np.full((256, 32), 3, narrow)
    row = np.resize([1.5 * 2.0**20, -1, 1.25 * 2.0**120, 0], (1, 32))
    arrays, expected = (x, values, row.repeat(groups, 0).astype(BF16)), row * 4.5 * 2.0**-116
    assert_same(multiply(*arrays, config=loop), expected.astype(BF16))


# M, N and K; the values; the scales and their group; the zero points; and other arguments.
CASES = {
    "a ring that wraps": (
        (3, 288, 1280),
        S4,
        (BF16, 128),
        None,
        {"config": config(8, 256, stages=2)},
    ),
    "K split within a group": (
        *((9, 40, 1024), U4, (F32, 512), U4),
        {"config": config(16, 128, cluster_k=3), "transposed": True},
    ),
    "one scale, odd sizes": ((5, 131, 77), S8, (F32, 77), None, {}),
    "K of 2880": ((1, 32, 2880), E2M1, (E8M0, 32), None, {"transposed": True}),
    "rows that end within a byte": ((2, 33, 192), S4, (BF16, 96), S8, {}),
    "odd K, stored transposed": ((2, 16, 131), S4, (BF16, 131), BF16, {"transposed": True}),
    "a group for each step": ((11, 136, 208), U4, (F16, 16), U4, {"config": config(16, 256)}),
    "one scale, many rows": ((33, 72, 264), S8, (BF16, 264), None, {}),
    "two tall tiles": ((70, 272, 160), E4M3, (E4M3, 16), None, {"config": config(64, 256)}),
    "the tallest tile": ((130, 136, 384), S4, (BF16, 64), U4, {"config": config(128, 128)}),
    "wide, transposed": (
        *((20, 264, 272), U8, (F16, 16), U8),
        {"config": config(32, 256, cluster_k=2), "transposed": True},
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[slow] * (i > 2)) for i, x in enumerate(CASES)]
)
def test_the_dequantised_product_to_rounding(place, case):
    (m, n, k), narrow, (scale, group), zero, keywords = CASES[case]
    x, values = normal((m, k), BF16), codes((k, n), narrow)
    scales, zeros = reference.scales((k // group, n), scale), None
    if zero is not None:
        zeros = normal(scales.shape, zero) if zero == BF16 else codes(scales.shape, zero, 1)
    found = multiply(x, values, scales, zeros, **keywords)
    reference.assert_rounded(found, x, reference.dequantized(values, scales, zeros))


def test_a_float16_sum_is_scaled_before_it_is_narrowed(place):
    x, values = np.full((1, 256), 100, F16), np.full((256, 16), 100, S8)
    assert_same(multiply(x, values, np.float32(2**-12)), np.full((1, 16), 625, F16))


@pytest.mark.parametrize(
    "sizes",
    [[3, 0, 17], [0, 0, 0], [-4, 2**31 - 1, 2**31 - 1]],
    ids=["rows left over", "no rows", "hostile"],
)
def test_groups_of_rows(place, sizes):
    x, values = normal((23, 256), BF16), codes((3, 256, 160), S4)
    scales, sizes = reference.scales((3, 4, 160), BF16), np.int32(sizes)
    weights = reference.dequantized(values, scales)
    scales[sizes <= 0] = np.nan
    found = multiply(x, values, scales, sizes=sizes, config=config(8, 128, cluster_k=2))
    reference.assert_rounded(found, x, weights, sizes.astype(np.int64))


def test_a_gate_is_an_epilogue(place, simulated_kernels):
    x, (gate, up), bias = normal((2, 3, 128), BF16), codes((2, 128, 64), S4), normal((64,), BF16)
    scales = reference.scales((2, 64), BF16)

    def layer(x, gate, up, bias):
        ups = gm.quantized_matmul(x, up, scales)
        return gm.quantized_matmul(x, gate, scales, epilogue=lambda y: jax.nn.silu(y + bias) * ups)

    gates, ups = (x.astype(F32) @ reference.dequantized(w, scales) for w in (gate, up))
    gates += bias.astype(F32)
    found = np.asarray(jax.jit(layer)(x, gate, up, bias), F32)
    np.testing.assert_allclose(found, gates / (1 + np.exp(-gates)) * ups, rtol=0.05, atol=0.3)
    assert place != "simulated" or [x.endswith("fused") for x in simulated_kernels] == [False, True]


@slow
@pytest.mark.parametrize(
    ("header", "old", "new", "message", "rows"),
    [
        ("quantized_operands.cuh", " + Scales::kBytes", "", "deadlock", 8),
        ("quantized_main_loop.cuh", "wgmma_wait_group<0>();", "", "wgmma", 32),
    ],
    ids=["a byte count", "an early release"],
)
def test_planted_bugs_fail(edit_header, header, old, new, message, rows):
    edit_header(header, old, new)
    # Each has a shape of its own, or JAX would run the other's program.
    arrays = normal((len(message), 512), BF16), codes((512, 32), S4), np.ones((4, 32), BF16)
    with gm.options(interpret=True), pytest.raises(gm.KernelError, match=message):
        gm.quantized_matmul(*arrays, implementation="cuda", config=config(rows, 128, stages=2))

"""The real kernels in JAX's interpreter, where a race or an unfinished barrier is an error."""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType

import jax_gpumem as gm
from tests import test_sharding as sharding
from tests.contract import checks as contract
from tests.contract.ops import OPS
from tests.contract.transformations import TRANSFORMATIONS
from tests.helpers import (
    BF16,
    F16,
    F32,
    ORDERS,
    assert_same,
    exact_einsum,
    integers,
    on_cpu,
    stored_shapes,
    subscripts,
)
from tests.movement.data import assert_same_bits, random_bits
from tests.strategies import contractions

# A deadlock hangs the interpreter, in threads that no signal reaches.
pytestmark = [pytest.mark.timeout(180, method="thread"), pytest.mark.slow]

on_hopper = pytest.mark.parametrize("interpreted", ["sm_90a"], indirect=True)
on_blackwell = pytest.mark.parametrize("interpreted", ["sm_100a"], indirect=True)
# Each example takes a second or two, which is too long to shrink.
quick = functools.partial(
    settings, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def check(text, shapes, dtype=BF16, result=None, config=None):
    a, b = (integers(shape, dtype, seed) for seed, shape in enumerate(shapes))
    actual = gm.einsum(text, a, b, preferred_element_type=result, config=config)
    assert_same(actual, exact_einsum(text, a, b).astype(result or dtype))


@quick(max_examples=8)
@given(st.data())
def test_any_shape_order_and_dtype(interpreted, data):
    order = data.draw(st.sampled_from(ORDERS))
    sizes = data.draw(st.tuples(*[st.integers(1, 200)] * 3))
    dtype = data.draw(st.sampled_from([BF16, F16, F32] if interpreted == "sm_90a" else [BF16, F16]))
    result = data.draw(st.sampled_from([dtype, F32]))
    check(subscripts(order), stored_shapes(order, *sizes), dtype, result)


@on_hopper
@quick(max_examples=5)
@given(contractions(sizes=(2, 3)))
def test_any_contraction(interpreted, drawn):
    contraction, sizes = drawn
    shapes = [[sizes[x] for x in labels] for labels in (contraction.lhs, contraction.rhs)]
    check(str(contraction), shapes)


@on_hopper
@pytest.mark.parametrize(
    ("order", "shape", "fields"),
    [
        ("NN", (520, 264, 136), {}),
        ("TT", (264, 136, 136), {"tile_m": 64, "tile_n": 64, "cluster_m": 1, "cluster_n": 2}),
        ("TN", (520, 200, 136), {"tile_m": 256, "tile_n": 192, "cluster_m": 1, "band": 2}),
    ],
)
def test_hopper_with_several_tiles_a_wrapping_ring_and_ragged_edges(
    interpreted, order, shape, fields
):
    check(subscripts(order), stored_shapes(order, *shape), config=gm.GemmConfig(stages=2, **fields))


@on_blackwell
@pytest.mark.parametrize("order", ["NN", "TT"])
def test_blackwell_reuses_both_accumulators(interpreted, order):
    config = gm.GemmConfig(tile_n=128, cluster_m=1, stages=2)
    check(subscripts(order), stored_shapes(order, 392, 200, 136), config=config)


def test_batch_axes_between_the_matrix_s(interpreted):
    check("bqhd,khd->bhqk", [(2, 8, 3, 64), (64, 3, 64)])


@on_hopper
def test_float32_rounds_to_the_nearest_tf32(interpreted):
    column = np.array([[1 + 2.0**-12], [1 + 2.0**-11 + 2.0**-12]], np.float32)
    rounded = np.array([[1], [1 + 2.0**-10]], np.float32)
    assert_same(gm.matmul(column, column.T), rounded @ rounded.T)


@on_hopper
@pytest.mark.parametrize("name", ["jvp", "grad of vmap", "scan", "checkpoint", "cond"])
def test_transforms(interpreted, name):
    contract.check(OPS["matmul"], TRANSFORMATIONS[name], "pallas")


@on_hopper
@pytest.mark.parametrize("axis_type", [None, AxisType.Auto, AxisType.Explicit])
def test_several_devices(interpreted, axis_type):
    mesh, layout = sharding.make_mesh(axis_type or AxisType.Auto), sharding.LAYOUTS["data"]
    product = gm.matmul if axis_type else sharding.under_shard_map(gm.matmul, mesh, layout)
    with jax.set_mesh(mesh):
        actual = jax.jit(product)(*sharding.place(mesh, layout))
    assert_same(actual, sharding.A @ sharding.B)


def test_several_threads():
    def work(seed):
        a, b = integers((8, 64), seed=seed), integers((64, 64), seed=9)
        with gm.options(interpret=True):
            assert_same(gm.matmul(a, b, implementation="pallas"), on_cpu(jnp.matmul, a, b))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_with_x64(interpreted, x64):
    check("mk,kn->mn", [(8, 64), (64, 64)])


@on_hopper
def test_with_x64_on_this_thread_alone(interpreted):
    with jax.enable_x64(True):
        check("mk,kn->mn", [(8, 64), (64, 64)])
        x = random_bits((3, 5), np.float64)
        assert_same_bits(gm.transpose(x), x.T)


@st.composite
def permutations(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5]), max_size=2))
    shape += draw(st.lists(st.integers(1, 150), min_size=1, max_size=2))
    return shape, draw(st.permutations(range(len(shape))))


DTYPES = [np.bool_, np.int8, BF16, F32, np.float64, np.complex64]


@on_hopper
@quick(max_examples=20)
@given(permutations(), st.sampled_from(DTYPES))
def test_any_permutation(interpreted, x64, permutation, dtype):
    shape, axes = permutation
    x = random_bits(shape, dtype)
    assert_same_bits(gm.transpose(x, axes), x.transpose(axes))


@on_hopper
@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((2, 160, 288), (0, 2, 1), np.int8),
        ((72, 3, 136), (2, 1, 0), F32),
        ((3, 40, 272), (1, 0, 2), BF16),
        ((3, 5), (1, 0), np.complex128),
    ],
)
def test_permutations_of_several_tiles(interpreted, x64, shape, axes, dtype):
    x = random_bits(shape, dtype)
    assert_same_bits(gm.transpose(x, axes), x.transpose(axes))


@on_hopper
@pytest.mark.parametrize("size", [3, 64, 8192, 2 * 8192 + 64 + 3])
def test_copy_of_whole_pieces_a_short_one_and_odd_elements(interpreted, size):
    x = random_bits(size, BF16)
    assert_same_bits(gm.copy(x), x)

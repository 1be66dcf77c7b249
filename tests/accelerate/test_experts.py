"""The work round an expert layer's products: its gather, its count, and a sum of gradients."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import checkify

import jax_gpumem as gm
from jax_gpumem._ops.movement.indexed import rewrite
from tests.accelerate.checks import EXPERTS, SIZES, W, X, compare, equations, gradient
from tests.accelerate.test_indexing import IDS, runs_a_scatter
from tests.helpers import BF16, assert_same, integers, on_cpu

by_name = pytest.mark.usefixtures("takes_all")


def routed(mode):
    def fn(table, ids, experts):
        rows = table.at[ids].get(mode=mode, fill_value=2.0 if mode == "fill" else None)
        return lax.ragged_dot(rows, experts, SIZES)

    return fn


@by_name
@pytest.mark.sweep
@pytest.mark.parametrize("mode", ["fill", "clip", "promise_in_bounds"])
def test_the_rows_that_a_ragged_product_reads_are_gathered_by_our_kernel(mode):
    def tangent(fn):
        return lambda table, *rest: jax.jvp(lambda x: fn(x, *rest), (table,), (table + 1,))

    assert compare(routed(mode), W, IDS, EXPERTS)["take"] == 1
    compare(routed(mode), W, IDS, EXPERTS, under=gradient)
    compare(routed(mode), W, IDS, EXPERTS, under=tangent)


@by_name
@pytest.mark.slow
def test_checkify_still_sees_that_gather():
    checked = checkify.checkify(gm.accelerate(routed("promise_in_bounds")), checkify.index_checks)
    assert "out-of-bounds" in jax.jit(checked)(W, IDS, EXPERTS)[0].get()


@by_name
@pytest.mark.sweep
@pytest.mark.parametrize(
    "count",
    [
        lambda ids: jnp.bincount(ids, length=16),
        lambda ids: jnp.arange(16).at[ids].add(ids, mode="drop"),
        lambda ids: jnp.arange(16).at[ids].add(-3, mode="clip"),
    ],
)
def test_counting_into_few_places_needs_no_atomics(count, monkeypatch):
    monkeypatch.setattr(rewrite, "_FEWEST_COUNTED", len(IDS))
    with gm.options(arch="sm_90a"):
        assert runs_a_scatter(count, IDS[1:])
        assert not runs_a_scatter(count, IDS)
        assert_same(jax.jit(gm.accelerate(count))(IDS), count(IDS))


def gate_s_gradient(x, gate, up, g, h, sizes=(SIZES, SIZES)):
    def products(x):
        return [lax.ragged_dot(x, w, size) for w, size in zip((gate, up), sizes, strict=True)]

    return jax.vjp(products, x)[1]([g, h])[0]


def terms_in(fn, *args):
    """Of each ragged product that the result needs."""
    jaxpr = jax.jit(gm.accelerate(fn)).trace(*args).jaxpr
    products = (x for x in equations(jaxpr) if x.primitive.name.startswith("gpumem_ragged"))
    return sorted(len(x.invars) // 2 for x in products)


def test_the_gradient_of_a_gate_s_input_is_one_launch(place):
    shapes = X.shape, EXPERTS.shape, EXPERTS.shape, X.shape, X.shape
    arrays = [integers(x, BF16, seed, bound=2) for seed, x in enumerate(shapes)]
    assert terms_in(gate_s_gradient, *arrays)[-1] == 2
    assert_same(jax.jit(gm.accelerate(gate_s_gradient))(*arrays), on_cpu(gate_s_gradient, *arrays))


@by_name
def test_products_of_different_groups_stay_apart():
    def fn(*arrays):
        return gate_s_gradient(*arrays, sizes=(SIZES, SIZES[::-1]))

    arrays = X, EXPERTS, -EXPERTS, X, 2 * X
    assert terms_in(fn, *arrays)[-1] == 1
    compare(fn, *arrays)

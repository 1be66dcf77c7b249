"""Scatter-adds of rows, the gradients of gathers, and the scatter that becomes a select."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_gpumem as gm
from jax_gpumem._ops.movement.indexed import rewrite
from tests.accelerate.checks import W, X, compare, gradient, ours, ours_in
from tests.helpers import F32, assert_same, integers, on_cpu

pytestmark = pytest.mark.slow

by_name = pytest.mark.usefixtures("takes_all")

# Repeated, negative, and beyond both ends of the 16 rows.
IDS = np.array([3, 3, -1, -16, -17, 16, 40, 0], np.int32)
MODES = "drop", "clip"


def runs_a_scatter(fn, *args):
    """The jaxpr always has one, which only `checkify` reads."""
    return "stablehlo.scatter" in jax.jit(gm.accelerate(fn)).lower(*args).as_text()


@by_name
def test_scatters_in_each_mode():
    def fn(table, rows, ids):
        added = [table.at[ids].add(rows, mode=mode) for mode in MODES]
        unwrapped = table.at[ids].add(rows, mode="drop", wrap_negative_indices=False)
        return added, unwrapped, [jax.ops.segment_sum(rows, ids, 16, mode=mode) for mode in MODES]

    assert compare(fn, W, X, IDS) == {"scatter": 3, "segment_sum": 2}
    assert compare(fn, W, X, IDS, under=gradient)["take"] == 5


@by_name
def test_indices_of_other_ranks_and_dtypes():
    def fn(table, rows, ids):
        return (
            table.at[ids.reshape(2, 4)].add(rows.reshape(2, 4, 16)),
            table.at[ids.astype(np.uint8)].add(rows, mode="clip"),
            table.astype(int).at[ids.astype(np.int8)].add(2),
        )

    assert compare(fn, W, X, IDS) == {"scatter": 3}


@by_name
def test_a_gather_stays_xla_s_and_its_gradient_is_ours():
    def fn(table, ids):
        filled = jnp.take(table, ids, axis=0, fill_value=2.0)
        return filled, jnp.take(table, ids, axis=0, mode="clip"), table[ids]

    assert compare(fn, W, IDS) == {}
    assert compare(fn, W, IDS, under=gradient) == {"segment_sum": 3}
    assert compare(gradient(fn), W, IDS) == {"segment_sum": 3}


@by_name
def test_other_scatters_are_not_ours():
    def fn(table, rows, ids):
        columns = table.at[:, ids].add(rows.T)
        return columns, table.at[ids].max(rows), table[0].at[ids].add(1), table.at[ids, :4].add(1)

    assert ours(gm.accelerate(fn), W, X, IDS) == {}


@pytest.mark.parametrize("mode", ["fill", "clip"])
@by_name
def test_the_gradient_of_one_element_in_each_row_is_a_select(mode):
    fn = gradient(lambda x, ids: jnp.take_along_axis(x, ids[:, None], 1, mode=mode))
    assert compare(fn, X, IDS) == {"one_hot": 1}
    assert not runs_a_scatter(fn, X, IDS)
    (entry,) = gm.explain(gm.accelerate(fn), X, IDS)
    assert "accelerate made it a select" in entry.reason


@by_name
def test_the_select_keeps_an_infinity_to_its_element():
    def fn(g, ids):
        return jax.vjp(lambda x: jnp.take_along_axis(x, ids[:, None], 1), X)[1](g)

    assert compare(fn, np.full((8, 1), np.inf, np.float32), IDS) == {"one_hot": 1}


@by_name
def test_a_select_cannot_add_to_a_table_or_fill_two_elements():
    def onto(table, ids):
        numbers = lax.ScatterDimensionNumbers((), (1,), (1,), (0,), (0,))
        return lax.scatter_add(table, ids[:, None, None], table[:, :1], numbers)

    pairs = gradient(lambda x, ids: jnp.take_along_axis(x, jnp.stack([ids, ids], 1), 1))
    assert runs_a_scatter(onto, X, IDS)
    assert runs_a_scatter(pairs, X, IDS)


def linear_maps(mode, ids):
    """Each op that `accelerate` rewrites, as a linear function, and the shape of its argument."""
    count, how = ids.shape[-1], {"mode": mode, "wrap_negative_indices": False}
    one_in_each_row = lax.ScatterDimensionNumbers((), (1,), (1,), (0,), (0,))

    def fill_one(x, ids):
        return lax.scatter_add(
            jnp.zeros((count, 16)), ids[:, None, None], x, one_in_each_row, mode=mode
        )

    return [
        (lambda x, ids: x.at[ids].get(mode=mode), (16, 64)),
        (lambda x, ids: x.at[ids].get(**how), (16, 64)),
        (lambda x, ids: jnp.zeros((16, 64)).at[ids].add(x, **how), (count, 64)),
        (lambda x, ids: x[:16].at[ids].add(x[16:], mode=mode), (16 + count, 64)),
        (fill_one, (count, 1)),
    ]


def derivatives(fn, x, ids):
    """Out of range, JAX's forward and reverse modes differ, and so may their second transposes."""

    def at(x):
        return fn(x, ids)

    def pull_back(g):
        return jax.vjp(at, x)[1](g)[0]

    y, tangent = jax.jvp(at, (x,), (x + 1,))
    g = integers(y.shape, F32, seed=1)
    return {
        "jvp": (y, tangent),
        "linearize": jax.linearize(at, x)[1](x),
        "vjp": pull_back(g),
        "linear_transpose": jax.linear_transpose(at, x)(g),
        "jvp of vjp": jax.jvp(pull_back, (g,), (g,))[1],
        "vjp of vjp": jax.vjp(pull_back, g)[1](x),
    }


def all_derivatives(transform, mode, ids):
    found = []
    for fn, shape in linear_maps(mode, ids):
        of_ids = functools.partial(derivatives, transform(fn), integers(shape, F32))
        found.append(jax.vmap(of_ids)(ids) if ids.ndim > 1 else of_ids(ids))
    return found


@pytest.mark.parametrize("mode", ["promise_in_bounds", "clip", "fill"])
@pytest.mark.parametrize("shape", [(7,), (8,), (2, 8)], ids=["too few", "enough", "vmap"])
def test_derivatives_are_jax_s_for_indices_out_of_range(monkeypatch, mode, shape):
    monkeypatch.setitem(rewrite._LEAST_BYTES, 4, 8 * 64 * 4)
    ids = np.random.default_rng(0).integers(-20, 20, shape, np.int32)
    ids[..., :4] = -17, -1, 16, 2**31 - 1
    fast, plain = (
        functools.partial(all_derivatives, x, mode) for x in (gm.accelerate, lambda f: f)
    )
    traced = jax.jit(fast).trace(ids)
    assert ({"take", "segment_sum", "scatter"} <= {*ours_in(traced.jaxpr)}) == (shape[-1] == 8)
    assert_same(traced.lower().compile()(ids), jax.jit(plain)(ids))


@by_name
@pytest.mark.parametrize("fill", [2.0, np.inf, None])
def test_a_fill_value_has_no_tangent(fill):
    def tangent(fn):
        return lambda table, ids: jax.jvp(lambda x: fn(x, ids), (table,), (table + 1,))

    def fn(table, ids):
        return table.at[ids].get(mode="fill", fill_value=fill)

    assert compare(fn, W, IDS, under=tangent) == {"take": 1}


@by_name
def test_the_one_hot_mode_stays_jax_s():
    def fn(table, rows, ids):
        picked = jnp.take_along_axis(rows, ids[:, None], 1, mode="one_hot")
        return picked, table.at[ids].add(rows, mode="one_hot")

    assert compare(fn, W, X, IDS).keys() == {"remark"}


def test_the_kernel_clamps_the_tangent_of_a_broken_promise(place):
    def tangent(transform, table, ids):
        return jax.jvp(transform(lambda x: x[ids]), (table,), (table,))[1]

    fast, plain = (functools.partial(tangent, x) for x in (gm.accelerate, lambda f: f))
    assert [(x.op, x.implementation) for x in gm.explain(fast, W, IDS)] == [("take", "cuda")]
    assert_same(jax.jit(fast)(W, IDS), on_cpu(plain, W, IDS))

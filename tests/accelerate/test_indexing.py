"""Scatter-adds of rows, the gradients of gathers, and the scatter that becomes a select."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_gpumem as gm
from tests.accelerate.checks import W, X, compare, equations, gradient, ours

pytestmark = pytest.mark.usefixtures("takes_all")

# Repeated, negative, and beyond both ends of the 16 rows.
IDS = np.array([3, 3, -1, -16, -17, 16, 40, 0], np.int32)
MODES = "drop", "clip"


def names_in(fn, *args):
    return [x.primitive.name for x in equations(jax.make_jaxpr(gm.accelerate(fn))(*args))]


def test_scatters_in_each_mode():
    def fn(table, rows, ids):
        added = [table.at[ids].add(rows, mode=mode) for mode in MODES]
        unwrapped = table.at[ids].add(rows, mode="drop", wrap_negative_indices=False)
        return added, unwrapped, [jax.ops.segment_sum(rows, ids, 16, mode=mode) for mode in MODES]

    assert compare(fn, W, X, IDS) == {"scatter": 3, "segment_sum": 2}
    assert compare(fn, W, X, IDS, under=gradient)["take"] == 5


def test_indices_of_other_ranks_and_dtypes():
    def fn(table, rows, ids):
        return (
            table.at[ids.reshape(2, 4)].add(rows.reshape(2, 4, 16)),
            table.at[ids.astype(np.uint8)].add(rows, mode="clip"),
            table.astype(int).at[ids.astype(np.int8)].add(2),
        )

    assert compare(fn, W, X, IDS) == {"scatter": 3}


def test_a_gather_stays_xla_s_and_its_gradient_is_ours():
    def fn(table, ids):
        filled = jnp.take(table, ids, axis=0, fill_value=2.0)
        return filled, jnp.take(table, ids, axis=0, mode="clip"), table[ids]

    assert compare(fn, W, IDS) == {}
    assert compare(fn, W, IDS, under=gradient) == {"segment_sum": 3}
    assert compare(gradient(fn), W, IDS) == {"segment_sum": 3}


def test_other_scatters_are_not_ours():
    def fn(table, rows, ids):
        columns = table.at[:, ids].add(rows.T)
        return columns, table.at[ids].max(rows), table[0].at[ids].add(1), table.at[ids, :4].add(1)

    assert ours(gm.accelerate(fn), W, X, IDS) == {}


@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_the_gradient_of_one_element_in_each_row_is_a_select(mode):
    fn = gradient(lambda x, ids: jnp.take_along_axis(x, ids[:, None], 1, mode=mode))
    assert compare(fn, X, IDS) == {"remark": 1}
    assert "scatter-add" not in names_in(fn, X, IDS)
    (entry,) = gm.explain(gm.accelerate(fn), X, IDS)
    assert "accelerate made it a select" in entry.reason


def test_the_select_keeps_an_infinity_to_its_element():
    def fn(g, ids):
        return jax.vjp(lambda x: jnp.take_along_axis(x, ids[:, None], 1), X)[1](g)

    assert compare(fn, np.full((8, 1), np.inf, np.float32), IDS) == {"remark": 1}


def test_a_select_cannot_add_to_a_table_or_fill_two_elements():
    def onto(table, ids):
        numbers = lax.ScatterDimensionNumbers((), (1,), (1,), (0,), (0,))
        return lax.scatter_add(table, ids[:, None, None], table[:, :1], numbers)

    pairs = gradient(lambda x, ids: jnp.take_along_axis(x, jnp.stack([ids, ids], 1), 1))
    assert "scatter-add" in names_in(onto, X, IDS)
    assert "scatter-add" in names_in(pairs, X, IDS)

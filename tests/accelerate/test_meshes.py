"""Under jit on a mesh, the shards run our kernels, and the devices exchange no more than before."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_gpumem as gm
from jax_gpumem._ops.movement.indexed import rewrite
from tests.accelerate.checks import EXPERTS, SIZES, X, assert_close, compare, normal
from tests.helpers import needs_cuda_tools, spec
from tests.sharding import programs
from tests.sharding.programs import AUTO, BOTH, EXPLICIT, LAYOUTS, Case, mesh_of, typed
from tests.sharding.stand_in import stand_in_for_kernels
from tests.sharding.test_collectives import calls, collectives, compiled

pytestmark = needs_cuda_tools
on_each_mesh = pytest.mark.parametrize("types", [AUTO, EXPLICIT], ids=["auto", "explicit"])


def accelerated(case):
    return case._replace(function=gm.accelerate(case.function))


def on_cpu_devices(case, types, implementation="cuda"):
    """The results, and the compiled program's collectives."""
    with jax.set_mesh(mesh := mesh_of(types)):
        arguments = programs.arguments([case], mesh)
        program = programs.program([case], mesh, implementation).lower(arguments).compile()
        return program(arguments), collectives(program.as_text())


@on_each_mesh
def test_a_tensor_parallel_mlp_and_its_gradients(types, takes_all):
    def mlp(x, gate, up, down):
        gate, up = (jnp.matmul(x, w, out_sharding=typed(P("x", "y"))) for w in (gate, up))
        return x + jnp.matmul(jax.nn.silu(gate) * up, down, out_sharding=typed(P("x")))

    arrays = X, normal(16, 64), normal(16, 64, seed=1), normal(64, 16)
    case = Case(mlp, arrays, (P("x"), P("x", "y"), P("x", "y"), P("y", "x")), P("x"), 4)
    (found, ours), (expected, theirs) = (
        on_cpu_devices(x, types) for x in (accelerated(case), case)
    )
    assert_close(found, expected)
    assert [(4, 16), (16, 32), (16, 32)] in takes_all
    # For a CPU, XLA makes no reduce-scatter of its own.
    assert ours.total() <= theirs.total()


def test_the_gradient_of_a_large_embedding_moves_its_rows_and_not_the_table(takes_all):
    ids = np.array([3, 3, 100, 255, 64, 0, 7, 200], np.int32)
    case = Case(lambda table, ids: table[ids], (normal(256, 16), ids), (P(BOTH),) * 2, P(BOTH), 1)
    (found, ours), (expected, theirs) = (on_cpu_devices(x, AUTO) for x in (accelerated(case), case))
    assert_close(found, expected)
    assert takes_all == [[(8, 16), (8,)]]
    assert ours.total() <= theirs.total()


@pytest.mark.parametrize(
    ("table", "rows", "shards"),
    [
        (P(None, BOTH), P(BOTH), [[(8, 16), (8,)]]),
        (P("y", "x"), P("x"), [[(8, 32), (8,)]]),
        (P("y", "x"), P("x", "y"), []),
    ],
    ids=["XLA's all-to-all", "our all-to-all", "left to XLA"],
)
def test_the_callback_selects_the_kernel_or_xla_s_op(monkeypatch, table, rows, shards):
    launched = stand_in_for_kernels(monkeypatch)
    monkeypatch.setitem(rewrite._LEAST_BYTES, 4, 0)
    arrays = normal(256, 64), np.array([3, 3, 100, 255, 64, 0, 7, 200], np.int32)

    def embed(embeddings, ids):
        return lax.with_sharding_constraint(embeddings, table)[ids]

    case = Case(embed, arrays, (table, P(rows[0])), rows, 1)
    found, expected = (on_cpu_devices(x, AUTO, None)[0] for x in (accelerated(case), case))
    assert_close(found, expected)
    assert launched == shards


@pytest.mark.parametrize("mode", ["clip", "fill"])
@pytest.mark.parametrize("labels", [P("x"), P(BOTH)], ids=["select", "scatter"])
def test_the_gradient_of_one_element_in_each_row_of_sharded_logits(monkeypatch, labels, mode):
    def pulled_back(logits, ids):
        out, pull_back = jax.vjp(lambda x: jnp.take_along_axis(x, ids, 1, mode=mode), logits)
        return pull_back(out)[0]

    stand_in_for_kernels(monkeypatch)
    arrays = normal(8, 16), np.array([[3], [8], [15], [16], [-1], [-17], [7], [0]], np.int32)
    case = Case(pulled_back, arrays, (P("x", "y"), labels), P("x", "y"))
    found, expected = (on_cpu_devices(x, AUTO, None)[0] for x in (accelerated(case), case))
    assert_close(found, expected, tolerance=0)


def test_a_tangent_clamps_to_the_whole_table_and_not_to_a_shard(takes_all):
    def tangent(transform, table, ids):
        return jax.jvp(transform(lambda x: x[ids]), (table,), (table,))[1]

    arrays = normal(256, 16), np.array([3, 256, 100, 999, -257, -1, 64, 200], np.int32)
    case = Case(functools.partial(tangent, gm.accelerate), arrays, (P(BOTH), P()), P())
    expected = tangent(lambda f: f, *map(jnp.array, arrays))
    np.testing.assert_array_equal(on_cpu_devices(case, AUTO)[0][0][0], expected)
    assert takes_all == [[(64, 16), (8,)]]


def test_ragged_gradients_are_ours_under_shard_map(takes_all):
    def pulled_back(x, w, sizes):
        return jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)[1](x)

    fn = jax.shard_map(pulled_back, mesh=mesh_of(AUTO), in_specs=P(), out_specs=P())
    assert compare(fn, X, EXPERTS, SIZES) == {"ragged_dot": 2}


@pytest.mark.slow
@on_each_mesh
def test_the_parts_of_a_split_sum_travel_in_the_caller_s_dtype(types):
    layout = LAYOUTS["FSDP, row"]

    def fn(x, w, bias):
        return jax.nn.gelu(jnp.matmul(x, w, out_sharding=typed(layout.out)) + bias)

    case = Case(fn, (spec(256, 256), spec(256, 256), spec(256)), (*layout[:2], P()), layout.out)
    ours, theirs = (compiled([x], types, "cuda") for x in (accelerated(case), case))
    assert calls(ours) == 1
    assert collectives(ours) == collectives(theirs)
    assert collectives(ours)["all-reduce"] == 128 * 256 * 2

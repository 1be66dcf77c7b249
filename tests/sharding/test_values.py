"""The partitioned path on four CPU devices, against XLA on one. A stand-in runs each shard."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_gpumem as gm
from jax_gpumem._epilogue import evaluate, expression
from tests.fused import reducing
from tests.helpers import BF16, F32, assert_same, integers, needs_cuda_tools, on_cpu
from tests.sharding import programs
from tests.sharding.programs import (
    AUTO,
    BOTH,
    EXPLICIT,
    LAYOUTS,
    MIXED,
    Case,
    check_values,
    mesh_of,
    typed,
)

pytestmark = needs_cuda_tools
slow = pytest.mark.slow

# No two of their halves and quarters are equal.
M, K, N = 24, 40, 56
X, W, V = integers((M, K), F32, 1), integers((K, N), F32, 2), integers((K, N), F32, 3)
BIAS = integers((N,), F32, 4)


def extents(launched):
    """Those of each product, whether it is the forward one or a gradient."""
    return {frozenset(shapes[0] + shapes[1]) for shapes in launched}


def extents_under(layouts):
    return {frozenset(np.array((M, K, N)) // x.parts) for x in layouts}


def on_meshes(**meshes):
    return pytest.mark.parametrize("types", meshes.values(), ids=meshes)


@on_meshes(auto=AUTO, explicit=EXPLICIT)
def test_products_and_gradients_run_on_shards(launched, types):
    check_values([programs.matmul(x, X, W) for x in LAYOUTS.values()], types)
    assert len(launched) == 3 * len(LAYOUTS)
    assert extents(launched) == extents_under(LAYOUTS.values())


@on_meshes(auto=AUTO, explicit=pytest.param(EXPLICIT, marks=slow))
def test_an_epilogue_sees_the_whole_sum(launched, types):
    layouts = [LAYOUTS[name] for name in ("FSDP, column", "row, scattered")]
    cases = [programs.dense_layer(x, X, W, BIAS) for x in layouts]
    check_values(cases + [programs.gate(x, X, W, V) for x in layouts], types)
    assert extents(launched) == extents_under(layouts)
    # Where K is whole, the epilogue is in the kernel.
    assert [(M // 2, K), (K, N // 2), (N // 2,)] in launched
    assert [(M // 2, K), (K, N // 2), (K, N // 2)] in launched


def test_devices_merge_the_reductions_of_an_axis_that_they_share(launched):
    def case(layout, axis, first):
        def function(x, w, *operands):
            epilogue = lambda y: reducing.along(axis)(y, *operands)[first:]  # noqa: E731
            results = gm.fused_matmul(x, w, epilogue)
            return jnp.stack([y.astype(F32).sum(axis) if y.ndim > 1 else y for y in results])

        labels = np.arange((N, M)[axis], dtype=np.int32) * 3 % 61 - 2
        specs = *layout[:2], P(*layout.out[1:]), P([*layout.out, None][1 - axis])
        return Case(function, (X, W, BIAS, labels), specs, P())

    both, scattered = LAYOUTS["FSDP, column"], LAYOUTS["row, scattered"]
    check_values([case(both, 1, 0), case(both, 0, 1), case(scattered, 0, 1)], AUTO)
    assert extents(launched) == extents_under([both, scattered])


@slow
@on_meshes(auto=AUTO, explicit=EXPLICIT)
def test_a_log_sum_exp_over_shards(launched, types):
    def fn(x, w, labels):
        return gm.fused_matmul(x, w, epilogue, labels, out_sharding=typed(P(*BOTH)))

    def epilogue(y, labels):
        return jax.nn.logsumexp(y, -1) + y.argmax(-1) + jnp.where(labels > 9, y.sum(-1), 0)

    labels = np.arange(M, dtype=np.int32)
    case = Case(fn, (X, W, labels), (P("x"), P(None, "y"), P("x")), P("x"))
    expected = on_cpu(fn, *case.arrays)
    with jax.set_mesh(mesh := mesh_of(types)):
        ((found,),) = programs.program([case], mesh, "cuda")(programs.arguments([case], mesh))
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert [shapes[:2] for shapes in launched] == [[(M // 2, K), (K, N // 2)]]


@slow
@pytest.mark.parametrize("layout", ["data", "row, scattered"])
def test_a_pick_and_its_gradients_under_explicit_axes(launched, layout):
    lhs, rhs, out, _ = LAYOUTS[layout]

    def fn(x, w, labels):
        return gm.fused_matmul(x, w, reducing.pick, labels, out_sharding=typed(out))

    case = Case(fn, (X, W, np.arange(M, dtype=np.int32) * 2), (lhs, rhs, out), out)
    check_values([case, case._replace(differentiated=2)], EXPLICIT)
    assert extents(launched) == extents_under([LAYOUTS[layout]])


def test_an_epilogue_knows_its_place_in_the_whole_product(launched):
    def causal(x, v, residual):
        def epilogue(sums):
            rows, columns = (lax.broadcasted_iota(np.int32, sums.shape, i) for i in range(2))
            return jnp.where(rows >= columns, sums * v[:, None] + v + v.max(), residual.T)

        return gm.fused_matmul(x, x.T, epilogue)

    arrays = X, BIAS[:M], W[:M, :M]
    check_values([Case(causal, arrays, (P("x"), P(), P("y", "x")), P("x", "y"))], AUTO)
    assert [shapes[:2] for shapes in launched] == [[(M // 2, K), (K, M // 2)]]


def test_the_shards_can_compute_each_operation_of_an_epilogue():
    special = {"and", "not", "or", "xor"}
    # Older versions of JAX lack some, and so never trace them.
    traced = {x for x in expression.OPERATIONS if hasattr(lax, f"{x}_p")}
    assert [x for x in traced - special if not hasattr(lax, x)] == []

    def epilogue(sums):
        bits = lax.bitcast_convert_type(sums, np.int32)
        flags = ~((bits & 2**22) ^ (bits >> 3) | 1)
        rounded = jnp.round(sums / 2) + lax.round(sums / 2) + lax.reduce_precision(sums, 8, 2)
        return jnp.clip(rounded**2, 0, 99) + flags.astype(BF16)

    traced = jax.make_jaxpr(lambda: gm.fused_matmul(X, W, epilogue))()
    found = traced.eqns[-1].params["epilogue"].extraction.expression
    ours, theirs = jax.jit(lambda x: (*evaluate.evaluate(found, [x], []), epilogue(x)))(X @ W)
    np.testing.assert_array_equal(ours, theirs)


def test_shards_that_end_in_padding(launched):
    def uneven(layout, x, w):
        # After the slices, what pads the last shards is not zero.
        x, w = map(lax.with_sharding_constraint, (x[:-1, :-1] + 1, w[:-1, :-1] + 1), layout[:2])
        return lax.with_sharding_constraint(gm.matmul(x, w), layout.out)

    layouts = [LAYOUTS[name] for name in ("row", "FSDP, row")]
    on_mesh = lambda: not jax.sharding.get_abstract_mesh().empty  # noqa: E731
    plain = lambda x, w: (x[:-1, :-1] + 1) @ (w[:-1, :-1] + 1)  # noqa: E731
    functions = (lambda *xs, y=y: uneven(y, *xs) if on_mesh() else plain(*xs) for y in layouts)
    check_values([Case(f, (X, W), (P(), P()), P(), 2) for f in functions], AUTO)
    assert [(M - 1, K // 4), (K // 4, N - 1)] in launched
    assert [(M // 2, K // 2), (K // 2, N - 1)] in launched


@slow
@on_meshes(explicit=EXPLICIT, mixed=MIXED)
def test_under_vmap_scan_and_checkpoint(launched, types):
    def layers(x, weights):
        @jax.checkpoint
        def layer(x, w):
            product = lambda x: gm.matmul(x, w, out_sharding=typed(P(None, "y")))  # noqa: E731
            return jnp.sign(x) + jax.vmap(product)(x), None

        return lax.scan(layer, x, weights)[0]

    arrays = integers((4, M, K), F32, bound=1), integers((2, K, K), F32, bound=1)
    specs = P("x", None, "y"), P(None, "x", "y")
    check_values([Case(layers, arrays, specs, specs[0], 2)], types)
    assert [(2, M, K), (K, K // 2)] in launched
    assert all(np.prod(shapes[0]) <= 2 * M * K for shapes in launched)


@on_meshes(auto=AUTO, explicit=EXPLICIT)
def test_a_partly_manual_mesh(launched, types):
    def function(x, w):
        def local(x, w):
            return gm.matmul(x, w, out_sharding=typed(P()))

        if jax.sharding.get_abstract_mesh().empty:
            return local(x, w)
        specs = {"in_specs": (P("x"), P()), "out_specs": P("x")}
        return jax.shard_map(local, axis_names={"x"}, **specs)(x, w)

    check_values([Case(function, (X, W), (P("x", "y"), P("y")), P("x"), 2)], types)
    assert extents(launched) == {frozenset((M // 2, K // 2, N))}


@slow
def test_the_interpreted_pallas_kernel_on_explicit_axes():
    x, w = integers((128, 128), seed=1), integers((128, 64), seed=2)
    layout = LAYOUTS["row, scattered"]
    case = programs.matmul(layout, x.clip(-1, 1), w.clip(-1, 1))._replace(differentiated=0)
    check_values([case], EXPLICIT, "pallas", interpret=True)


ROWS, GROUPS = 32, 4
TOKENS, EXPERTS = integers((ROWS, K), F32, 5), integers((GROUPS, K, N), F32, 6)
SIZES = np.array([11, 0, 9, 7], np.int32)  # Groups cross shards, and some rows are in none.
# Some are out of range, at either end.
INDICES = np.random.default_rng(0).integers(-ROWS - 2, ROWS + 2, ROWS, dtype=np.int32)
INDICES[:2] = -ROWS - 1, ROWS


@slow
def test_ragged_products(launched):
    def layer(x, w, sizes, indices):
        hidden = gm.gated_ragged_dot(x, w, w + 1, sizes, activation=jnp.abs, lhs_indices=indices)
        return gm.summed_ragged_dot(jnp.clip(hidden, -2, 2), w.mT, sizes, indices, ROWS)

    plain, indexed = (TOKENS, EXPERTS, SIZES), (TOKENS, EXPERTS, SIZES, INDICES)
    cases = [
        Case(gm.ragged_dot, plain, (P("x"), P("y"), P()), P("x"), 2),
        Case(gm.ragged_dot, plain, (P(None, "x"), P(None, "x", "y"), P()), P(None, "y")),
        Case(layer, indexed, (P(), P("y"), P(), P("x")), P(), 1),
    ]
    check_values(cases, AUTO)
    assert [(ROWS // 2, K), (GROUPS // 2, K, N), (GROUPS // 2,)] in launched
    assert [(ROWS, K // 2), (GROUPS, K // 2, N // 2), (GROUPS,)] in launched
    assert not [shapes for shapes in launched if EXPERTS.shape in shapes]


def test_experts_under_shard_map(launched):
    def function(x, w, sizes):
        if jax.sharding.get_abstract_mesh().empty:
            return jnp.concatenate([*map(gm.ragged_dot, *(jnp.split(a, 2) for a in (x, w, sizes)))])
        return jax.shard_map(gm.ragged_dot, in_specs=P("x"), out_specs=P("x"))(x, w, sizes)

    check_values([Case(function, (TOKENS, EXPERTS, SIZES), [P("x")] * 3, P("x"), 2)], AUTO)
    assert [shapes[0][0] for shapes in launched] == [ROWS // 2] * 3


@slow
def test_indexed_ops(launched):
    def scatter(op):
        return lambda table, rows, indices: gm.scatter_reduce(table, indices, rows, op)

    take = functools.partial(gm.take, axis=0, fill_value=7)
    sums = functools.partial(gm.segment_sum, num_segments=ROWS)
    cases = [
        Case(take, (TOKENS, INDICES), (P("x"), P("y")), P("y"), 1),
        Case(take, (TOKENS, INDICES), (P(None, "x"), P("y")), P("y", "x"), 1),
        Case(sums, (TOKENS, INDICES), (P(BOTH), P(BOTH)), P(BOTH), 1),
        Case(scatter("add"), (TOKENS, -TOKENS, INDICES), (P("x"), P("y"), P("y")), P("x")),
        Case(scatter("max"), (TOKENS, -TOKENS, INDICES), (P(*BOTH), P(None, "y"), P()), P(*BOTH)),
        Case(gm.transpose, (TOKENS,), (P(*BOTH),), P("y", "x"), 1),
    ]
    check_values(cases, AUTO)
    assert len(launched) == 10
    # With the rows and the table on the same axes, one gradient must gather its table.
    assert [x for x in launched if x[0] == TOKENS.shape] == [[TOKENS.shape, (ROWS // 4,)]]


@slow
def test_ops_that_need_an_out_sharding_on_explicit_axes(launched):
    def ragged(*arrays):
        return gm.ragged_dot(*arrays, out_sharding=typed(P("x", "y")))

    def take(table, indices):
        given = {"out_sharding": typed(P("x", "y"))} if typed(P()) is not None else {}
        return gm.take(table, indices, 0, fill_value=0, **given)

    def sums(rows, ids):
        return gm.segment_sum(rows, ids, ROWS, out_sharding=typed(P(None, "y")))

    def mapped(tables, indices):
        return jax.vmap(functools.partial(gm.take, axis=0, fill_value=0))(tables, indices)

    cases = [
        Case(ragged, (TOKENS, EXPERTS, SIZES), (P("x"), P(None, None, "y"), P()), P(*BOTH), 2),
        Case(take, (TOKENS, INDICES), (P(None, "y"), P("x")), P(*BOTH), 1),
        Case(sums, (TOKENS, INDICES), (P(*BOTH), P("x")), P(None, "y"), 1),
        Case(mapped, (EXPERTS, INDICES.reshape(GROUPS, -1)), (P(BOTH), P(BOTH)), P(BOTH), 1),
    ]
    check_values(cases, EXPLICIT)
    assert len(launched) == 9
    assert not [x for x in launched if {TOKENS.shape, EXPERTS.shape} & {*x}]


@slow
@on_meshes(auto=AUTO, explicit=EXPLICIT)
def test_convolutions(launched, types):
    def convolve(out, x, w):
        numbers = "NHWC", "HWIO", "NHWC"
        return gm.conv_general_dilated(
            x, w, (1, 1), "SAME", dimension_numbers=numbers, out_sharding=typed(out)
        )

    arrays = integers((4, 3, 3, 16), seed=1, bound=1), integers((2, 2, 16, 32), seed=2, bound=1)
    by_outputs = P("x"), P(None, None, "x", "y"), P("x", None, None, "y")
    by_inputs = P("x", None, None, "y"), P(None, None, "y"), P("x")
    layouts = by_outputs, by_inputs
    check_values(
        [Case(functools.partial(convolve, x[2]), arrays, x[:2], x[2], 2) for x in layouts], types
    )
    assert [(2, 3, 3, 16), (2, 2, 16, 16)] in launched
    assert [(2, 3, 3, 8), (2, 2, 8, 32)] in launched
    assert len(launched) == 6


@slow
def test_fp8_is_split_only_between_blocks(launched):
    def exact(shape, seed):
        """Powers of two, so that each scale is one too, and no sum is rounded."""
        signs = integers(shape, F32, seed, bound=1) * 448
        return signs * 2.0 ** integers((1, shape[1] // 128), F32, seed, 1).repeat(128, 1)

    def product(x, w, blocks=((1, 128), (128, 128))):
        (a, a_scales), (b, b_scales) = map(gm.quantize, (x, w), blocks)
        return gm.scaled_matmul(a, b, a_scales, b_scales)

    def grouped(x, w, sizes):
        (a, a_scales), (b, b_scales) = gm.quantize(x, (1, 128)), gm.quantize(w, (128, 128))
        return gm.scaled_ragged_dot(a, b, a_scales, b_scales, sizes)

    by_rows = functools.partial(product, blocks=[(1, None)] * 2)
    x, w = exact((ROWS, 256), 1), exact((256, 256), 2)
    cases = [
        Case(product, (x, w), (P(*BOTH), P(None, "y")), P("x")),
        Case(product, (x, w), (P(None, BOTH), P(None, BOTH)), P()),  # Half a block each.
        Case(by_rows, (x, w), (P("x"), P("y")), P(*BOTH)),
        Case(grouped, (x, w.reshape(2, 128, 256), SIZES[2:]), (P("x"), P("y"), P()), P("x")),
    ]
    check_values(cases, AUTO)
    assert [(16, 128), (256, 128), (16, 1), (2, 1)] in launched
    assert [(32, 128), (256, 128), (32, 1), (2, 1)] in launched
    assert [(16, 256), (128, 256), *[(16, 1), (1, 128)] * 2] in launched
    assert [(16, 256), (1, 128, 256), (1,), (16, 2), (1, 1, 2)] in launched


def test_the_default_shares_a_row_s_scale_between_shards(launched):
    x = integers((1024, 1024), F32) * np.arange(1024, dtype=F32)
    quantize = jax.jit(lambda x: gm.quantize(x, (1, None)))
    program = quantize.lower(jax.device_put(x, jax.NamedSharding(mesh_of(AUTO), P(*BOTH))))
    assert "CustomSPMDPartitioning" in program.as_text()
    compiled = program.compile()
    assert "all-gather" not in compiled.as_text()
    assert launched == []
    assert_same(compiled(x), on_cpu(lambda x: gm.quantize(x, (1, None), implementation="xla"), x))

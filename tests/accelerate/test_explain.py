"""What `explain` says of each op, on a card that need not be there."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import jax_gpumem as gm
from tests.accelerate.checks import SIZES, W, X, compare, decisions, layer
from tests.helpers import BF16, F32, needs_cuda_tools, spec

pytestmark = needs_cuda_tools

ROWS, WEIGHTS, FEW = spec(8192, 4096), spec(4096, 4096), spec(16, 4096)
TABLE, IDS = spec(1024, 4096), spec(8192, dtype=np.int32)
IMAGES, FILTERS = spec(32, 56, 56, 128), spec(3, 3, 128, 128)


def add_rows(table, ids, rows, **keywords):
    return table.at[ids].add(rows, **keywords)


def convolve(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def of_dtype(dtype, *specs):
    return [x if x is IDS else x.update(dtype=dtype) for x in specs]


def test_a_large_model_runs_on_kernels_by_default():
    def fn(x, w, v, table, ids):
        hidden = jax.nn.silu(x @ w) * (x @ v)
        return add_rows(table, ids, (x + hidden @ w) @ v)

    found = decisions(fn, ROWS, WEIGHTS, WEIGHTS, TABLE, IDS)
    assert [x.op for x in found] == [
        "gated_matmul",
        "fused_matmul",
        "dot_general",
        "scatter_reduce",
    ]
    assert [x.implementation for x in found if x.op != "dot_general"] == ["cuda"] * 3
    assert not any("left it alone" in x.reason for x in found)


NO_GAIN = {
    "compute or slice the right operand": (
        lambda x, w: x @ w.astype(BF16),
        *(FEW, spec(4096, 4096, dtype=np.int16)),
    ),
    "K is short": (lambda x, w: (x @ w).astype(F32), spec(8192, 32), spec(32, 8192)),
    "not been measured ahead on int32": (add_rows, *of_dtype(np.int32, TABLE, IDS, ROWS)),
    "the indices are unique": (functools.partial(add_rows, unique_indices=True), TABLE, IDS, ROWS),
    "XLA is as fast below 256 MiB": (add_rows, *of_dtype(F32, TABLE, IDS, ROWS)),
    "most of the table is untouched": (add_rows, spec(65536, 4096), IDS, ROWS),
}
IMPOSSIBLE = {
    "precision is HIGHEST": (
        functools.partial(jnp.dot, precision="highest"),
        *of_dtype(F32, ROWS, WEIGHTS),
    ),
    "the algorithm F32_F32_F32": (
        functools.partial(jnp.dot, precision="F32_F32_F32"),
        *of_dtype(F32, ROWS, WEIGHTS),
    ),
    "the result is int32": (jnp.dot, *of_dtype(np.int32, ROWS, WEIGHTS)),
    "the result is complex64": (jnp.dot, *of_dtype(np.complex64, ROWS, WEIGHTS)),
}


def assert_left_alone(reason, fn, *args):
    (entry,) = decisions(fn, *args)
    assert entry.implementation == "xla"
    assert entry.reason.startswith("accelerate left it alone, because ")
    assert reason in entry.reason
    return entry


@pytest.mark.parametrize("reason", NO_GAIN)
def test_an_op_that_would_not_gain_is_left_alone_unless_a_kernel_is_named(reason):
    assert_left_alone(reason, *NO_GAIN[reason])
    with gm.options(implementation="cuda"):
        assert [x.implementation for x in decisions(*NO_GAIN[reason])] == ["cuda"]


@pytest.mark.parametrize("reason", IMPOSSIBLE)
@pytest.mark.parametrize("implementation", [None, "cuda"])
def test_an_op_that_no_kernel_can_run_is_left_alone(reason, implementation):
    with gm.options(implementation=implementation):
        assert_left_alone(reason, *IMPOSSIBLE[reason])


def test_accelerating_again_leaves_the_same_ops_alone():
    fn, *args = NO_GAIN["K is short"]
    assert_left_alone("K is short", gm.accelerate(fn), *args)


def test_the_options_can_rule_an_op_out():
    with gm.options(implementation="xla"):
        entry = assert_left_alone('the options name "xla"', layer, ROWS, WEIGHTS)
    assert entry.signature == "bfloat16[8192,4096] bfloat16[4096,4096] -> bfloat16[8192,4096]"
    with gm.options(implementation="pallas"):
        assert_left_alone("no Pallas kernel for indexing", add_rows, TABLE, IDS, ROWS)
        assert_left_alone("no Pallas kernel for convolutions", convolve, IMAGES, FILTERS)


def test_a_reason_gives_no_advice_that_is_meant_for_an_op_s_caller():
    with gm.options(implementation="cuda"):
        images, filters = spec(8, 16, 16, 3), spec(3, 3, 3, 32)
        entry = assert_left_alone("because the input has 3 channels", convolve, images, filters)
    assert "implementation" not in entry.reason


def test_a_parameter_that_only_xla_has():
    fn = functools.partial(lax.ragged_dot, out_sharding=jax.P())
    mesh = jax.make_mesh((1,), ("rows",), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        assert_left_alone("only XLA implements out_sharding", fn, FEW, spec(3, 4096, 8), SIZES)


def test_a_scatter_of_symbolic_or_sharded_arrays():
    def reasons(*args):
        jaxpr = jax.make_jaxpr(gm.accelerate(add_rows))(*args)
        return [x.params["reason"].partition("because ")[2] for x in jaxpr.eqns[-1:]]

    (rows,) = export.symbolic_shape("rows")
    assert reasons(spec(rows, 4096), IDS, ROWS) == ["the shapes are symbolic"]
    mesh = jax.make_mesh((2,), ("columns",), devices=jax.devices("cpu"))
    table, rows = (
        x.update(sharding=jax.NamedSharding(mesh, jax.P(None, "columns"))) for x in (TABLE, ROWS)
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        assert reasons(table, IDS, rows) == ["an array is sharded explicitly"]


def test_a_remark_changes_no_value_or_derivative():
    def everything(fn):
        return jax.vmap(jax.value_and_grad(fn), (0, None))

    def fn(x, w):
        return jnp.sin(jnp.dot(x, w, precision="highest")).sum()

    assert compare(fn, X.reshape(2, 4, 16), W, under=everything) == {"remark": 1}


def test_on_the_cpu_xla_runs_all_of_it():
    (entry,) = gm.explain(gm.accelerate(layer), *jax.device_put((X, W), jax.devices("cpu")[0]))
    assert (entry.op, entry.implementation) == ("fused_matmul", "xla")
    assert "the platform is cpu" in entry.reason


def test_xla_runs_an_epilogue_that_the_named_kernel_lacks():
    fn = gm.accelerate(lambda x, w: lax.lgamma(x @ w))
    with gm.options(arch="sm_90a", implementation="pallas"):
        (entry,) = gm.explain(fn, ROWS, WEIGHTS)
    assert entry.implementation == "pallas"
    assert "XLA runs the epilogue, because Mosaic GPU has no lgamma" in entry.reason
    with gm.options(arch="sm_80", implementation="pallas"), pytest.raises(gm.UnsupportedError):
        gm.explain(fn, ROWS, WEIGHTS)


def test_xla_converts_a_stored_operand_of_a_thin_product():
    def fn(x, w):
        return jnp.matmul(x, w, precision=lax.DotAlgorithmPreset.BF16_BF16_F32)

    (entry,) = decisions(fn, spec(65536, 4096, dtype=F32), spec(4096, 128))
    assert "XLA can convert the left operand" in entry.reason


def test_both_gradients_of_grouped_attention_s_scores_take_the_kernel():
    """If XLA made one, it would store the scores' cotangent in float32 beside our bfloat16."""

    def fn(q, k, v):
        # The residual keeps it from becoming our attention.
        attend = functools.partial(jax.nn.dot_product_attention, return_residual=True)
        return jax.vjp(attend, q, k, v, has_aux=True)[1](q)[:2]

    found = decisions(fn, spec(4, 2048, 32, 128), *[spec(4, 2048, 8, 128)] * 2)
    assert [x.implementation for x in found] == ["cuda"] * 4


def dequantized(x, scale):
    return x.astype(BF16) * jnp.broadcast_to(scale, x.shape)


def through_a_custom_rule(x, w):
    dot = jax.custom_jvp(jnp.matmul)
    dot.defjvps(lambda t, _, x, w: t @ w, lambda t, _, x, w: x @ t)
    return dot(x, w)


@pytest.mark.parametrize(
    "multiply",
    [jnp.matmul, jax.jit(lambda x, w: x @ w.T + w @ x), through_a_custom_rule],
    ids=["plainly", "in a jit", "in a custom rule"],
)
def test_products_that_xla_can_do_in_fp8_are_left_alone(multiply):
    def fn(x, w, scale):
        widen = jax.jit(lambda x: jnp.cumsum(scale)[0] * x.astype(BF16))
        return multiply(dequantized(x, scale), widen(w))

    fp8 = spec(4096, 4096, dtype=jnp.float8_e4m3fn)
    entries = decisions(fn, fp8, fp8, spec(1))
    assert entries
    assert all("hold fp8 values" in x.reason for x in entries)


def test_but_not_those_that_it_cannot():
    def fn(x, w, scales, wide):
        return dequantized(x, scales[:1]) @ dequantized(w, scales), wide @ w.astype(BF16)

    fp8 = spec(4096, 4096, dtype=jnp.float8_e4m3fn)
    assert [x.implementation for x in decisions(fn, fp8, fp8, spec(4096), WEIGHTS)] == ["cuda"] * 2


def test_projections_to_heads_write_them_as_attention_reads_them():
    def attend(x, w, out):
        q, k, v = (jnp.einsum("btd,dnh->bnth", x, y) for y in w)
        mixed = jax.nn.softmax(q @ k.mT) @ v
        return jnp.einsum("bnth,nhd->btd", mixed, out).sum(dtype=F32)

    arguments = spec(8, 256, 512), [spec(512, 8, 64)] * 3, spec(8, 64, 512)
    with gm.options(implementation="cuda"):
        found = decisions(jax.grad(attend, (0, 1, 2)), *arguments)
    assert not any("copied" in x.reason for x in found)
    assert not any(x.signature.endswith("-> bfloat16[8,8,256,64]") for x in found)

"""`accelerate` finds dequantise-then-multiply as people write it, and nothing else."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jax_gpumem as gm
from tests.accelerate.checks import compare, decisions, gradient, normal, ours
from tests.helpers import BF16, F16, F32, needs_cuda_tools, spec
from tests.quantized import reference
from tests.quantized.reference import E2M1, E4M3, E8M0, S4, S8, U4, codes

pytestmark = needs_cuda_tools
qwix = pytest.importorskip("qwix")

K, N, GROUP = 64, 32, 32
X, SCALES = normal(2, 3, K, dtype=BF16), reference.scales((K // GROUP, N), BF16)
V, Z, SIZES = codes((K, N), S4), codes(SCALES.shape, U4), np.int32([2, 0, 3])
EXPERTS = X.reshape(6, K), codes((3, K, N), S8), reference.scales((3, 2, N), BF16), SIZES


def in_groups(values, scales, zeros=0):
    grouped = values.astype(scales.dtype).reshape(*scales.shape[:-1], -1, scales.shape[-1])
    return ((grouped - zeros) * scales[..., None, :]).reshape(values.shape)


def spread(strip):
    return jnp.repeat(strip, GROUP, axis=0)


FOUND = {
    "reshaped": (lambda x, v, s: x @ in_groups(v, s), X, V, SCALES),
    "repeated, in float32": (
        lambda x, v, s: x @ (spread(s) * v.astype(F32)).astype(BF16),
        *(X, V, SCALES.astype(F32)),
    ),
    "stored in groups": (
        lambda x, v, s: x @ (v.astype(BF16) * s).reshape(K, N),
        *(X, V.reshape(2, GROUP, N), SCALES[:, None]),
    ),
    "transposed, with e8m0": (
        lambda x, v, s: x @ (v.astype(BF16) * spread(s.T).T.astype(BF16)).T,
        *(X, codes((N, K), E2M1), SCALES.T.astype(E8M0)),
    ),
    "integer zero points": (
        lambda x, v, s, z: x @ ((v.astype(S8) - spread(z).astype(S8)).astype(BF16) * spread(s)),
        *(X, V.view(U4), SCALES, Z),
    ),
    "a constant zero point": (lambda x, v, s: x @ in_groups(v, s, 8), X, V.view(U4), SCALES),
    "two factors, one of them computed": (
        lambda x, v, e, s: x @ (v.astype(F32) * jnp.exp2(spread(e) - 12.0) / s).astype(BF16),
        *(X, V, Z.astype(np.uint8), F32(3)),
    ),
    "a scale afterwards": (lambda x, v, s: x @ v.astype(BF16) * s, X, V.astype(S8), SCALES[0]),
    "mixed dtypes": (lambda x, v: lax.dot(x, v, preferred_element_type=F32), X[0], V.astype(S8)),
    "promoted to float32": (lambda x, v, s: x @ (v * s), X, V.astype(S8), SCALES[0].astype(F32)),
    "weights first": (lambda x, v, s: in_groups(v, s).T @ x, X[0].T, V, SCALES),
    "a vector": (
        lambda x, v, s: x @ (v.astype(F16) * s),
        X[0, 0].astype(F16),
        V.astype(E4M3),
        F16(0.3),
    ),
    "heads": (
        lambda x, v, s: jnp.einsum("btd,dnh->btnh", x, v.astype(BF16) * s),
        # On a GPU, plain XLA gives wrong values for int4 in this form.
        *(X, V.astype(S8).reshape(K, 2, 16), SCALES[:, :16]),
    ),
    "from bytes, in a jit": (
        lambda x, v, s: x @ jax.jit(in_groups)(lax.bitcast_convert_type(v, S4).reshape(K, N), s),
        *(X, codes((K, N // 2), S8), SCALES),
    ),
    "experts": (lambda x, v, s, sizes: lax.ragged_dot(x, in_groups(v, s), sizes), *EXPERTS),
}
NOT_FOUND = {
    "a difference that wraps": (
        lambda x, v, z: x @ (v - z).astype(BF16),
        *(X, codes((K, N), S8), codes((N,), S8, 1)),
    ),
    "a narrowing conversion": (lambda x, v: x @ v.astype(S4).astype(BF16), X, codes((K, N), S8)),
    "scales that interleave": (
        lambda x, v, s: x @ (v.astype(BF16) * jnp.tile(s, (GROUP, 1))),
        *(X, V, SCALES),
    ),
    "float32 weights": (lambda x, v, s: x @ in_groups(v, s), X, V, SCALES.astype(F32)),
    "float32 rows": (lambda x, v, s: x @ in_groups(v, s), X.astype(F32), V, SCALES),
    "rounded on the way": (lambda x, w: x @ w.astype(S8).astype(BF16), X, V.astype(BF16)),
    "an addend": (lambda x, v, s: x @ (in_groups(v, s) - s[0]), X, V, SCALES),
    "a divisor": (lambda x, v, s: x @ (spread(s) / v.astype(BF16)), X, V, SCALES),
    "one row of values": (
        lambda x, v, s: x @ (v.astype(BF16) * spread(s)),
        *(X, V[:1], SCALES),
    ),
}


def kernels_in(fn, *args):
    """Those that read narrow weights. A gradient's products have the op's name too."""
    ours = (x for x in gm.explain(fn, *args) if x.op.startswith("quantized"))
    return [x for x in ours if re.search(r" (u?int[48]|float[48]_\w+)\[", x.signature)]


@pytest.mark.parametrize("name", FOUND)
def test_found(takes_all, name):
    fn, *arrays = FOUND[name]
    assert len(kernels_in(gm.accelerate(fn), *arrays)) == 1
    assert sum(compare(fn, *arrays, tolerance=0.02).values()) == 1


@pytest.mark.parametrize(
    ("product", "dtype", "how"),
    [
        (qwix.dot, S8, {"channelwise_axes": [1]}),
        (
            qwix.dot,
            S4,
            {"channelwise_axes": [1], "tiled_axes": {0: GROUP}, "calibration_method": "minmax"},
        ),
        (qwix.dot, "mxfp4", {"channelwise_axes": [1], "tiled_axes": {0: GROUP}}),
        (qwix.ragged_dot, S4, {"channelwise_axes": [0, 2], "tiled_axes": {1: GROUP}}),
    ],
    ids=["int8", "int4 with zero points", "mxfp4", "experts"],
)
def test_qwix(takes_all, product, dtype, how):
    sizes = [SIZES] * (product is qwix.ragged_dot)
    weights = normal(*map(len, sizes), K, N, dtype=BF16)
    arrays = EXPERTS[0], jax.jit(lambda w: qwix.quantize(w, dtype, **how))(weights), *sizes
    assert len(kernels_in(gm.accelerate(product), *arrays)) == 1
    compare(product, *arrays, tolerance=0.02)


@pytest.mark.parametrize("name", NOT_FOUND)
def test_not_found(takes_all, name):
    fn, *arrays = NOT_FOUND[name]
    assert kernels_in(gm.accelerate(fn), *arrays) == []


def test_the_kernel_takes_a_gate_and_a_residual(place, simulated_kernels):
    def layer(x, gate, up, scales):
        return x[..., :N] + jax.nn.silu(x @ in_groups(gate, scales)) * (
            x @ in_groups(up, scales / 2)
        )

    assert compare(layer, X, V, V[::-1], SCALES, tolerance=0.02).keys() <= {
        "fused",
        "gate",
        "quantized_dot",
    }
    assert place != "simulated" or [x.split("_")[1] for x in simulated_kernels] == ["quantized"] * 2


@pytest.mark.parametrize("is_inside", [False, True], ids=["outside grad", "inside grad"])
def test_adapters_train_and_frozen_scales_get_no_gradient(takes_all, is_inside):
    def layer(x, values, scales, trained, adapter):
        hidden = x @ lax.stop_gradient(in_groups(values, scales)) + x @ adapter
        return hidden + x @ in_groups(values, trained)

    arrays = X, V, SCALES, SCALES[::-1], normal(K, N, dtype=BF16)
    fn, under = (layer, gradient) if is_inside else (gradient(layer), lambda fn: fn)
    compare(fn, *arrays, under=under, tolerance=0.05)
    assert len(kernels_in(under(gm.accelerate(fn)), *arrays)) == 2


@pytest.mark.parametrize("scale", [1e-10, 1e4])
def test_gradients_round_no_weight_that_the_product_does_not(takes_all, scale):
    def loss(x, values, scales):
        return jnp.sin(x @ (values * scales) / (128 * scale)).sum()

    arrays = X[0].astype(F16), codes((K, N), S8), SCALES[0].astype(F32) * F32(scale)
    compare(loss, *arrays, under=jax.grad, tolerance=2e-3)
    # On a GPU the plain program rounds its float32 weights to TF32.
    tolerance = 1e-5 if jax.default_backend() == "cpu" else 2e-3
    by_scales = functools.partial(jax.grad, argnums=2)
    assert "quantized_dot" in compare(loss, *arrays, under=by_scales, tolerance=tolerance)


@pytest.mark.parametrize(("name", "by"), [("a vector", 1), ("reshaped", 2)])
def test_a_product_can_be_transposed_by_its_values_or_its_scales(takes_all, name, by):
    fn, *arrays = FOUND[name]

    def transposed(fn):
        def function(*xs):
            linear = jax.linear_transpose(lambda y: fn(*xs[:by], y, *xs[by + 1 :]), xs[by])
            return linear(fn(*xs))

        return function

    compare(fn, *arrays, under=transposed, tolerance=0.07)


def test_checkify_reports_a_slice_that_the_scales_no_longer_need(takes_all):
    def fn(x, values, scale, start):
        scales = lax.dynamic_slice(jnp.full(2 * N, scale), [start], [N])
        return x @ (values.astype(BF16) * scales)

    checked = jax.jit(checkify.checkify(gm.accelerate(fn), checkify.index_checks))
    assert "out-of-bounds" in checked(X, V, SCALES[0, 0], 2 * N)[0].get()


def decoding(rows):
    return FOUND["reshaped"][0], spec(rows, 4096), spec(4096, 4096, dtype=S4), spec(32, 4096)


@pytest.mark.parametrize(("rows", "op"), [(16, "quantized_matmul"), (4096, "dot_general")])
def test_the_default_takes_few_rows(rows, op):
    assert [(x.op, x.implementation) for x in decisions(*decoding(rows))] == [(op, "cuda")]


@pytest.mark.parametrize(
    ("dequantised", "op"),
    [
        (lambda v, s: v * s / 127, "quantized_matmul"),
        (lambda v, s: v / s, "dot_general"),
        (lambda v, s: lax.stop_gradient(v / s) * 2, "dot_general"),
    ],
)
def test_the_default_takes_no_reciprocal_that_may_overflow(dequantised, op):
    args = spec(16, 4096), spec(4096, 4096, dtype=S8), spec(4096)
    (entry,) = decisions(lambda x, v, s: x @ dequantised(v.astype(BF16), s), *args)
    assert entry.op == op


def test_a_scan_over_4_bit_weights(takes_all):
    def model(x, values, scales):
        return lax.scan(lambda x, w: (jnp.tanh(x @ in_groups(*w)), x.sum()), x, (values, scales))

    arrays = X, codes((3, K, K), S4), reference.scales((3, 2, K), BF16)
    compare(model, *arrays, under=gradient, tolerance=0.05)
    assert "u8[3,64,32]" in str(jax.make_jaxpr(gm.accelerate(model))(*arrays))
    assert ours(gm.accelerate(model), *arrays) == {"fused": 1}

"""Norms of each attention head, which `accelerate` moves into the projection before them."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jax_gpumem as gm
from tests.accelerate.checks import EXACT, compare, equations, gradient, mapped, normal, ours
from tests.accelerate.test_rotary import by_halves, by_rotating_half, by_strides, mesh_of, slow
from tests.helpers import BF16, F16, F32, integers, needs_cuda_tools, spec
from tests.test_compiled_programs import compiled

by_name = pytest.mark.usefixtures("takes_all")


def by_flax(x, scale):
    return nn.RMSNorm(dtype=x.dtype).apply({"params": {"scale": scale}}, x)


def rounded_first(x, scale):
    """As in transformers."""
    wide = x.astype(jnp.promote_types(x.dtype, F32))
    normed = wide * lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-6)
    return scale.astype(x.dtype) * normed.astype(x.dtype)


def by_dividing(x, scale):
    return (x / jnp.sqrt(jnp.mean(x * x, -1)[..., None] + 1e-3) * (1 + scale)).astype(x.dtype)


def layer_norm(x, scale):
    return nn.LayerNorm(dtype=x.dtype).apply({"params": {"scale": scale, "bias": -scale}}, x)


def in_two_passes(x, scale):
    centred = (wide := x.astype(F32)) - wide.mean(-1, keepdims=True)
    normed = centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
    return (normed * scale).astype(x.dtype)


def unit(x, scale):
    """Its slope is infinite for a head of zeros."""
    length = jnp.linalg.norm(x.astype(F32), axis=-1, keepdims=True)
    return (x / (length + 1e-6) * scale).astype(x.dtype)


def unscaled(x, _):
    return by_flax(x, jnp.ones(x.shape[-1]))


def unrotated(x, *_):
    return x


def heads(norm, rotate, y, scale, cos, sin):
    y = y.reshape(*y.shape[:-1], -1, len(scale))
    return rotate(norm(y, scale), cos[:, None], sin[:, None])


def queries(norm, rotate, x, w, scales, *tables):
    return heads(norm, rotate, x @ w, scales[0], *tables)


def heads_first(norm, rotate, x, w, scales, *tables):
    y = (x @ w).reshape(*x.shape[:-1], -1, scales.shape[1]).swapaxes(-2, -3)
    return rotate(norm(y, scales[0]), *tables)


def three_sections(norm, rotate, x, w, scales, *tables):
    """The keys have one head, and so do the values."""
    q, k, v = jnp.split(x @ w, w.shape[1] - np.array([2, 1]) * scales.shape[1], -1)
    return heads(norm, rotate, q, scales[0], *tables), heads(norm, rotate, k, scales[1], *tables), v


def inputs(rows=(2, 70), count=5, size=64, dtype=BF16, depth=72):
    """The product is exact, so that every implementation normalises the same numbers."""
    angles = 8 * normal(rows[-1], size // 2)
    x, w = integers((*rows, depth), dtype, bound=1), integers((depth, count * size), dtype, 1, 1)
    return x, w, 1 + normal(2, size), np.cos(angles), np.sin(angles)


SMALL = inputs((2, 6), size=32)
LARGE = spec(4, 4096, 2048), spec(2048, 3072), spec(2, 128), *[spec(4096, 64)] * 2


def check_both_passes(function, *arguments):
    """An error from float32 may be twice the plain program's largest."""

    def both(cotangents, *arrays):
        results, pull_back = jax.vjp(lambda *xs: function(*xs, *arrays[3:]), *arrays[:3])
        return results, pull_back(cotangents)

    like = jax.eval_shape(function, *arguments)
    arguments = jax.tree.map(lambda x: normal(*x.shape, dtype=x.dtype), like), *arguments
    fast = gm.accelerate(both)
    found = [(x.op, x.implementation) for x in gm.explain(fast, *arguments)]
    assert found[:2] == [("normed_projection", "cuda"), ("head_norm", "cuda")]
    with jax.default_device(jax.devices("cpu")[0]):
        plain = jax.jit(both, compiler_options=EXACT)(*arguments)
        exact = jax.jit(both)(*jax.tree.map(lambda x: x.astype(F32), arguments))
    for each in zip(*map(jax.tree.leaves, (jax.jit(fast)(*arguments), plain, exact)), strict=True):
        actual, theirs, expected = (np.asarray(x, F32) for x in each)
        allowed = 2 * np.abs(theirs - expected).max() + 1e-5 * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=allowed)


@needs_cuda_tools
@pytest.mark.usefixtures("place")
@pytest.mark.parametrize(
    ("layer", "norm", "rotate", "sizes"),
    [
        (three_sections, by_flax, by_halves, {"rows": (2, 35)}),
        slow(heads_first, rounded_first, by_rotating_half, {"size": 128, "count": 3}),
        slow(three_sections, by_dividing, by_strides, {"size": 32}),
        slow(three_sections, rounded_first, by_strides, {"dtype": F16}),
        slow(queries, layer_norm, by_strides, {"count": 35, "rows": (9,)}),
        slow(three_sections, in_two_passes, unrotated, {"size": 128, "rows": (1, 131)}),
        slow(queries, by_flax, unrotated, {"size": 32, "count": 2, "rows": (1,)}),
        slow(three_sections, unscaled, by_halves, {"size": 128, "count": 11, "rows": (3, 5)}),
    ],
)
def test_the_kernels(layer, norm, rotate, sizes):
    check_both_passes(functools.partial(layer, norm, rotate), *inputs(**sizes))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("norm", "rotate", "size"), [(by_flax, by_halves, 128), (layer_norm, by_strides, 64)]
)
def test_the_default_on_many_tiles(norm, rotate, size):
    function = functools.partial(three_sections, norm, rotate)
    check_both_passes(function, *inputs((3, 1500), 2560 // size + 1, size, depth=1024))


@needs_cuda_tools
@pytest.mark.parametrize("norm", [by_flax, slow(rounded_first), slow(layer_norm)])
def test_the_forward_pass_stores_only_its_result_and_spills_nothing(norm, built):
    with gm.options(arch="sm_90a", implementation="cuda"):
        fast = gm.accelerate(functools.partial(queries, norm, by_rotating_half))
        program = compiled(fast, *LARGE)
    assert program.memory_analysis().temp_size_in_bytes < 2**24  # The result has 96 MiB.
    assert len(built) == 1


@needs_cuda_tools
@pytest.mark.slow
@pytest.mark.parametrize("norm", [by_flax, layer_norm])
def test_training_spills_nothing(norm, built):
    def both(cotangent, *arrays):
        layer = functools.partial(queries, norm, by_rotating_half)
        y, pull_back = jax.vjp(lambda *xs: layer(*xs, *arrays[3:]), *arrays[:3])
        return y, pull_back(cotangent)

    with gm.options(arch="sm_90a", implementation="cuda"):
        compiled(gm.accelerate(both), spec(4, 4096, 24, 128), *LARGE)
    assert any("gpumem_norm_heads_gradient" in x.ptx for x in built)


def with_norm(norm):
    return functools.partial(queries, norm, by_halves)


def divided_by(statistic):
    return with_norm(
        lambda x, scale: (x * scale / (1 + statistic(x.astype(F32) ** 2))).astype(BF16)
    )


def norms_apart(x, w, scales, *tables):
    q, v, k = jnp.split(x @ w, [64, 128], -1)
    return *(heads(by_flax, by_halves, y, scales[0], *tables) for y in (q, k)), v


def two_norms(x, w, scales, *tables):
    q, k = jnp.split(x @ w, [64], -1)
    pairs = (by_flax, q), (by_dividing, k)
    return [heads(norm, by_halves, y, scales[0], *tables) for norm, y in pairs]


def with_its_sums(x, w, scales, *_):
    y = (x @ w).reshape(2, 6, 5, 32)
    sums = (y * y).sum(-1, keepdims=True)
    return (y / sums * scales[0]).astype(BF16), sums


LEFT_ALONE = {
    "a sum over all heads": divided_by(lambda y: y.sum((-1, -2), keepdims=True)),
    "a sum over the heads": divided_by(lambda y: y.sum(-2, keepdims=True)),
    "a sum over the tokens": divided_by(lambda y: y.sum(1, keepdims=True)),
    "a sum over half a head": divided_by(lambda y: y[..., :16].sum(-1, keepdims=True)),
    "a sum of every other feature": divided_by(lambda y: y[..., ::2].sum(-1, keepdims=True)),
    "another head's sum": divided_by(lambda y: y[:, :, ::-1].sum(-1, keepdims=True)),
    "the first head's sum": divided_by(lambda y: y.sum(-1, keepdims=True)[:, :, :1]),
    "another token's sum": divided_by(lambda y: y.sum(-1, keepdims=True)[:, ::-1]),
    "a weighted sum": divided_by(lambda y: (y * jnp.arange(32)).sum(-1, keepdims=True)),
    "a sum of two features' product": divided_by(
        lambda y: (y * y[..., ::-1]).sum(-1, keepdims=True)
    ),
    "a largest feature": divided_by(lambda y: y.max(-1, keepdims=True)),
    "a sum with no gradient": divided_by(lambda y: lax.stop_gradient(y.sum(-1, keepdims=True))),
    "three sums": divided_by(lambda y: sum((y + i).sum(-1, keepdims=True) for i in range(3))),
    "a scale for each head": with_norm(
        lambda x, scale: by_flax(x, scale) * jnp.arange(5, dtype=BF16)[:, None]
    ),
    "the sums are stored too": with_its_sums,
    "the values lie between": norms_apart,
    "norms that differ": two_norms,
    "a norm of whole rows": lambda x, w, *rest: with_norm(by_flax)(x, w[:, :32], *rest),
}


@by_name
@pytest.mark.parametrize("function", LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_what_is_left_alone(function):
    assert {"rotate", "rotary_dot"}.isdisjoint(compare(function, *SMALL, tolerance=1e-2))


@by_name
def test_sums_in_float16_are_left_alone():
    arguments = inputs((2, 6), size=32, dtype=F16)
    assert "rotary_dot" in ours(gm.accelerate(with_norm(by_flax)), *arguments)
    assert "rotary_dot" not in ours(gm.accelerate(with_norm(by_dividing)), *arguments)


@by_name
def test_a_tangent_by_the_scale_alone_is_finite_for_a_token_of_zeros():
    def by_scale(fn):
        return lambda x, w, s, *rest: jax.jvp(lambda s: fn(x, w, s, *rest), (s,), (s,))

    x, *rest = SMALL
    arguments = np.where(np.arange(6)[:, None] == 3, 0, x).astype(BF16), *rest
    assert "rotate" in compare(with_norm(unit), *arguments, under=by_scale, tolerance=2e-2)


def of_weights(function):
    """Only the first three arguments are differentiated."""
    return lambda *xs: lax.optimization_barrier(function(*xs, *SMALL[3:]))


def rotations_in(function, *arguments):
    """What each does with the kept array."""
    jaxpr = jax.jit(gm.accelerate(function)).trace(*arguments).jaxpr
    return [x.params["rotation"].kept for x in equations(jaxpr) if "rotation" in x.params]


@by_name
@pytest.mark.parametrize("norm", [by_flax, rounded_first, by_dividing, layer_norm, in_two_passes])
def test_each_pass_is_one_op(norm):
    function = gradient(of_weights(functools.partial(three_sections, norm, by_halves)))
    found = compare(function, *SMALL[:3], tolerance=2e-2)
    assert (found["rotary_dot"], found["rotate"]) == (1, 1)


@by_name
def test_only_a_pass_that_is_differentiated_keeps_the_features():
    function = of_weights(with_norm(by_flax))
    assert rotations_in(function, *SMALL[:3]) == [None]
    assert rotations_in(gradient(function), *SMALL[:3]) == ["written", "read"]
    assert rotations_in(gradient(jax.checkpoint(function)), *SMALL[:3]) == [None, "written", "read"]


def by_one(argument):
    return lambda fn: jax.grad(lambda *xs: jnp.sin(fn(*xs)[0].astype(F32)).sum(), argument)


def _tangent(fn):
    return lambda *xs: jax.jvp(fn, xs, tuple(x[::-1] for x in xs))


def _on_each_shard(fn):
    specs = jax.P("x"), jax.P(), jax.P()
    return jax.shard_map(fn, mesh=mesh_of(2), in_specs=specs, out_specs=jax.P("x"))


TRANSFORMATIONS = {
    "grad": gradient,
    "grad of one section by the rows": by_one(0),
    "grad of one section by the scales": by_one(2),
    "second order": lambda fn: gradient(gradient(fn)),
    "jvp": _tangent,
    "jvp of grad": lambda fn: _tangent(gradient(fn)),
    "remat": lambda fn: gradient(jax.checkpoint(fn, policy=gm.dots_saveable)),
    "vmap of grad": lambda fn: mapped((1, None, None))(gradient(fn)),
    "grad of vmap": lambda fn: gradient(mapped((None, None, 1))(fn)),
    "shard_map": lambda fn: gradient(_on_each_shard(fn)),
    "checkify": lambda fn: lambda *xs: checkify.checkify(gradient(fn), checkify.nan_checks)(*xs)[1],
}


@by_name
@pytest.mark.parametrize("is_inside", [False, slow(True)])
@pytest.mark.parametrize("under", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_transformations(under, is_inside):
    function = of_weights(functools.partial(three_sections, by_flax, by_halves))
    assert "rotary_dot" in ours(gm.accelerate(function), *SMALL[:3])
    if is_inside:
        compare(under(function), *SMALL[:3], tolerance=4e-2)
    else:
        compare(function, *SMALL[:3], under=under, tolerance=4e-2)


@by_name
def test_a_gradient_by_the_angles_too():
    function = gradient(lambda *xs: lax.optimization_barrier(with_norm(by_flax)(*xs)))
    assert "rotate" in compare(function, *SMALL, tolerance=2e-2)


@by_name
def test_its_kind_is_apart_from_a_lone_rotary_embedding_s():
    def found(**keywords):
        return ours(gm.accelerate(with_norm(by_flax), **keywords), *SMALL)

    assert "rotary_dot" in found(skip="rotary_embedding")
    assert {"rotate", "rotary_dot"}.isdisjoint(found(skip="head_norm"))


def attention(norms, x, scales, cos, sin, *weights):
    q, k, v = (x @ w.astype(BF16) for w in weights)
    q, k = (
        heads(norm, by_halves, y, *own, cos, sin)
        for norm, y, *own in zip(norms, (q, k), scales, strict=True)
    )
    return jax.nn.dot_product_attention(q, k, v.reshape(k.shape), is_causal=True)


@by_name
@pytest.mark.parametrize(
    ("norms", "is_merged"), [((by_flax, by_flax), True), ((by_flax, by_dividing), False)]
)
def test_the_three_projections_are_merged_if_their_norms_are_alike(norms, is_merged):
    x, _, *rest = SMALL
    weights = [normal(72, width, seed=i) / 4 for i, width in enumerate((128, 64, 64))]
    found = compare(functools.partial(attention, norms), x, *rest, *weights, tolerance=2e-2)
    assert (found["rotary_dot"], found.get("dot", 0)) == ((1, 0) if is_merged else (2, 1))


@by_name
def test_a_tangent_by_the_values_weights_alone_is_finite_for_a_token_of_zeros():
    def by_the_last(fn):
        return lambda *xs: jax.jvp(lambda w: fn(*xs[:-1], w), xs[-1:], xs[-1:])

    x, _, *rest = SMALL
    x = np.where(np.arange(6)[:, None] == 3, 0, x).astype(BF16)
    weights = [normal(72, width, seed=i) / 4 for i, width in enumerate((128, 64, 64))]
    function = functools.partial(attention, (unit, unit))
    found = compare(function, x, *rest, *weights, under=by_the_last, tolerance=2e-2)
    assert found["rotary_dot"] == 2

"""Rotary embeddings, which `accelerate` moves into the projection before them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_gpumem as gm
from tests.accelerate.checks import EXACT, compare, decisions, gradient, mapped, ours
from tests.cuda_tools import disassembled
from tests.helpers import BF16, F16, F32, assert_same, integers, needs_cuda_tools, spec
from tests.test_compiled_programs import compiled


def by_halves(x, cos, sin):
    low, high = jnp.split(x, 2, -1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1, x.dtype)


def by_rotating_half(x, cos, sin):
    """As in transformers. Each half has its own entries here, so that a mix-up shows."""
    half = x.shape[-1] // 2
    cos, sin = (jnp.concatenate([y, y + 1], -1).astype(x.dtype) for y in (cos, sin))
    return x * cos + jnp.concatenate([-x[..., half:], x[..., :half]], -1) * sin


def by_strides(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    pairs = jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
    return pairs.reshape(x.shape).astype(x.dtype)


def by_an_axis_of_two(x, cos, sin):
    low, high = jnp.unstack(x.reshape(*x.shape[:-1], 2, -1).astype(F32), axis=-2)
    halves = jnp.stack([low * cos - high * sin, high * cos + low * sin], -2)
    return halves.astype(x.dtype).reshape(x.shape)


def heads_of(y, cos):
    return y.reshape(*y.shape[:-1], -1, 2 * cos.shape[-1])


def queries(rotate, x, w, cos, sin):
    return rotate(heads_of(x @ w, cos), cos[..., None, :], sin[..., None, :])


def heads_first(rotate, x, w, cos, sin):
    return rotate(heads_of(x @ w, cos).swapaxes(-2, -3), cos, sin)


def stored_transposed(rotate, x, w, cos, sin):
    return queries(rotate, x, jax.lax.optimization_barrier(w.T).T, cos, sin)


def three_sections(rotate, x, w, cos, sin):
    """The values lie between the others, and the keys have other tables."""
    size, cos, sin = 2 * cos.shape[-1], cos[..., None, :], sin[..., None, :]
    q, v, k = (heads_of(y, cos) for y in jnp.split(x @ w, [3 * size, 4 * size], -1))
    return rotate(q, cos, sin), v, rotate(k, sin, cos)


def inputs(rows=(2, 70), heads=5, size=64, positions=None, dtype=BF16, depth=72):
    tables = (integers((*(positions or rows[-1:]), size // 2), F32, seed) for seed in (2, 3))
    return integers((*rows, depth), dtype), integers((depth, heads * size), dtype, 1), *tables


def check_both_passes(function, *arguments):
    def both(cotangents, x, w, *tables):
        results, pull_back = jax.vjp(lambda x, w: function(x, w, *tables), x, w)
        return results, pull_back(cotangents)

    like = jax.eval_shape(function, *arguments)
    arguments = jax.tree.map(lambda x: integers(x.shape, x.dtype, 4), like), *arguments
    fast = gm.accelerate(both)
    found = [(x.op, x.implementation) for x in gm.explain(fast, *arguments)]
    assert found[:2] == [("rotary_projection", "cuda"), ("rotary_embedding", "cuda")]
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(both, compiler_options=EXACT)(*arguments)
    assert_same(jax.jit(fast)(*arguments), expected)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@needs_cuda_tools
@pytest.mark.usefixtures("place")
@pytest.mark.parametrize(
    ("layer", "rotate", "sizes"),
    [
        (three_sections, by_halves, {}),
        slow(queries, by_strides, {"size": 128, "heads": 2, "positions": (2, 70)}),
        slow(three_sections, by_strides, {"size": 32, "dtype": F16}),
        slow(queries, by_strides, {"heads": 35, "rows": (9,)}),
        slow(heads_first, by_rotating_half, {"size": 128, "heads": 3}),
        slow(heads_first, by_an_axis_of_two, {"size": 32, "rows": (1, 131)}),
        slow(stored_transposed, by_halves, {"rows": (5, 3), "heads": 1}),
        slow(queries, by_halves, {"rows": (3, 50), "positions": (3, 1)}),
        slow(queries, by_halves, {"rows": (40,), "positions": (1,)}),
    ],
)
def test_the_kernels(layer, rotate, sizes):
    check_both_passes(functools.partial(layer, rotate), *inputs(**sizes))


@pytest.mark.gpu
@pytest.mark.parametrize(("rotate", "size"), [(by_halves, 64), (by_strides, 128)])
def test_the_default_on_many_tiles(rotate, size):
    function = functools.partial(three_sections, rotate)
    check_both_passes(function, *inputs((3, 1500), 2560 // size + 1, size, depth=1024))


LARGE = spec(4, 4096, 2048), spec(2048, 3072), *[spec(4096, 32, dtype=F32)] * 2


@needs_cuda_tools
@pytest.mark.parametrize(("rotate", "size"), [(by_halves, 64), slow(by_rotating_half, 128)])
def test_it_stores_the_product_once_and_spills_nothing(rotate, size, built, tmp_path):
    tables = [spec(4096, size // 2, dtype=F32)] * 2
    with gm.options(arch="sm_90a", implementation="cuda"):
        program = compiled(gm.accelerate(functools.partial(queries, rotate)), *LARGE[:2], *tables)
    assert program.memory_analysis().temp_size_in_bytes < 2**24  # The result has 96 MiB.
    (kernel,) = built
    assert "HGMMA" in disassembled(kernel.cubin, tmp_path).sass


def mesh_of(count):
    cpus = jax.devices("cpu")[:count]
    return jax.make_mesh((count,), ("x",), (jax.sharding.AxisType.Auto,), devices=cpus)


def rotates_in_the_product(function, *arguments):
    return "rotary_dot" in ours(gm.accelerate(function), *arguments)


def with_queries(change):
    """`change` gets the heads and the tables."""
    return functools.partial(queries, change)


def partly(x, cos, sin):
    return jnp.concatenate([by_halves(x[..., :32], cos[..., :16], sin[..., :16]), x[..., 32:]], -1)


def into_halves(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return jnp.concatenate([even * cos - odd * sin, odd * cos + even * sin], -1, x.dtype)


def two_ways(x, w, cos, sin):
    q, k = (heads_of(y, cos) for y in jnp.split(x @ w, [128], -1))
    return by_halves(q, cos[:, None], sin[:, None]), by_strides(k, cos[:, None], sin[:, None])


def across_tiles(x, w, cos, sin):
    _, q, _ = jnp.split(x @ w, [32, 288], -1)
    return by_halves(heads_of(q, cos), cos[:, None], sin[:, None])


LEFT_TO_XLA = {
    "the heads are also stored as they were": with_queries(lambda x, *t: (x, by_halves(x, *t))),
    "only a part of each head": with_queries(partly),
    "the pairs move": with_queries(into_halves),
    "the heads move": with_queries(lambda x, *t: by_halves(x[:, :, ::-1], *t)),
    "the tokens move": with_queries(lambda x, *t: by_halves(x[:, ::-1], *t)),
    "a float32 result": with_queries(lambda x, *t: by_halves(x.astype(F32), *t)),
    "tables for each head": with_queries(
        lambda x, cos, sin: by_halves(x, cos + jnp.arange(5)[:, None], sin)
    ),
    "tables from the product": with_queries(
        lambda x, cos, sin: by_halves(x, x[:, :, :1, :32], sin)
    ),
    "tables from its sums": with_queries(
        lambda x, cos, sin: by_halves(x, cos * x.max((2, 3), keepdims=True), sin)
    ),
    "a half of zeros": with_queries(
        lambda x, cos, _: jnp.concatenate([x[..., :32] * cos, jnp.zeros((2, 70, 5, 32))], -1, BF16)
    ),
    "integers": lambda x, w, cos, sin: queries(
        by_halves, x.astype("int16"), w.astype("int16"), cos, sin
    ),
    "sections that differ": two_ways,
    "heads across two tiles": across_tiles,
    "heads across two rows": lambda x, w, cos, sin: by_halves(
        (x @ w[:, :32]).reshape(2, 35, 64), cos[:35], sin[:35]
    ),
}


@pytest.mark.usefixtures("takes_all")
@pytest.mark.parametrize("function", LEFT_TO_XLA.values(), ids=LEFT_TO_XLA)
def test_what_is_left_to_xla(function):
    assert {"rotate", "rotary_dot"}.isdisjoint(compare(function, *inputs(), tolerance=0))


@pytest.mark.parametrize(
    ("arch", "devices", "tokens", "expected"),
    [
        ("sm_90a", 1, 512, True),
        ("sm_90a", 1, 8, False),
        ("sm_90a", 2, 512, False),
        ("sm_80", 1, 512, False),
    ],
)
def test_the_default_needs_many_tokens_on_one_hopper(arch, devices, tokens, expected):
    with gm.options(arch=arch), jax.set_mesh(mesh_of(devices)):
        arguments = jax.device_put(inputs((2, tokens), depth=512), jax.P())
        assert rotates_in_the_product(with_queries(by_halves), *arguments) == expected


@needs_cuda_tools
def test_the_product_makes_its_own_choice_where_the_kernel_cannot_serve():
    def function(x, w, cos, sin):
        return queries(by_halves, x.swapaxes(0, 1), w, cos, sin)

    arguments = spec(4096, 4, 2048), *LARGE[1:]
    with gm.options(implementation="cuda"):
        assert rotates_in_the_product(function, *arguments)
        found = [(x.op, x.implementation) for x in decisions(function, *arguments)]
    assert found == [("dot_general", "cuda"), ("rotary_embedding", "cuda")]


def stored(rotate):
    """Or XLA would compute it within the loss."""
    return lambda *arguments: jax.lax.optimization_barrier(rotate(*arguments))


def squared(x, cos, sin):
    low, high = jnp.split(x, 2, -1)
    return jnp.concatenate([low * high * cos, high * sin], -1, x.dtype)


def shifted(x, cos, sin):
    low, high = jnp.split(x, 2, -1)
    return jnp.concatenate([high * cos + sin, low + 1], -1, x.dtype)


def one_half_twice(x, cos, sin):
    low, high = jnp.split(x, 2, -1)
    return jnp.concatenate([low * cos + jnp.sign(high), low * sin], -1, x.dtype)


@pytest.mark.usefixtures("takes_all")
@pytest.mark.parametrize(
    ("rotate", "is_linear"),
    [(by_halves, True), (shifted, True), (one_half_twice, True), (squared, False)],
)
def test_only_a_linear_derivative_is_a_rotation(rotate, is_linear):
    x, w, cos, sin = inputs((2, 6), size=32)
    function = gradient(functools.partial(queries, stored(rotate), cos=cos / 8, sin=sin / 8))
    found = compare(function, x / 8, w / 8, tolerance=2e-2)
    assert ("rotary_dot" in found, found["rotate"]) == (is_linear, 1)


@pytest.mark.usefixtures("takes_all")
@pytest.mark.parametrize("under", [gradient, lambda fn: gradient(gradient(fn))], ids=["1", "2"])
def test_derivatives_by_the_tables_and_of_second_order(under):
    arguments = (x / 8 for x in inputs((2, 6), size=32))
    assert "rotate" in compare(under(with_queries(stored(by_strides))), *arguments, tolerance=5e-2)


@pytest.mark.usefixtures("takes_all")
@pytest.mark.parametrize("by", [(0, 1), (0, 2)], ids=["the operands", "a table"])
def test_a_section_with_no_cotangent_passes_nothing_back(by):
    def function(x, w, cos, sin):
        q, k = (heads_of(y, cos) for y in jnp.split(x @ w, [64], -1))
        return by_halves(q, cos[:, None], 1 + cos[:, None]), by_halves(
            k, cos[:, None], sin[:, None]
        )

    def under(fn):
        return jax.grad(lambda *xs: fn(*xs)[0].astype(F32).sum(), by)

    x, w, cos, sin = inputs((2, 6), size=32)
    assert "rotate" in compare(function, x, w, cos, sin + np.inf, under=under, tolerance=2e-2)
    assert all(np.isfinite(y).all() for y in under(function)(x, w, cos, sin + np.inf))


@pytest.mark.usefixtures("takes_all")
@pytest.mark.parametrize("which", [0, 2], ids=["the rows", "a table"])
def test_vmap_over_an_explicit_axis_of_one_device(which):
    arguments, axes = [*inputs((2, 6), size=32)], [None] * 4
    arguments[which], axes[which] = np.stack([arguments[which], -arguments[which]]), 0
    with jax.set_mesh(jax.make_mesh((1,), ("x",), devices=jax.devices("cpu")[:1])):
        arguments = jax.device_put(arguments, [jax.P() if i is None else jax.P("x") for i in axes])
        under = functools.partial(jax.vmap, in_axes=tuple(axes))
        compare(with_queries(by_halves), *arguments, under=under, tolerance=0)


def test_a_slice_of_an_array_with_a_symbolic_size_beside_a_product():
    def function(x, w, c):
        return jnp.concatenate([x @ w, jax.lax.slice_in_dim(c, -1, None)])

    arguments = integers((4, 16)), integers((16, 160)), integers((3, 160))
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 160"), BF16)
    fast = jax.jit(gm.accelerate(function))
    exported = jax.export.export(fast, platforms=["cpu"])(*arguments[:2], like)
    assert_same(exported.call(*arguments), jax.jit(function)(*arguments))


@pytest.mark.usefixtures("takes_all")
def test_tables_that_numpy_made():
    x, w, cos, sin = inputs((2, 6))
    function = functools.partial(queries, by_halves, cos=np.asarray(cos), sin=np.asarray(sin))
    assert compare(function, x, w, tolerance=0) == {"rotary_dot": 1}


@pytest.mark.usefixtures("takes_all")
@pytest.mark.parametrize("sharded", [(0,), (2, 3)])
def test_on_an_explicit_axis_of_one_device(sharded):
    with jax.set_mesh(jax.make_mesh((1,), ("x",), devices=jax.devices("cpu")[:1])):
        specs = [jax.P("x") if i in sharded else jax.P() for i in range(4)]
        compare(with_queries(by_halves), *jax.device_put([*inputs((2, 6))], specs), tolerance=0)


@pytest.mark.usefixtures("takes_all")
def test_scopes_and_kinds():
    def function(x, w, cos, sin):
        return queries(jax.named_call(by_halves, name="rope"), x, w, cos, sin)

    assert "fused[rope]" in jax.jit(gm.accelerate(function)).lower(*inputs()).as_text(
        debug_info=True
    )
    for keywords in {"skip": "rotary_embedding"}, {"skip_scopes": "rope"}:
        assert ours(gm.accelerate(function, **keywords), *inputs()) == {"dot": 1}


def _transposed(fn):
    return lambda x, *rest: jax.linear_transpose(lambda x: fn(x, *rest), x)(fn(x, *rest))


def _on_each_shard(fn):
    mesh = mesh_of(2)
    return jax.shard_map(fn, mesh=mesh, in_specs=(jax.P("x"), *[jax.P()] * 3), out_specs=jax.P("x"))


TRANSFORMATIONS = {
    "none": lambda fn: fn,
    "grad": gradient,
    "remat": lambda fn: gradient(jax.checkpoint(fn, policy=gm.dots_saveable)),
    "transposition": _transposed,
    "vmap of the rows": mapped((1, None, None, None)),
    "vmap of a table": mapped((None, None, 2, None)),
    "shard_map": _on_each_shard,
    "checkify": lambda fn: lambda *xs: checkify.checkify(fn, checkify.float_checks)(*xs)[1],
}


@pytest.mark.usefixtures("takes_all")
@pytest.mark.parametrize("rotate", [by_halves, slow(by_strides)])
@pytest.mark.parametrize("under", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_later_transformations(under, rotate):
    function, arguments = functools.partial(three_sections, rotate), inputs((2, 6), size=32)
    assert rotates_in_the_product(function, *arguments)
    compare(function, *arguments, under=under, tolerance=2e-2)


@pytest.mark.usefixtures("takes_all")
def test_checkify_sees_a_nan_that_the_rotation_makes():
    x, w, cos, sin = inputs((2, 6), size=32)
    checked = checkify.checkify(gm.accelerate(with_queries(by_halves)), checkify.nan_checks)
    assert checked(x, w, cos, sin)[0].get() is None
    assert "nan" in checked(0 * x, w, cos + np.inf, sin)[0].get()

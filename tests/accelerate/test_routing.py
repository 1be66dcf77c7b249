"""Gathers and scatter-adds whose indices come from an `argsort`, as in an expert layer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jax_gpumem as gm
from tests.accelerate.checks import compare, decisions, equations, gradient, normal, ours
from tests.accelerate.test_rotary import mesh_of
from tests.helpers import BF16, F32, assert_same, integers, needs_cuda_tools, on_cpu, spec
from tests.test_compiled_programs import compiled

by_name = pytest.mark.usefixtures("takes_all")

TOKENS, VISITS, EXPERTS = 6, 3, 4
ROWS = TOKENS * VISITS
CHOICES = np.random.default_rng(0).integers(EXPERTS, size=ROWS, dtype=np.int32)
X = normal(TOKENS, 16)


def there_and_back(indices_of, x, choices):
    """The rows are scaled by their places, so that no two can be exchanged unseen."""
    ids = indices_of(jnp.argsort(choices), choices)
    rows = x[ids] * jnp.arange(1.0, len(ids) + 1)[:, None]
    return jnp.cos(x).at[ids].add(rows)


def inverted(order):
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))


BALANCED = {
    "a quotient": lambda order, _: order // VISITS,
    "a remainder": lambda order, _: order % TOKENS,
    "a repeated range": lambda order, _: jnp.repeat(jnp.arange(TOKENS), VISITS)[order],
    "a tiled range": lambda order, _: jnp.tile(jnp.arange(TOKENS), VISITS)[order],
    "a table of NumPy's": lambda order, _: jnp.asarray(np.arange(ROWS) // VISITS)[order],
    "counted from the end": lambda order, _: order // VISITS - TOKENS,
    "a second argsort": lambda order, _: jnp.argsort(order) // VISITS,
    "a scattered inverse": lambda order, _: inverted(order) // VISITS,
    "sorted with keys": lambda _, keys: lax.sort_key_val(keys, jnp.arange(ROWS))[1] // VISITS,
    "narrow integers": lambda order, _: order.astype("uint8") // VISITS,
}
UNBALANCED = {
    "an input": lambda _, choices: choices,
    "the sorted keys": lambda _, choices: jnp.sort(choices),
    "too small a divisor": lambda order, _: order // (VISITS - 1),
    "too large a divisor": lambda order, _: order // (VISITS + 1),
    "a part of the order": lambda order, _: order[:12] // 2,
    "a divisor that is an input": lambda order, choices: order // (choices[0] + 1),
    "positions added": lambda order, _: (order + jnp.arange(ROWS)) % TOKENS,
    "two orders": lambda order, _: (order + jnp.argsort(order)) % TOKENS,
    "an overflow": lambda order, _: (order.astype("int8") * 16).astype("int32") // (16 * VISITS),
    "a quotient of negative numbers": lambda order, _: lax.div(order - 3, VISITS) + 1,
    "orders of rows": lambda _, choices: jnp.argsort(choices.reshape(3, 6)).ravel() // VISITS,
    "each row twice": lambda order, _: (order[:, None] // 3 * np.ones((1, 2), "int32")).ravel(),
    "a product that widens": lambda order, _: (
        lax.mul(order.astype("uint8"), np.uint8(129), out_dtype=np.int32) % 128 // VISITS
        + lax.mul(order.astype("uint8"), np.uint8(128), out_dtype=np.int32) // 256
    ),
    "a scatter that misses": lambda order, _: inverted(order // 2) // VISITS,
    "a scatter that adds": lambda order, _: order.at[order].add(jnp.arange(ROWS)) % TOKENS,
    "a table that is too short": lambda order, _: (jnp.arange(12) // VISITS)[order],
}


@by_name
@pytest.mark.parametrize("indices_of", BALANCED.values(), ids=BALANCED)
def test_neither_pass_scatters_rows(indices_of):
    function = gradient(functools.partial(there_and_back, indices_of))
    assert compare(function, X, CHOICES) == {"route": 4}


@by_name
@pytest.mark.parametrize("indices_of", UNBALANCED.values(), ids=UNBALANCED)
def test_indices_that_may_not_name_each_token_equally_often(indices_of):
    assert "route" not in compare(functools.partial(there_and_back, indices_of), X, CHOICES)


@by_name
@pytest.mark.parametrize("dtype", [BF16, jnp.float8_e4m3fn])
def test_narrow_rows_need_no_promotion(dtype):
    def function(rows, choices):
        return jax.ops.segment_sum(rows, jnp.argsort(choices) // VISITS, TOKENS)

    with jax.numpy_dtype_promotion("strict"):
        compare(function, integers((ROWS, 16), F32, bound=2).astype(dtype), CHOICES, tolerance=0)


REPEATS = {
    "each row": (lambda x: jnp.repeat(x, VISITS, 0), TOKENS),
    "all the rows": (lambda x: jnp.tile(x, (VISITS, 1)), ROWS),
    "each column": (lambda x: jnp.repeat(x, VISITS, 1).reshape(ROWS, -1), ROWS),
    "one row": (lambda x: jnp.repeat(jnp.broadcast_to(x[0], x.shape), VISITS, 0), TOKENS),
    "into other rows": (lambda x: jnp.repeat(x, 2 * VISITS, 0).reshape(ROWS, -1), ROWS),
}


@by_name
@pytest.mark.parametrize(("repeat", "rows"), REPEATS.values(), ids=REPEATS)
def test_only_repeated_rows_are_gathered_from_where_they_came(repeat, rows):
    def function(x, choices):
        return repeat(x)[jnp.argsort(choices)] * jnp.arange(ROWS)[:, None]

    jaxpr = jax.jit(gm.accelerate(function)).trace(X, CHOICES).jaxpr
    (route,) = (x for x in equations(jaxpr) if x.primitive.name == "gpumem_route")
    assert route.invars[0].aval.shape[0] == rows
    compare(gradient(function), X, CHOICES)


def layer(x, gate, up, down, shares, choices, unsorts=False):
    order, sizes = jnp.argsort(choices), jnp.bincount(choices, length=len(gate))
    visits = len(order) // len(x)
    rows = jnp.repeat(x, visits, 0)[order] if unsorts else jnp.take(x, order // visits, 0)
    hidden = jax.nn.relu(lax.ragged_dot(rows, gate, sizes)) * lax.ragged_dot(rows, up, sizes)
    y = lax.ragged_dot(hidden, down, sizes)
    if unsorts:
        return (y[jnp.argsort(order)] * shares[:, None]).reshape(len(x), visits, -1).sum(1)
    return jax.ops.segment_sum(y * shares[order, None], order // visits, len(x))


def layer_shapes(tokens, width, hidden, experts, visits):
    up = experts, width, hidden
    return (tokens, width), up, up, (experts, hidden, width), (tokens * visits,)


def sparse_inputs(tokens, width, hidden, experts, visits):
    """Most are zero, so that every sum is exact in bfloat16."""
    random, shapes = np.random.default_rng(1), layer_shapes(tokens, width, hidden, experts, visits)
    arrays = [integers(x, BF16, seed, bound=1) for seed, x in enumerate(shapes)]
    weights = (x * (random.random(x.shape) < 2 / x.shape[1]).astype(BF16) for x in arrays[1:4])
    return arrays[0], *weights, arrays[4], random.integers(experts, size=shapes[4], dtype=np.int32)


def pulled_back(function):
    def both(*arguments):
        y, pull_back = jax.vjp(
            lambda *xs: function(*xs, arguments[-1]), *arguments[:4], arguments[4]
        )
        return y, pull_back(arguments[0])[:4]

    return both


@needs_cuda_tools
@pytest.mark.usefixtures("place")
@pytest.mark.parametrize(
    ("under", "unsorts"),
    [
        (lambda fn: fn, False),
        pytest.param(pulled_back, False, marks=pytest.mark.slow),
        pytest.param(pulled_back, True, marks=pytest.mark.slow),
    ],
)
def test_a_layer_on_the_kernels(under, unsorts):
    function = under(functools.partial(layer, unsorts=unsorts))
    arguments = sparse_inputs(40, 64, 72, 3, 2)
    assert ours(gm.accelerate(function), *arguments)["route"]
    assert_same(jax.jit(gm.accelerate(function))(*arguments), on_cpu(function, *arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("under", [lambda fn: fn, pulled_back], ids=["forward", "both"])
def test_the_default_on_many_rows(under):
    arguments = sparse_inputs(8200, 1024, 256, 3, 4)
    assert ours(gm.accelerate(under(layer)), *arguments)["route"]
    assert_same(jax.jit(gm.accelerate(under(layer)))(*arguments), jax.jit(under(layer))(*arguments))


def large(hidden=1024, tokens=16384):
    shapes = layer_shapes(tokens, 2048, hidden, 64, 8)
    return *(spec(*x) for x in shapes), spec(*shapes[4], dtype=jnp.int32)


@needs_cuda_tools
@pytest.mark.parametrize(
    ("function", "hidden", "takes"),
    [(layer, 1024, 0), (layer, 2048, 1), (pulled_back(layer), 1024, 1)],
    ids=["narrow experts", "wide experts", "weight gradients"],
)
def test_products_gather_as_they_load_only_where_that_is_faster(function, hidden, takes):
    with jax.set_mesh(mesh_of(1)):
        found = [x.op for x in decisions(function, *large(hidden)) if x.implementation == "cuda"]
    assert (found.count("take"), found.count("gated_ragged_dot")) == (takes, 1)
    assert "scatter_reduce" not in found


@pytest.mark.gpu
def test_the_sum_stores_no_gathered_rows():
    """XLA decides that by the card's rates, which an absent card lacks."""

    def function(rows, choices):
        return jax.ops.segment_sum(rows, jnp.argsort(choices) // 8, 4096)

    with gm.options(arch="sm_90a", implementation="cuda"):
        program = compiled(gm.accelerate(function), spec(32768, 1024), spec(32768, dtype=jnp.int32))
    assert program.memory_analysis().temp_size_in_bytes < 2**22  # The rows have 64 MiB.


@pytest.mark.parametrize(
    ("arch", "devices", "tokens", "keywords", "expected"),
    [
        ("sm_90a", 1, 512, {}, True),
        ("sm_90a", 1, 16, {}, False),
        ("sm_90a", 2, 512, {}, False),
        ("sm_80", 1, 512, {}, False),
        ("sm_90a", 1, 512, {"skip": "routing"}, False),
    ],
)
def test_the_default_needs_many_rows_on_one_hopper(arch, devices, tokens, keywords, expected):
    with gm.options(arch=arch), jax.set_mesh(mesh_of(devices)):
        assert ("route" in ours(gm.accelerate(layer, **keywords), *large(64, tokens))) == expected


def _tangent(fn):
    return lambda x, choices: jax.jvp(lambda x: fn(x, choices), (x,), (x + 1,))


def _in_a_scan(fn):
    return lambda x, choices: lax.scan(lambda x, c: (fn(x, c) / 20, None), x, choices[None])[0]


def _on_each_shard(specs):
    def under(fn):
        sharded = jax.shard_map(fn, mesh=mesh_of(2), in_specs=specs, out_specs=jax.P("x"))
        return lambda *xs: sharded(
            *(
                jnp.concatenate([x, x[::-1]]) if each else x
                for x, each in zip(xs, specs, strict=True)
            )
        )

    return under


TRANSFORMATIONS = {
    "grad": gradient,
    "second order": lambda fn: gradient(gradient(fn)),
    "jvp": _tangent,
    "remat": lambda fn: gradient(jax.checkpoint(fn)),
    "scan": lambda fn: gradient(_in_a_scan(fn)),
    "vmap of the rows": lambda fn: lambda x, c: jax.vmap(fn, (1, None))(jnp.stack([x, -x], 1), c),
    "vmap of the order": lambda fn: lambda x, c: jax.vmap(fn, (None, 0))(x, jnp.stack([c, -c])),
    "shard_map": lambda fn: gradient(_on_each_shard((jax.P("x"), jax.P("x")))(fn)),
    "shard_map of one order": lambda fn: gradient(_on_each_shard((jax.P("x"), jax.P()))(fn)),
    "checkify": lambda fn: lambda *xs: checkify.checkify(fn, checkify.all_checks)(*xs)[1],
}


@by_name
@pytest.mark.parametrize("is_inside", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("under", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_transformations(under, is_inside):
    function = functools.partial(there_and_back, BALANCED["a quotient"])
    if is_inside:
        compare(under(function), X / 8, CHOICES, tolerance=1e-4)
    else:
        compare(function, X / 8, CHOICES, under=under, tolerance=1e-4)


@by_name
def test_a_loop_s_backward_pass_gathers_too():
    function = gradient(_in_a_scan(functools.partial(there_and_back, BALANCED["a quotient"])))
    assert compare(function, X, CHOICES) == {"route": 4}


@by_name
def test_a_nan_stays_with_its_token():
    x = X.copy()
    x[2, 5] = np.nan
    fast = gm.accelerate(functools.partial(there_and_back, BALANCED["a quotient"]))
    assert_same(jnp.isnan(fast(jnp.asarray(x), CHOICES)), np.isnan(x))

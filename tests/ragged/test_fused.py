"""Gathers, sums, epilogues and gates mean what the same formula does in jax.numpy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from tests.helpers import BF16, F32, assert_same, integers, on_cpu, spec
from tests.ragged import reference

TOKENS, ROWS = 6, 20
SIZES = np.int32([7, 0, 11])
INDICES = np.int32([*np.arange(ROWS - 4) * 5 % TOKENS, -1, TOKENS, 0, 1])
# The input, three weights, and a factor for each row. TF32 holds every value that they lead to.
SHAPES = (TOKENS, 8), (3, 8, 16), (3, 8, 16), (3, 16, 8), (ROWS,)
INPUTS = tuple(integers(shape, F32, seed, bound=1) for seed, shape in enumerate(SHAPES))
COTANGENT = integers((TOKENS, 8), F32, 9, bound=1)


def layer(ops, x, w_gate, w_up, w_down, factor, sizes=SIZES, indices=INDICES):
    def activation(gate):
        return jax.nn.relu(gate) * factor[:, None]

    hidden = ops.gated_ragged_dot(
        x, w_gate, w_up, sizes, activation=activation, lhs_indices=indices
    )
    return ops.summed_ragged_dot(hidden, w_down, sizes, indices, TOKENS)


def gradients(f):
    return jax.grad(lambda *inputs: (f(*inputs) * COTANGENT).sum(), range(len(INPUTS)))


def second_order(f):
    """It reaches each form with each side indexed."""
    weighted = lambda *xs: sum(map(jnp.vdot, gradients(f)(*xs), INPUTS))  # noqa: E731
    return jax.grad(weighted, range(len(INPUTS)))(*INPUTS)


def sharded(f):
    mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    specs = jax.P("x"), *[jax.P()] * 4
    return gradients(jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=jax.P("x")))(*INPUTS)


TRANSFORMS = {
    "jvp": lambda f: jax.jvp(f, INPUTS, tuple(x[::-1] for x in INPUTS)),
    "remat": lambda f: gradients(jax.checkpoint(f))(*INPUTS),
    "second order": second_order,
    "vmap of the routing": lambda f: jax.vmap(functools.partial(f, *INPUTS))(
        np.stack([SIZES, SIZES[::-1]]), np.stack([INDICES, INDICES[::-1]])
    ),
    "shard_map": sharded,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_an_expert_layer_under_transformations(named, transform):
    found = jax.jit(lambda: transform(functools.partial(layer, gm)))()
    assert_same(found, on_cpu(lambda: transform(functools.partial(layer, reference))))


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_the_fused_primitive_has_the_same_rules(transform):
    # "xla" never binds it, and the default does on any platform.
    with gm.options(implementation=None):
        test_an_expert_layer_under_transformations(None, transform)


def test_rows_in_no_group_get_the_epilogue_of_zero(named):
    x, w, bias = integers((ROWS, 8)), integers((3, 8, 16)), integers((16,), seed=1)
    x[SIZES.sum() :] = np.nan
    found = gm.fused_ragged_dot(x, w, SIZES, lambda acc, b: {"sum": acc + b}, bias)["sum"]
    assert_same(found[SIZES.sum() :], np.tile(bias, (2, 1)))


def test_an_epilogue_that_is_not_elementwise():
    arguments = integers((ROWS, 8)), integers((3, 8, 16)), SIZES
    running = functools.partial(gm.fused_ragged_dot, epilogue=lambda acc: acc.cumsum(0))
    assert_same(running(*arguments), reference.by_masks(*arguments).cumsum(0).astype(BF16))
    with pytest.raises(gm.UnsupportedError, match="cumsum"):
        running(*arguments, implementation="cuda")


@pytest.mark.parametrize("indices", [np.int64([2**32, 3, -(2**32) + 1]), np.uint8([200, 3, 6])])
def test_indices_of_any_width_stay_out_of_range(named, indices):
    x, w = INPUTS[:2]
    expected = np.zeros((3, 16), F32)
    expected[1] = x[3] @ w[0]
    assert_same(gm.ragged_dot(x, w, SIZES, lhs_indices=indices), expected)


@pytest.mark.parametrize(("tokens", "rows"), [(0, 4), (4, 0)])
def test_an_empty_table_or_list(named, tokens, rows):
    x, w, indices = jnp.ones((tokens, 8)), INPUTS[1], np.zeros(rows, np.int32)
    y = gm.ragged_dot(x, w, SIZES, lhs_indices=indices)
    assert_same(y, np.zeros((rows, 16), F32))
    assert_same(gm.summed_ragged_dot(y + 1, w.mT, SIZES, indices, tokens), np.zeros(x.shape, F32))


X, W = INPUTS[:2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gm.ragged_dot(X, W, SIZES, lhs_indices=X[0]), TypeError, "integers for lhs_ind"),
        (lambda: gm.ragged_dot(X, W, SIZES, lhs_indices=SIZES[None]), ValueError, "a vector for"),
        (lambda: gm.summed_ragged_dot(X, W, SIZES, INDICES, 4), ValueError, "lhs's 6 rows; got 20"),
        (lambda: gm.summed_ragged_dot(X, W, SIZES, INDICES[:6], -1), ValueError, "num_segments"),
        (lambda: gm.gated_ragged_dot(X, W, W[:2], SIZES), ValueError, "must have one shape"),
        (lambda: gm.gated_ragged_dot(X, W.mT, W.mT, SIZES), TypeError, "contracting dimensions"),
        (lambda: gm.fused_ragged_dot(X, W, SIZES, 2), TypeError, "epilogue must be a function"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("implementation", "dtype", "copies"),
    [("cuda", BF16, False), ("cuda", F32, True), ("pallas", BF16, True)],
)
def test_explain_says_who_gathers(implementation, dtype, copies):
    def product(x, w):
        return gm.ragged_dot(x, w, SIZES, lhs_indices=INDICES, implementation=implementation)

    with gm.options(arch="sm_90a"):
        (entry,) = gm.explain(product, spec(64, 128, dtype=dtype), spec(3, 128, 128, dtype=dtype))
    assert entry.implementation == implementation
    assert ("XLA gathers the rows first" in entry.reason) == copies

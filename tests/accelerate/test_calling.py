"""The accelerated function takes and returns whatever the plain one does."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import jax_gpumem as gm
from tests.accelerate.checks import (
    BIAS,
    EXPERTS,
    SIZES,
    V,
    W,
    X,
    assert_close,
    compare,
    equations,
    gradient,
    layer,
    ours,
    ours_in,
)
from tests.helpers import BF16, F32, assert_same, spec


def test_pytrees_and_keywords():
    def fn(x, *, weights, scale=1.0):
        return {"y": [(x @ weights["w"] + weights["b"]) * scale], "none": None}

    keywords = {"weights": {"w": W, "b": BIAS}, "scale": 3.0}
    assert ours(gm.accelerate(fn), X, **keywords) == {"fused": 1}
    assert_close(jax.jit(gm.accelerate(fn))(X, **keywords), jax.jit(fn)(X, **keywords))


def test_arguments_and_results_need_not_be_arrays():
    token = object()

    def fn(x, activation, repeats, mode):
        return activation(x @ W) if mode == "on" else x, "text", repeats + 1, token, BIAS

    y, *others = gm.accelerate(fn)(jnp.asarray(X), jnp.tanh, 2, "on")
    assert_close(y, layer(X, W))
    assert others[:3] == ["text", 3, token]
    assert others[3] is BIAS
    assert ours(lambda x: gm.accelerate(fn)(x, jnp.tanh, 2, "on")[0], X) == {"fused": 1}


def test_results_that_no_op_computes_are_jax_s_arrays_too():
    def fn(x):
        return jnp.asarray(x), jnp.asarray(2.0), jnp.zeros((), BF16), jnp.array([1, 2]), layer(x, W)

    results = gm.accelerate(fn)(X)
    assert all(isinstance(x, jax.Array) for x in results), list(map(type, results))
    assert_close(results, fn(X))


def test_it_has_the_function_s_name_and_signature():
    def dense(x, w, *, double=False):
        """A layer."""
        return layer(x, w) * (2 if double else 1)

    fast = gm.accelerate(dense)
    assert (fast.__name__, fast.__doc__) == ("dense", "A layer.")
    assert inspect.signature(fast) == inspect.signature(dense)
    assert_close(jax.jit(fast, static_argnames="double")(X, W, double=True), 2 * layer(X, W))


def test_what_is_no_function_is_refused():
    with pytest.raises(TypeError, match="accelerate needs a function; got ndarray"):
        gm.accelerate(X)


def test_the_function_s_own_error_comes_through():
    with pytest.raises(TypeError, match="contracting dimensions"):
        gm.accelerate(layer)(jnp.asarray(X), X)


def test_a_jitted_function_keeps_its_static_arguments_and_is_traced_once():
    traced = []

    @functools.partial(jax.jit, static_argnames="power")
    def fn(x, power):
        traced.append(power)
        return (x @ W) ** power

    fast = gm.accelerate(fn)
    for power in (2, 2, 3):
        assert_close(fast(X, power=power), jnp.asarray(X @ W) ** power)
    assert traced == [2, 3]
    assert ours_in(fast.trace(X, 2).jaxpr) == {"fused": 1}


@pytest.mark.parametrize("where", ["inside", "outside", "called by the function"])
def test_a_donated_buffer_is_deleted(where):
    donating = functools.partial(jax.jit, donate_argnums=0)
    fast = {
        "inside": gm.accelerate(donating(layer)),
        "outside": donating(gm.accelerate(layer)),
        "called by the function": gm.accelerate(lambda *xs: donating(layer)(*xs)),
    }[where]
    x, w = jnp.array(X), jnp.array(W)
    assert_close(fast(x, w), layer(X, W))
    assert (x.is_deleted(), w.is_deleted()) == (True, False)
    assert ours(fast, X, W) == {"fused": 1}


def test_closed_over_constants_and_tracers():
    w = jnp.asarray(W)

    def fn(x, v):
        return gm.accelerate(lambda: (layer(x, w), x @ v + BIAS))()

    assert ours(fn, X, V) == {"fused": 2}
    assert_close(jax.jit(fn)(X, V), (layer(X, W), jnp.asarray(X @ V + BIAS)))


def test_weak_types_stay_weak():
    def fn(x, scale):
        weak = lax.dot(jnp.full((8, 16), scale), jnp.full((16, 16), 2.0))
        return weak + 1, scale * 2, (x @ W.astype(BF16)) * scale

    assert jax.eval_shape(fn, X.astype(BF16), 0.5)[1].weak_type
    assert compare(fn, X.astype(BF16), 0.5)["fused"] == 1


def test_random_keys_give_the_same_numbers():
    def fn(x, key):
        key, own = jax.random.split(key)
        return x @ W + jax.random.uniform(own, x.shape), key

    fast, key = gm.accelerate(fn), jax.random.key(1)
    (y, new_key), (expected, expected_key) = (jax.jit(f)(X, key) for f in (fast, fn))
    assert_close(y, expected)
    assert new_key == expected_key
    assert ours(fast, X, key) == {"fused": 1}


def test_refs_are_read_and_written_in_order():
    def fn(ref, x):
        before = ref[...]
        y = x @ W + before
        ref[...] = y
        ref[...] *= 2
        return y * ref[...]

    refs = [jax.new_ref(jnp.array(X)) for _ in range(2)]
    assert_close(jax.jit(gm.accelerate(fn))(refs[0], X), jax.jit(fn)(refs[1], X))
    assert_close(refs[0][...], refs[1][...])
    assert ours(gm.accelerate(fn), refs[0], X) == {"fused": 1}


def test_effects_keep_their_order_though_nothing_uses_them():
    seen = []

    def note(name, x):
        jax.debug.callback(lambda x: seen.append((name, np.sum(x).item())), x, ordered=True)

    def fn(x):
        note("gate", gate := x @ W)
        note("up", up := x @ V)
        note("both", jax.nn.relu(gate) * up)
        note("alone", x @ V.T)

    jax.jit(fn)(X)
    jax.effects_barrier()
    expected, seen[:] = dict(seen), []
    jax.jit(gm.accelerate(fn))(X)
    jax.effects_barrier()
    assert [name for name, _ in seen] == ["gate", "up", "both", "alone"]
    assert dict(seen) == pytest.approx(expected, abs=1e-5)
    assert ours(gm.accelerate(fn), X) == {"gate": 1, "dot": 1}


def test_symbolic_shapes_are_exported():
    def fn(x, ids):
        return layer(x, W), lax.ragged_dot(x, EXPERTS, SIZES), jnp.asarray(W).at[ids].add(x)

    ids, (rows,) = np.arange(8) % 3, export.symbolic_shape("rows")
    shapes, fast = (spec(rows, 16, dtype=F32), spec(rows, dtype=np.int32)), gm.accelerate(fn)
    assert ours(fast, *shapes) == {"dot": 1, "ragged_dot": 1, "remark": 1}
    exported = export.export(jax.jit(fast), platforms=["cpu"])(*shapes)
    assert_close(jax.jit(exported.call)(X, ids), jax.jit(fn)(X, ids))


def test_eager_calls_compile_once(caplog):
    fast, x, w = gm.accelerate(layer), jnp.asarray(X[:7]), jnp.asarray(W)
    with jax.log_compiles():
        fast(x, w)
        assert "gpumem_fused_dot" in caplog.text
        caplog.clear()
        y = fast(x, w)
        assert "Compiling" not in caplog.text
    assert_close(y, layer(x, w))


@pytest.mark.parametrize(
    "setting",
    [
        jax.checking_leaks,
        jax.disable_jit,
        functools.partial(jax.enable_checks, True),
        functools.partial(jax.numpy_dtype_promotion, "strict"),
        functools.partial(jax.numpy_rank_promotion, "raise"),
    ],
    ids=["leaks", "no jit", "checks", "strict dtypes", "strict ranks"],
)
def test_it_can_be_traced_under_jax_s_debugging_settings(setting):
    def fn(x, w):
        return jax.checkpoint(layer)(x, w) + x

    with setting():
        jaxpr = jax.make_jaxpr(gradient(gm.accelerate(fn)))(X, W)
    assert ours_in(jaxpr) == {"fused": 2, "dot": 2}


def test_accelerating_twice_changes_nothing_more():
    def fn(x, w):
        return layer(x, w), jnp.dot(x, w, precision="highest"), jnp.asarray(w).at[SIZES].add(x[:3])

    once = gm.accelerate(fn)
    assert compare(once, X, W) == ours(once, X, W) == {"fused": 1, "remark": 2}


def test_the_caller_s_own_uses_of_our_ops_stay_as_they_are():
    def fn(x, w):
        return jnp.tanh(gm.matmul(x, w)), gm.gated_matmul(x, w, V), layer(x, w)

    assert compare(fn, X, W) == {"dot": 1, "gate": 1, "fused": 1}


def test_named_scopes_are_kept():
    def fn(x, w):
        with jax.named_scope("first"):
            return layer(x, w)

    (equation,) = equations(jax.make_jaxpr(gm.accelerate(fn))(X, W))
    assert str(equation.source_info.name_stack) == "first"


def test_a_deep_model_needs_no_deep_recursion():
    def fn(x):
        return functools.reduce(lambda y, _: lax.sin(y), range(1100), x @ W)

    assert sum(ours(gm.accelerate(fn), X).values()) == 1


def test_64_bit_types(x64):
    def fn(x, w):
        return layer(x, w).astype(np.float64), layer(x.astype(np.float64), w)

    assert compare(fn, X, W) == {"fused": 1, "remark": 1}
    assert_same(gm.accelerate(jnp.negative)(np.float64(0.1)), np.float64(-0.1))

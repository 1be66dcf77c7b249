"""An attention's three projections, which `accelerate` merges where their weights are cast."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jax_gpumem as gm
from examples.models import llama
from tests.accelerate.checks import compare, equations, gradient, normal
from tests.helpers import BF16, F32, needs_cuda_tools, run_python

pytestmark = pytest.mark.usefixtures("takes_all")

X = normal(2, 24, 64, dtype=BF16)
WEIGHTS = [normal(64, width, seed=i) / 4 for i, width in enumerate((128, 64, 64))]


def heads(y):
    return y.reshape(*y.shape[:2], -1, 32)


def attend(q, k, v):
    return jax.nn.dot_product_attention(*map(heads, (q, k, v)), is_causal=True)


def projected(x, *weights):
    return [x @ w.astype(BF16) for w in weights]


def plain(x, *weights):
    return attend(*projected(x, *weights))


def with_biases(x, *weights):
    pairs = zip(projected(x, *weights), weights, strict=True)
    return attend(*(w[0].astype(BF16) + y for y, w in pairs))


def with_transposed_weights(x, *weights):
    return attend(*(jnp.einsum("btc,nc->btn", x, w.T.astype(BF16)) for w in weights))


def with_rotation(x, *weights):
    q, k, v = map(heads, projected(x, *weights))
    return attend(*(llama.rotated(y, jnp.arange(x.shape[1])) for y in (q, k)), v)


def with_jitted_layers(x, *weights):
    return attend(*(jax.jit(projected)(x, w)[0] for w in weights))


def with_our_op(x, *weights):
    return gm.dot_product_attention(*map(heads, projected(x, *weights)))


def products_in(function, *arguments, **keywords):
    jaxpr = jax.jit(gm.accelerate(function, **keywords)).trace(*arguments).jaxpr
    names = "dot_general", "gpumem_dot", "gpumem_fused_dot", "gpumem_rotary_dot", "gpumem_siblings"
    return sum(
        len(x.outvars) if x.primitive.name == names[-1] else 1
        for x in equations(jaxpr)
        if x.primitive.name in names
    )


@pytest.mark.parametrize(
    "function",
    [plain, with_biases, with_transposed_weights, with_rotation, with_jitted_layers, with_our_op],
)
def test_each_pass_has_a_third_of_the_products(function):
    assert products_in(function, X, *WEIGHTS) == 1
    assert products_in(gradient(function), X, *WEIGHTS) == 3
    compare(gradient(function), X, *WEIGHTS, tolerance=3e-2)


def test_flax_s_attention_has_heads_as_an_axis():
    layer = nn.MultiHeadDotProductAttention(2, BF16, bias_init=nn.initializers.normal(1))
    variables = layer.init(jax.random.key(0), X)
    assert products_in(layer.apply, variables, X) == 2
    compare(layer.apply, variables, X, tolerance=2e-2)


def normed(y):
    wide = heads(y).astype(F32)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True))).astype(BF16)


def after(change):
    return lambda x, *weights: change(*projected(x, *weights))


def values_from_queries(x, w_q, w_k, w_v):
    q, k = projected(x, w_q, w_k)
    return attend(q, k, *projected(x, w_v * jax.lax.optimization_barrier(q).max()))


LEFT_APART = {
    "other tokens": lambda x, q, k, v: attend(*projected(x, q), *projected(x + 1, k, v)),
    "a bias for only one": after(lambda q, k, v: attend(q + q.dtype.type(1), k, v + X[:1, :1])),
    "an activation": after(lambda q, k, v: attend(jnp.tanh(q), k, v)),
    "a norm of each head": after(lambda q, k, v: attend(normed(q), k, v)),
    "another use": after(lambda q, k, v: (attend(q, k, v), jnp.tanh(k))),
    "weights that need another's result": values_from_queries,
}


@pytest.mark.parametrize("function", LEFT_APART.values(), ids=LEFT_APART)
def test_what_is_left_apart(function):
    assert products_in(function, X, *WEIGHTS) == 3


def test_weights_that_need_no_cast_are_not_copied():
    assert products_in(plain, X, *(w.astype(BF16) for w in WEIGHTS)) == 3


def test_a_skipped_kind_or_scope_is_left_apart():
    def function(x, q, k, v):
        with jax.named_scope("values"):
            (values,) = projected(x, v)
        return attend(*projected(x, q, k), values)

    assert products_in(function, X, *WEIGHTS) == 1
    assert products_in(function, X, *WEIGHTS, skip="merged_projections") == 3
    assert products_in(function, X, *WEIGHTS, skip_scopes="values") == 3


def test_weights_on_a_mesh_stay_where_they_are():
    cpus = jax.devices("cpu")[:2]
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=cpus)):
        assert products_in(plain, *jax.device_put([X, *WEIGHTS], jax.P(None, "x"))) == 3


def test_on_an_explicit_axis_of_one_device():
    with jax.set_mesh(jax.make_mesh((1,), ("x",), devices=jax.devices("cpu")[:1])):
        arguments = jax.device_put([X, *WEIGHTS], [jax.P(), jax.P("x"), jax.P(), jax.P()])
        compare(plain, *arguments, tolerance=2e-2)


def test_weights_are_read_after_the_write_to_them():
    def function(x, w_q, w_k, w_v):
        weights, cache = jax.new_ref(w_v), jax.new_ref(jnp.zeros((2, 24, 2, 32), BF16))
        q, k = map(heads, projected(x, w_q, w_k))
        cache[...], weights[...] = k, -w_v
        return gm.dot_product_attention(q, k, heads(*projected(x, weights[...]))), cache[...]

    compare(function, X, *WEIGHTS, tolerance=2e-2)


@pytest.mark.parametrize("results", [1, 2])
def test_a_call_that_reads_the_keys_and_casts_the_values_weights(results):
    def function(x, w_q, w_k, w_v):
        q, k = map(heads, projected(x, w_q, w_k))
        largest, cast = jax.jit(lambda k, w: (k.max(), w.astype(BF16)))(k, w_v)
        return (gm.dot_product_attention(q, k, heads(x @ cast)), largest)[:results]

    assert products_in(function, X, *WEIGHTS) == 1
    compare(function, X, *WEIGHTS, tolerance=2e-2)


@needs_cuda_tools
@pytest.mark.slow
def test_by_default_xla_makes_no_pass_over_a_llama_s_queries_in_the_forward_pass():
    text = run_python(
        """
        import jax, jax_gpumem as gm
        from examples.models import llama
        from tests.helpers import spec
        from tests.test_compiled_programs import compiled

        layer, x = llama.Attention(32, 8), spec(4, 4096, 2048)
        variables = jax.eval_shape(layer.init, jax.random.key(0), x)
        with gm.options(arch="sm_90a"):
            print(compiled(gm.accelerate(layer.apply), variables, x).as_text())
        """,
        JAX_NUM_CPU_DEVICES=1,
    )
    assert text.count('custom_call_target="jax_gpumem_launch_v1"') == 3
    assert not re.findall(r"bf16\[(?:4,4096|16384),.* (?:fusion|copy)\(", text)

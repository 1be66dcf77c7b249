"""A decoder's rotary embeddings and its writes to the caches, as one launch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import jax_gpumem as gm
from examples.models import llama
from jax_gpumem._ops.rows.cache_update import rewrite
from tests.accelerate.checks import compare, decisions, gradient, ours
from tests.cuda_tools import disassembled
from tests.gemm.conftest import place  # noqa: F401 (a fixture)
from tests.helpers import BF16, F16, F32, assert_same, integers, needs_cuda_tools, on_cpu, spec
from tests.sharding.stand_in import stand_in_for_kernels
from tests.test_compiled_programs import compiled

pytestmark = needs_cuda_tools


def halves(x, cos, sin):
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1, x.dtype)


def rotate_half(x, cos, sin):
    half = x.shape[-1] // 2
    turned = jnp.concatenate([-x[..., half:], x[..., :half]], -1)
    return (x * jnp.tile(cos, 2) + turned * jnp.tile(sin, 2)).astype(x.dtype)


def interleaved(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    pairs = jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
    return pairs.reshape(x.shape).astype(x.dtype)


def partly(x, cos, sin):
    return jnp.concatenate([halves(x[..., :4], cos[:2], sin[:2]), x[..., :3:-1]], -1)


def heads_first(x, cos, sin):
    return halves(x.swapaxes(1, 2), cos, sin).swapaxes(1, 2)


def decode(rotated, qkv, keys, values, cos, sin, position):
    """The three arrays are read by one of our ops, which runs on XLA."""
    q, k, v = jnp.split(qkv.reshape(*qkv.shape[:2], -1, keys.shape[-1]), [3, 4], 2)
    q, k = rotated(q, cos, sin), rotated(k, cos, sin)
    keys = lax.dynamic_update_slice_in_dim(keys, k, position, 1)
    values = lax.dynamic_update_slice(values, v, (0, position, -1, 0))
    return gm.dot_product_attention(q, keys, values, implementation="xla"), q, keys, values


def arguments(batch=3, tokens=1, depth=14, dtype=BF16):
    caches = [integers((batch, 6, 1, depth), dtype, seed) for seed in (1, 2)]
    tables = [integers((depth // 2,), F32, seed) for seed in (3, 4)]
    return integers((batch, tokens, 5 * depth), dtype), *caches, *tables


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(rewrite, "FEWEST_CACHED", 0)


@pytest.mark.sweep
@pytest.mark.usefixtures("any_size", "place")
@pytest.mark.parametrize(
    ("rotated", "sizes"),
    [
        (halves, {}),
        (rotate_half, {"batch": 5, "tokens": 2, "depth": 32}),
        (interleaved, {"batch": 1, "dtype": F16}),
        (partly, {"dtype": F32}),
        (heads_first, {"tokens": 3}),
    ],
)
def test_every_element_at_any_position(rotated, sizes):
    plain, given = functools.partial(decode, rotated), arguments(**sizes)
    fast = jax.jit(gm.accelerate(plain))
    assert ("cache_update", "cuda") in [
        (x.op, x.implementation) for x in gm.explain(fast, *given, 0)
    ]
    for position in np.int32([2, -2, -7, 5, 2**31 - 1, -(2**31)]):
        expected = on_cpu(plain, *given, position)
        jax.tree.map(assert_same, fast(*given, position)[1:], expected[1:])


@pytest.mark.slow
@pytest.mark.usefixtures("any_size", "place")
def test_a_broadcast_may_transpose():
    def plain(x, keys, values):
        turned = lax.broadcast_in_dim(x[:, 0], x.shape, (0, 3, 2))
        keys = _written(keys, turned)
        return _attend(x, keys, _written(values, x)), keys

    given = integers((2, 1, 4, 4)), *(integers((2, 8, 4, 4), seed=i) for i in (1, 2))
    fast = gm.accelerate(plain)
    assert ours(fast, *given)["cache_update"]
    assert_same(jax.jit(fast)(*given)[1], on_cpu(plain, *given)[1])


@pytest.mark.slow
@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("under", [gradient, functools.partial(jax.vmap, in_axes=0)])
def test_transformations_see_the_plain_steps(under):
    given = *arguments(dtype=F32), np.int32(2)
    step = functools.partial(decode, halves)
    assert ours(gm.accelerate(step), *given)["cache_update"]
    batched = given if under is gradient else [np.stack([x, -x]) for x in given]
    with jax.default_device(jax.devices("cpu")[0]):
        compare(step, *batched, under=under)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.usefixtures("any_size")
def test_on_a_mesh_xla_splits_the_plain_steps(kind, monkeypatch):
    launched = stand_in_for_kernels(monkeypatch)
    mesh = jax.make_mesh((4,), ("batch",), (kind,), devices=jax.devices("cpu"))
    specs = *[jax.P("batch")] * 3, jax.P(), jax.P()
    given = jax.device_put(arguments(4), tuple(jax.NamedSharding(mesh, x) for x in specs))
    with jax.set_mesh(mesh):
        assert compare(functools.partial(decode, halves), *given, 2, tolerance=0)["cache_update"]
    assert not launched


def _attend(q, keys, values):
    return gm.dot_product_attention(q, keys, values, implementation="xla")


def _written(cache, new):
    return lax.dynamic_update_slice_in_dim(cache, new, 2, 1)


def _waits_for_the_keys(x, keys, values):
    keys = _written(keys, x)
    return _attend(x, keys, _written(values, keys[:, :1]))


def _makes_the_key_from_the_query(x, keys, values):
    return _attend(q := 2 * x, _written(keys, q + 1), _written(values, x))


def _crosses_two_launches(x, keys, values):
    keys, values = _written(keys, x), _written(values, x)
    return _attend(x, _written(keys, -x), values), _attend(x, keys, _written(values, -x))


def _guards_a_shared_value(x, keys, values):
    gap = 1 - jnp.tanh(x)
    return _attend(x, _written(keys, (gap > 0) * x), _written(values, x)), 1 / gap


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    ("function", "launches"),
    [
        (lambda x, k, v: _attend(x, _written(k, x), _written(v, x)), 1),
        (lambda x, k, v: _attend(x, _written(k, x), v), 0),
        (lambda x, k, v: _attend(x, _written(k, x), _written(k, -x)), 0),
        (lambda x, k, v: _attend(x, _written(k, x), _written(v, k[:, 2:3])), 0),
        (lambda x, k, v: _attend(x, _written(k, jnp.sin(x)), _written(v, x)), 0),
        (_waits_for_the_keys, 0),
        (_makes_the_key_from_the_query, 0),
        (_crosses_two_launches, 1),
        (_guards_a_shared_value, 0),
    ],
    ids=[
        "two",
        "one",
        "one cache",
        "reads a cache",
        "a sine",
        "waits",
        "chained",
        "crossed",
        "last bits",
    ],
)
def test_what_is_left_alone(function, launches):
    found = ours(gm.accelerate(function), spec(2, 1, 4, 16), *[spec(2, 8, 4, 16)] * 2)
    assert found.get("cache_update", 0) == launches


@pytest.mark.usefixtures("any_size")
def test_a_slice_of_an_array_of_symbolic_size_is_left_alone():
    def plain(x, keys, values):
        new = lax.slice_in_dim(x, 0, 1, axis=1)
        return _attend(new, _written(keys, new), _written(values, new))

    x = spec(*jax.export.symbolic_shape("2, t, 4, 16"))
    assert "cache_update" not in ours(gm.accelerate(plain), x, *[spec(2, 8, 4, 16)] * 2)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [llama.Decoder, llama.StackedDecoder])
def test_the_example_decoder_has_one_for_each_layer(kind):
    model = kind(llama.Block(cache_length=512), layers=1)
    tokens = spec(1, 1, dtype=np.int32)
    variables = jax.eval_shape(model.init, jax.random.key(0), tokens)
    found = decisions(
        functools.partial(model.apply, mutable="cache"), variables, tokens, np.int32(3)
    )
    assert [x.implementation for x in found if x.op == "cache_update"] == ["cuda"]


@pytest.mark.slow
def test_it_copies_no_cache_and_spills_nothing(built, tmp_path):
    types = spec(8, 1, 640), *[spec(8, 4096, 1, 128)] * 2, *[spec(64, dtype=F32)] * 2
    step = gm.accelerate(functools.partial(decode, halves))
    program = compiled(step, *types, spec(dtype=np.int32), donate_argnums=(1, 2))
    assert "dynamic-update-slice(" not in program.as_text()
    assert "bf16[8,4096,1,128]{3,2,1,0} copy(" not in program.as_text()
    (kernel,) = built
    assert "STG" in disassembled(kernel.cubin, tmp_path).sass

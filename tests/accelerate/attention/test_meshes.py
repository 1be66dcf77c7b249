"""On a mesh, attention is rewritten only where that sends no more between the devices."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_gpumem as gm
from jax_gpumem._ops.attention import reference
from tests.accelerate.attention.checks import K, N, Rewritten, by_hand, causal, inputs, trained
from tests.accelerate.checks import gradient, normal
from tests.helpers import BF16, F32, absent_cards, needs_cuda_tools
from tests.sharding.programs import AUTO, BOTH, EXPLICIT, mesh_of
from tests.sharding.sweep import traffic_of
from tests.sharding.traffic import bytes_sent

# Half of the queries are 3, and 3 x 7 shows in any array of a device's pairs.
T, S = 6, 7
BY_TOKENS, BY_HEADS = P("x", "y"), P("x", None, "y")


@pytest.mark.parametrize(("types", "check_vma"), [(AUTO, False), (EXPLICIT, True)])
def test_a_mask_that_enters_shard_map_is_not_materialised(in_float32, types, check_vma):
    specs, bias_spec = (BY_TOKENS, P("x"), P("x")), P("x", None, "y")

    @jax.shard_map(in_specs=(*specs, bias_spec), out_specs=BY_TOKENS, check_vma=check_vma)
    def layer(q, k, v, bias):
        return by_hand(q, k, v, lambda s: s + bias)

    def fn(q, k, v, slopes, ids):
        is_visible = causal(T, S) & (ids[:, None, :T, None] == ids[:, None, None])
        bias = jnp.where(is_visible, slopes[:, None, None] * jnp.arange(S), -jnp.inf)
        return layer(q, k, v, jax.sharding.reshard(bias, bias_spec) if types is EXPLICIT else bias)

    ids = np.array([[0, 0, 1, 1, 1, 2, 2], [0, 1, 1, 1, 1, 1, 2]], np.int32)
    with jax.set_mesh(mesh_of(types)):
        arrays = jax.device_put([*inputs(F32, queries=T), normal(N), ids], [*specs, P(), P("x")])
        trained(fn, *arrays).assert_found(T // 2, S).assert_same()


def twice(arrays):
    return [np.stack([x, x]) for x in arrays]


@pytest.mark.parametrize(
    ("types", "fn", "arrays", "specs", "reason"),
    [
        (EXPLICIT, by_hand, inputs(queries=T), [BY_TOKENS, P("x"), P("x")], "tokens or features"),
        (EXPLICIT, jax.vmap(by_hand), twice(inputs()), [P(None, "x")] * 3, "do not fit"),
        (AUTO, jax.vmap(by_hand), twice(inputs()), [P(None, "x")] * 3, "several batch axes"),
    ],
)
def test_it_is_left_alone_if_our_op_would_gather(types, fn, arrays, specs, reason):
    with jax.set_mesh(mesh_of(types)):
        found = trained(fn, *jax.device_put(arrays, specs))
    assert not found.attentions
    assert [reason in x for x in found.reasons] == [True]


def in_groups(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("btkgh,bskh->bkgts", q, k))
    return jnp.einsum("bkgts,bskh->btkgh", weights, v)


def grouped(q, k, v, change=lambda q: q):
    groups = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    return in_groups(change(groups), k, v).reshape(q.shape)


def rotated(x):
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first - second, first + second], -1)


def with_copies(copy):
    return lambda q, *others: by_hand(q, *map(copy, others))


USUAL = {
    "by hand": (N, by_hand),
    "jax.nn": (K, jax.nn.dot_product_attention),
    "linen": (N, nn.dot_product_attention),
    "nnx": (K, functools.partial(nnx.dot_product_attention, is_causal=True)),
    "groups": (K, grouped),
    "groups that are then rotated": (K, functools.partial(grouped, change=rotated)),
    "repeat": (K, with_copies(lambda x: jnp.repeat(x, N // K, 2))),
}


@pytest.mark.parametrize("name", USUAL)
def test_one_axis_each_of_batch_and_heads_is_rewritten_on_auto_axes(name):
    key_heads, fn = USUAL[name]
    with jax.set_mesh(mesh_of(AUTO)):
        Rewritten(fn, *jax.device_put(inputs(key_heads=key_heads), BY_HEADS)).assert_found()


def compiled_for_cards(fn, shapes, specs):
    """The result and the gradients, each sharded like its input."""
    mesh = mesh_of(AUTO, absent_cards(9, 4))
    shardings = [NamedSharding(mesh, spec) for spec in specs]
    arrays = [
        jax.ShapeDtypeStruct(x, BF16, sharding=y) for x, y in zip(shapes, shardings, strict=True)
    ]

    def step(cotangent, *arrays):
        out, pull_back = jax.vjp(fn, *arrays)
        return [out, *pull_back(cotangent)]

    return traffic_of(jax.jit(step, out_shardings=[shardings[0], *shardings]), arrays[0], *arrays)


QUERIES, KEYS = (4, 256, 8, 128), (4, 256, 2, 128)


@needs_cuda_tools
@pytest.mark.parametrize("spec", [P(BOTH), BY_HEADS])
def test_training_runs_the_kernels_on_auto_axes(spec):
    ours = compiled_for_cards(gm.accelerate(grouped), [QUERIES, KEYS, KEYS], [spec] * 3)
    assert ours.kernels >= 2
    assert not re.search(r" dot\(|cublas", ours.text)
    assert not ours.sent


MERGED = {
    "a group's own axis": (
        lambda wrap: wrap(in_groups),
        [(4, 256, 2, 4, 128), KEYS, KEYS],
        [P("x", None, None, "y"), P("x"), P("x")],
    ),
    "groups that interleave": (
        lambda wrap: wrap(with_copies(lambda x: jnp.tile(x, (1, 1, 4, 1)))),
        [QUERIES, KEYS, KEYS],
        [BY_HEADS, P("x"), P("x")],
    ),
    "vmap of our op": (
        lambda wrap: jax.vmap(wrap(by_hand)),
        [(3, *QUERIES)] * 3,
        [P(None, "x")] * 3,
    ),
}


@needs_cuda_tools
@pytest.mark.parametrize("name", MERGED)
def test_a_sharded_axis_is_not_merged_into_an_outer_one(name):
    model, *arrays = MERGED[name]
    plain, ours = (compiled_for_cards(model(x), *arrays) for x in (lambda fn: fn, gm.accelerate))
    assert ours.sent.total() <= plain.sent.total()


def test_vmap_of_both_passes_gives_the_same_on_auto_axes(in_float32):
    arrays = [np.stack([x, -x], 1) for x in inputs(F32)]
    with jax.set_mesh(mesh_of(AUTO)):
        step = jax.vmap(gradient(by_hand), 1)
        found = Rewritten(step, *jax.device_put(arrays, P("x"))).assert_same()
    assert not found.attentions


def test_xla_sends_no_more_for_tokens_on_auto_axes(monkeypatch):
    """Only XLA knows that they are sharded. However many scores there are, it gets no loop."""
    monkeypatch.setattr(reference, "CHUNK_SCORES", 1)
    arrays = jax.device_put(inputs(queries=64, keys=64), NamedSharding(mesh_of(AUTO), BY_TOKENS))
    step = gradient(by_hand)
    assert Rewritten(step, *arrays).attentions
    plain, fast = (
        jax.jit(x).lower(*arrays).compile().as_text() for x in (step, gm.accelerate(step))
    )
    assert " while(" not in fast
    assert bytes_sent(fast).total() <= bytes_sent(plain).total()

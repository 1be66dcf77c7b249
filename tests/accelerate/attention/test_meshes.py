"""On a mesh, attention is rewritten only where that sends no more between the devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_gpumem as gm
from jax_gpumem._ops.attention import reference
from tests.accelerate.attention.checks import N, Rewritten, by_hand, causal, inputs, trained
from tests.accelerate.checks import gradient, normal
from tests.helpers import F32
from tests.sharding.programs import AUTO, EXPLICIT, mesh_of
from tests.sharding.traffic import bytes_sent

# Half of the queries are 3, and 3 x 7 shows in any array of a device's pairs.
T, S = 6, 7
BY_TOKENS = P("x", "y")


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


def test_one_batch_axis_is_rewritten_on_auto_axes():
    with jax.set_mesh(mesh_of(AUTO)):
        Rewritten(by_hand, *jax.device_put(inputs(), P("x"))).assert_found()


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

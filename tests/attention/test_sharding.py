"""Attention splits by batch and heads, and the devices exchange only the sums of gradients."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_gpumem as gm
from tests.attention.checks import assert_close, inputs, normal, ours, with_gradients
from tests.helpers import BF16, on_cpu
from tests.sharding.programs import AUTO, EXPLICIT, mesh_of
from tests.sharding.stand_in import stand_in_for_kernels

pytestmark = pytest.mark.slow
BY_BOTH = P("x", None, "y")


@pytest.fixture
def launched(monkeypatch):
    return stand_in_for_kernels(monkeypatch)


def layer(implementation, q, k, v, slopes):
    def score_fn(score, b, h, i, j):
        return score + slopes[h] * (j - i) * (b + 1)

    return ours(implementation)(q, k, v, is_causal=True, score_fn=score_fn, sinks=slopes)


def compiled_on(types, function, arrays, specs, out_specs):
    """The results, and the compiled program's text."""
    with jax.set_mesh(mesh_of(types)):
        placed = list(map(jax.device_put, arrays, specs))
        program = jax.jit(function, out_shardings=out_specs).lower(*placed).compile()
        return program(*placed), program.as_text()


def with_its_own_cotangent(function):
    def both(*arrays):
        out, pull_back = jax.vjp(function, *arrays)
        return out, *pull_back(out)

    return both


@pytest.mark.parametrize(
    ("types", "implementation", "key_heads"), [(AUTO, None, 2), (EXPLICIT, "cuda", 1)]
)
def test_each_device_runs_its_own_heads_and_sequences(launched, types, implementation, key_heads):
    arrays = *inputs(BF16, t=6, s=7, k=key_heads, h=8), normal(4) / 4
    by_key = BY_BOTH if key_heads > 1 else P("x")
    specs = BY_BOTH, by_key, by_key, P()
    function, in_xla = (
        with_its_own_cotangent(functools.partial(layer, x)) for x in (implementation, "xla")
    )
    found, text = compiled_on(types, function, arrays, specs, (BY_BOTH, *specs))
    assert_close(found, on_cpu(in_xla, *arrays))
    assert [x[:2] for x in launched] == [[(1, 6, 2, 8), (1, 7, 1, 8)]] * 2
    assert not [line for line in text.splitlines() if " all-gather(" in line and ",8]" in line]


def test_pages_are_split_by_heads_and_shared_by_the_batch(launched):
    pages = normal(2, 3, 8, 8, dtype=BF16)
    arrays = (
        normal(2, 4, 8, dtype=BF16),
        pages,
        -pages,
        np.int32([9, 3]),
        np.int32([[2, 0], [1, 1]]),
    )
    specs = P("x", "y"), P("y"), P("y"), P("x"), P("x")
    found, text = compiled_on(EXPLICIT, gm.paged_attention, arrays, specs, specs[0])
    assert_close(
        found, on_cpu(functools.partial(gm.paged_attention, implementation="xla"), *arrays)
    )
    assert [x[:2] for x in launched] == [[(1, 1, 2, 8), (1, 3, 8, 8)]]
    assert "all-" not in text


def test_sharded_tokens_are_left_to_xla(launched):
    arrays, specs = inputs(BF16, t=6, s=8, h=8), [P("x", "y")] * 3
    attend = functools.partial(gm.dot_product_attention, is_causal=True)
    found, _ = compiled_on(EXPLICIT, attend, arrays, specs, specs[0])
    assert_close(found, on_cpu(functools.partial(attend, implementation="xla"), *arrays))
    assert launched == []


@pytest.mark.parametrize("specs", [P("x", "y"), P(None, "x", None, "y")], ids=str)
def test_vmap_on_explicit_axes(specs):
    arrays = [np.stack([x, -x]) for x in inputs(t=3, s=5, h=4)]
    function = jax.vmap(with_its_own_cotangent(ours()))
    found, _ = compiled_on(EXPLICIT, function, arrays, [specs] * 3, specs)
    assert_close(found, on_cpu(function, *arrays))


def test_inside_shard_map_functions_see_the_device_s_own_positions():
    def local(q, k, v, slopes):
        def score_fn(score, b, h, i, j):
            return jax.nn.softplus(score + slopes[h] * (j - i))

        return ours()(q, k, v, score_fn=score_fn, mask_fn=lambda b, h, i, j: j <= i)

    arrays, specs = (*inputs(t=3, s=5, h=4), normal(4)), (*[BY_BOTH] * 3, P("y"))
    sharded = jax.shard_map(local, mesh=mesh_of(AUTO), in_specs=specs, out_specs=BY_BOTH)
    found, _ = compiled_on(AUTO, with_gradients(sharded), arrays, specs, (BY_BOTH, *specs))
    assert_close(found, on_cpu(with_gradients(local), *arrays))

"""Attention written plainly, and a comparison of ours with it or with `jax.nn` in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm
from tests.helpers import BF16, F32, on_cpu

B, T, S, N, K, H = 2, 70, 75, 4, 2, 16
FILL = np.float32(-0.7 * np.finfo(np.float32).max)


def normal(*shape, dtype=F32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def inputs(dtype=F32, b=B, t=T, s=S, n=N, k=K, h=H):
    shapes = (b, t, n, h), (b, s, k, h), (b, s, k, h)
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def dtype_for(implementation):
    """The kernels take only 16 bits, and float32 shows smaller faults in the reference."""
    return F32 if implementation == "xla" else BF16


def ours(implementation="xla"):
    return functools.partial(gm.dot_product_attention, implementation=implementation)


def plainly(q, k, v, bias=0, *, is_causal=False, **more):
    """It takes the keywords that `jax.nn` lacks, and calls their functions on whole arrays."""
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("btnh,bsnh->bnts", q, k) / q.shape[3] ** 0.5
    b, _, i, j = positions = jnp.indices(scores.shape)
    if (cap := more.pop("soft_cap", None)) is not None:
        scores = cap * jnp.tanh(scores / cap)
    scores = more.pop("score_fn", lambda x, *_: x)(scores + bias, *positions) + jnp.zeros(b.shape)
    is_seen = more.pop("mask_fn", lambda *_: True)(*positions) & (j <= i if is_causal else True)
    if (ids := more.pop("segment_ids", None)) is not None:
        own, other = map(jnp.asarray, ids if isinstance(ids, tuple) else (ids, ids))
        is_seen &= own[b, i] == other[b, j]
    sinks = jnp.broadcast_to(more.pop("sinks", -np.inf), scores.shape[:2])[..., None, None]
    assert not more
    sinks = jnp.broadcast_to(sinks, (*scores.shape[:3], 1))
    weights = jax.nn.softmax(jnp.concatenate([jnp.where(is_seen, scores, FILL), sinks], 3))
    return jnp.einsum("bnts,bsnh->btnh", weights[..., :-1], v)


def with_gradients(function):
    """The result, and the gradient of each argument."""

    def both(*arrays):
        out, pull_back = jax.vjp(function, *arrays)
        return out, *pull_back(normal(*out.shape, dtype=BF16, seed=9).astype(out.dtype))

    return both


def in_float64(function, *arrays):
    wide = (np.float64(x) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in arrays)
    with jax.enable_x64(True):
        return on_cpu(function, *wide)


def run(function, *arrays):
    with jax.default_matmul_precision("highest"):
        return jax.block_until_ready(jax.jit(function)(*arrays))


def assert_close(found, expected):
    """To a few roundings of each array's largest element, in the first array's dtype."""
    found, expected = jax.tree.leaves(found), jax.tree.leaves(expected)
    share = 2**-6 if found[0].dtype.itemsize == 2 else 2e-5
    for number, (x, y) in enumerate(zip(found, expected, strict=True)):
        assert x.shape == y.shape
        x, y = np.float64(x), np.float64(y)
        tolerance = share * np.abs(y[np.isfinite(y)]).max(initial=0)
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance, err_msg=f"array {number}")


def check(use, theirs, implementation, *arrays):
    """Compares `use(attend, *arrays)` and its gradients, for our `attend` and for `theirs`."""
    found = run(with_gradients(functools.partial(use, ours(implementation))), *arrays)
    assert [x.dtype for x in found] == [x.dtype for x in (arrays[0], *arrays)]
    assert_close(found, in_float64(with_gradients(functools.partial(use, theirs)), *arrays))
    return found

"""Queries, keys and values that were cut from one array are read where they lie."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_gpumem as gm
from jax_gpumem._cuda import compiler
from jax_gpumem._cuda.nvrtc import Compiled
from jax_gpumem._ops.attention import joint
from tests.attention.checks import normal, with_gradients
from tests.gemm.conftest import place  # noqa: F401 (a fixture)
from tests.helpers import (
    BF16,
    absent_card,
    absent_cards,
    assert_same,
    lower_for_hopper,
    needs_cuda_tools,
    spec,
)

attend = functools.partial(gm.dot_product_attention, is_causal=True)


def heads_of(x, size=16):
    return x.reshape(*x.shape[:-1], -1, size)


def split(x, attention=attend):
    return attention(*map(heads_of, jnp.split(x, 3, -1)))


def indexed(x):
    x = x.reshape(*x.shape[:2], 3, -1, 16)
    return attend(*(x[:, :, i] for i in range(3)))


def grouped(x, attention=attend, size=16):
    """The values come first, and the queries last."""
    v, k, q = x[..., :size], x[..., size : 2 * size], x[..., 2 * size :]
    return attention(*(heads_of(y, size) for y in (q, k, v)))


def keys_with_values(q, kv):
    return attend(q, kv[:, :, :2], kv[:, :, 2:])


def queries_with_values(qv, k):
    """Heads come before tokens."""
    q, v = jnp.split(qv, [2], 1)
    return attend(*(x.swapaxes(1, 2) for x in (q, k, v))).swapaxes(1, 2)


def with_vjp(function):
    def both(*arrays):
        out, pull_back = jax.vjp(function, *arrays)
        return out, *pull_back(out)

    return both


@pytest.fixture
def without_nvrtc(monkeypatch):
    """For tests of the program round the kernels."""
    monkeypatch.setattr(compiler, "compile_cached", lambda x, *_: Compiled(b"cubin", "", "", x, {}))


def copies_on_a_card(function, *shapes):
    """The types of the 16-bit arrays that XLA's own kernels write."""
    card = jax.sharding.make_single_device_sharding(absent_card(major=9))
    arrays = [jax.ShapeDtypeStruct(x, BF16, sharding=card) for x in shapes]
    with gm.options(arch="sm_90a"):
        text = jax.jit(function).lower(*arrays).compile().as_text()
    entry = text[text.index("\nENTRY") :]
    assert "gpumem" in entry
    return re.findall(r"= (\(?bf16\[.*?) (?:fusion|copy)\(", entry)


QKV = 2, 128, 96
FORMS = {
    "split": (split, QKV),
    "indexed": (indexed, QKV),
    "grouped": (grouped, QKV),
    "jax.nn": (lambda x: grouped(x, jax.nn.dot_product_attention), QKV),
    "checkpoint": (jax.checkpoint(split), QKV),
    "vmap": (jax.vmap(split), (3, *QKV)),
    "keys with values": (keys_with_values, (2, 128, 4, 16), (2, 256, 4, 16)),
    "heads first": (queries_with_values, (2, 3, 128, 16), (2, 1, 128, 16)),
}


@needs_cuda_tools
@pytest.mark.usefixtures("without_nvrtc")
@pytest.mark.parametrize("form", FORMS)
def test_nothing_is_copied(form):
    function, *shapes = FORMS[form]
    assert copies_on_a_card(gm.accelerate(with_vjp(function)), *shapes) == []


@needs_cuda_tools
@pytest.mark.usefixtures("without_nvrtc")
def test_a_split_needs_no_accelerate(monkeypatch):
    assert copies_on_a_card(with_vjp(split), QKV) == []
    monkeypatch.setattr(joint, "may_join", lambda _: False)
    assert copies_on_a_card(with_vjp(split), QKV) != []


def interleaved(x):
    return attend(*jnp.split(heads_of(x, 48), 3, -1))


def transposed_by_a_broadcast(x):
    """It has as many tokens as a slice has features, so its shape does not show the exchange."""
    parts = jnp.split(x[0, :32], 3, -1)
    return attend(*(heads_of(jax.lax.broadcast_in_dim(y, (1, 32, 32), (2, 1))) for y in parts))


OTHERS = {
    "transposed by a broadcast": transposed_by_a_broadcast,
    "with a part left over": lambda x: attend(*map(heads_of, jnp.split(x, 6, -1)[:3])),
    "overlapping": lambda x: attend(*(heads_of(x[..., i : i + 64]) for i in (0, 32, 32))),
    "with gaps": lambda x: attend(*(heads_of(x)[:, :, i::3] for i in range(3))),
    "along the tokens": lambda x: attend(*jnp.split(heads_of(x).reshape(2, 384, 2, 16), 3, 1)),
    "within each head": interleaved,
}


@needs_cuda_tools
@pytest.mark.usefixtures("without_nvrtc")
@pytest.mark.parametrize("form", OTHERS)
def test_other_slices_are_left_to_xla(form):
    text = lower_for_hopper(OTHERS[form], spec(*QKV))
    assert "gpumem" in text
    assert "concatenate" not in text


@needs_cuda_tools
@pytest.mark.usefixtures("without_nvrtc")
@pytest.mark.parametrize("is_manual", [False, True])
def test_a_mesh_keeps_the_callers_steps_outside_shard_map(is_manual):
    """An Auto mesh shows only at the lowering."""
    mesh, step = jax.sharding.Mesh(absent_cards(9, 2), "x"), with_vjp(indexed)
    if is_manual:
        step = jax.shard_map(step, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    step = jax.jit(gm.accelerate(step), in_shardings=jax.NamedSharding(mesh, jax.P("x")))
    with gm.options(arch="sm_90a"):
        text = step.lower(spec(*QKV)).as_text()
    assert ("concatenate" in text) == is_manual


def gradient(x, cotangent):
    return jax.vjp(indexed, x)[1](cotangent)[0]


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: lambda x, g: jax.vmap(f, (None, 1))(x, jnp.stack([g, 2 * g], 1)),
        lambda f: lambda *xs: jax.jvp(f, xs, xs),
        lambda f: lambda x, g: jax.linear_transpose(functools.partial(f, x), g)(x),
    ],
    ids=["jit", "vmap", "jvp", "transpose"],
)
def test_transformations_after_accelerate(transform):
    arrays = normal(1, 5, 48), normal(1, 5, 1, 16, seed=1)
    assert "gpumem_sum_of_pads" in str(jax.make_jaxpr(gm.accelerate(gradient))(*arrays))
    found, expected = (jax.jit(transform(f))(*arrays) for f in (gm.accelerate(gradient), gradient))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(("fill", "starts"), [(1.0, (0, 1, 2)), (0.0, (0, 0, 2))])
def test_other_sums_of_pads_are_no_concatenation(fill, starts):
    def padded(q, k, v):
        gradients = jax.vjp(attend, q, k, v)[1](q)
        paddings = ([(0, 0, 0), (0, 0, 0), (i, 2 - i, 0), (0, 0, 0)] for i in starts)
        pads = (lax.pad(x, fill, y) for x, y in zip(gradients, paddings, strict=True))
        return functools.reduce(jax.interpreters.ad.add_jaxvals, pads)

    arrays = [normal(1, 5, 1, 16, seed=i) for i in range(3)]
    assert_same(jax.jit(gm.accelerate(padded))(*arrays), jax.jit(padded)(*arrays))


def of_size(size):
    return functools.partial(grouped, size=size)


def decoding(x):
    return grouped(x, gm.dot_product_attention, 80)


SIMULATED_TOO = {
    "72 features": (with_gradients(of_size(72)), (2, 70, 4 * 72)),
    "packed heads": (decoding, (2, 5, 5 * 80)),
}
# The simulator takes too long over these.
ON_THE_CARD = {
    "three launches": (with_gradients(of_size(136)), (1, 70, 3 * 136)),
    "keys with values": (with_gradients(keys_with_values), (2, 9, 4, 16), (2, 300, 4, 16)),
    "heads first": (with_gradients(queries_with_values), (2, 3, 70, 16), (2, 1, 70, 16)),
    "many tiles": (with_gradients(indexed), (4, 1024, 3 * 12 * 16)),
}


@needs_cuda_tools
@pytest.mark.slow
@pytest.mark.usefixtures("place")
@pytest.mark.parametrize(
    "case", [*SIMULATED_TOO, *(pytest.param(x, marks=pytest.mark.gpu) for x in ON_THE_CARD)]
)
def test_the_bits_are_those_of_copies(case, monkeypatch):
    function, *shapes = (SIMULATED_TOO | ON_THE_CARD)[case]
    arrays = [normal(*x, dtype=BF16, seed=i) for i, x in enumerate(shapes)]
    found = jax.jit(gm.accelerate(function))(*arrays)
    monkeypatch.setattr(joint, "may_join", lambda _: False)
    assert_same(found, jax.jit(lambda *xs: function(*xs))(*arrays))
    assert all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves(found))

"""The benchmark's and the self-test's attention."""

import functools
import json
import sys
import types

import jax
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem._ops.attention.cases import benchmark, selftest
from jax_gpumem.bench import _contenders, _measure
from jax_gpumem.bench.__main__ import main
from jax_gpumem.bench._families import parse
from tests.helpers import on_cpu

pytestmark = pytest.mark.slow


@pytest.fixture
def small(monkeypatch):
    """JAX's generator would take longer to compile than all that is tested."""
    random = np.random.default_rng(0)

    def normal(key, shape, dtype):
        return jax.numpy.asarray(random.standard_normal(shape).astype(dtype))

    monkeypatch.setattr(benchmark, "normal", normal)
    monkeypatch.setattr(benchmark._AttentionCase, "set_count", 2)


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize(
    "name", ["attention fwd+bwd 2x9 4/2 8 window 3", "cached 3x12 4/2 8 pages 4"]
)
def test_a_case_agrees_with_its_reference(name):
    case = parse(name)
    inputs = on_cpu(case.draw_inputs, jax.random.key(0))
    inputs = [x if x.dtype == np.int32 else x.astype(np.float32) for x in inputs]
    contenders = case.reference, case.xla, functools.partial(case.ours, "xla")
    expected, *others = on_cpu(lambda *xs: [f(*xs) for f in contenders], *inputs)
    for found in others:
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)
    assert str(case) == name


def test_a_row_counts_only_the_work_that_its_mask_leaves():
    assert parse("attention fwd 1x8 1/1 1").flops == 4 * 64
    assert parse("attention fwd 1x8 1/1 1 causal").flops == 4 * 32
    assert parse("attention fwd+bwd 1x8 1/1 1 window 2").flops == 14 * 14
    cached = parse("cached 4x100 2/1 8")
    assert 50 <= cached.lengths.min() < cached.lengths.max() <= 100
    assert cached.bytes_moved == 16 * (2 * cached.lengths.sum() + 2 * 4 * 2)


@pytest.mark.usefixtures("small")
def test_xla_without_room_is_timed_only_for_want_of_another_peer(monkeypatch):
    def attend(*arrays, implementation, **keywords):
        return jax.nn.dot_product_attention(*arrays, **keywords)

    monkeypatch.setitem(sys.modules, "tokamax", types.SimpleNamespace(dot_product_attention=attend))
    monkeypatch.setattr(benchmark, "_MOST_SCORES_IN_XLA", 1)
    programs = _measure.Programs(parse("attention fwd 1x8 2/1 8 causal"), "xla")
    for peers, timed in (["xla", "tokamax"], "tokamax"), (["xla"], "xla"):
        row = _measure.measure("f", programs, peers, rounds=1, window_seconds=0.001)
        assert set(row.windows) == {"ours", timed}


@pytest.mark.gpu
def test_a_row_keeps_all_its_peers(tmp_path):
    file = tmp_path / "out.json"
    peers = [x for x in _contenders.installed_peers() if x in ("xla", "cudnn", "torch")]
    case = "attention fwd+bwd 8x1024 16/4 128 causal"
    main(["--case", case, "--window", "0.01", "--json", str(file), "--peers", *peers])
    (row,) = json.loads(file.read_text())["rows"]
    assert (row["seconds"].keys(), row["excluded"]) == ({"ours", *peers}, {})


@pytest.mark.parametrize(
    "check", [lambda: selftest._causal(64, 37), lambda: selftest._decoding(128)]
)
def test_the_self_test_expects_exactly_what_xla_gives(check):
    with gm.options(implementation="xla"):
        for _, found, expected in check():
            assert expected.any()
            np.testing.assert_array_equal(
                np.float32(found), np.float32(expected.astype(found.dtype))
            )

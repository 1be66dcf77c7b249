"""Thin products of the same rows, which `accelerate` runs in one launch."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import checkify

import jax_gpumem as gm
from jax_gpumem._gemm import thin_planner
from jax_gpumem._ops.dense.siblings import rewrite
from tests.accelerate.checks import compare, decisions, gradient, mapped, ours
from tests.cuda_tools import disassembled
from tests.gemm.conftest import place  # noqa: F401 (a fixture)
from tests.gemm.test_values import config
from tests.helpers import BF16, F16, assert_same, integers, needs_cuda_tools, on_cpu, spec
from tests.test_compiled_programs import compiled

WEIGHTS = spec(4096, 4096), spec(4096, 1024), spec(4096, 1024)
SMALL = integers((4, 16)), *(integers((16, n), seed=n) for n in (8, 16, 24))


def project(x, *weights):
    return [x @ w for w in weights]


def transposed(x, *weights):
    return [x @ w.T for w in weights]


def from_the_left(x, *weights):
    return [jnp.einsum("nk,mk->mn", w, x) for w in weights]


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(rewrite, "FEWEST_WEIGHTS", 0)


@needs_cuda_tools
@pytest.mark.usefixtures("any_size", "place")
@pytest.mark.parametrize(
    ("function", "rows", "widths", "tiling", "dtype"),
    [
        (project, 3, (136, 8, 64), config(16, 64, cluster_k=2), BF16),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in [
                (project, 1, (72, 200), None, BF16),
                (transposed, 32, (131, 64, 39, 70), config(32, 128), F16),
                (from_the_left, 40, (72, 136), config(64, 64, cluster_k=3), BF16),
            ]
        ),
    ],
)
def test_the_kernel(function, rows, widths, tiling, dtype, monkeypatch):
    if tiling:
        monkeypatch.setattr(thin_planner, "choose_config", lambda *_: tiling)
    shapes = ((200, n) if function is project else (n, 200) for n in widths)
    arguments = [integers(x, dtype, seed) for seed, x in enumerate([(rows, 200), *shapes])]
    (entry,) = gm.explain(fast := gm.accelerate(function), *arguments)
    assert (entry.op, entry.implementation) == ("sibling_products", "cuda")
    assert_same(jax.jit(fast)(*arguments), on_cpu(function, *arguments))


@needs_cuda_tools
@pytest.mark.parametrize("rows", [1, pytest.param(32, marks=pytest.mark.slow)])
def test_a_decoder_s_projections_are_one_launch_that_spills_nothing(rows, built, tmp_path):
    program = compiled(gm.accelerate(project), spec(rows, 1, 4096), *WEIGHTS)
    assert program.as_text().count("custom_call_target=") == 1
    assert program.memory_analysis().temp_size_in_bytes < 1024
    (kernel,) = built
    assert "HGMMA" in disassembled(kernel.cubin, tmp_path).sass


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        pytest.param(project, 512, id="many rows"),
        pytest.param(lambda x, q, k, v: (x @ k, (x + 1) @ v), 8, id="other rows"),
        pytest.param(lambda x, q, k, v: project(x, k[:, :64], v[:, :64]), 8, id="small"),
        pytest.param(
            lambda x, q, k, v: x @ jnp.sort(k * (x @ v)[0]), 8, id="one's weights need the other"
        ),
        pytest.param(lambda x, *ws: [gm.matmul(x, w) for w in ws], 8, id="the caller's own ops"),
    ],
)
def test_what_is_left_apart(function, rows):
    assert "siblings" not in ours(gm.accelerate(function), spec(rows, 4096), *WEIGHTS)


@needs_cuda_tools
def test_each_product_makes_its_own_choice_where_one_launch_cannot_serve():
    def function(x, q, k, v):
        return x @ q.T, x @ k

    arguments = spec(8, 4096), *WEIGHTS
    assert ours(gm.accelerate(function), *arguments) == {"siblings": 1}
    found = decisions(function, *arguments)
    assert [(x.op, x.implementation) for x in found] == [
        ("dot_general", "cuda"),
        ("dot_general", "xla"),
    ]


def test_a_skipped_kind_or_scope_is_left_apart():
    def function(x, q, k, v):
        with jax.named_scope("query"):
            query = x @ q
        return query, *project(x, k, v)

    def count(fn):
        return ours(fn, spec(8, 4096), *WEIGHTS)

    assert count(gm.accelerate(function)) == {"siblings": 1}
    assert count(gm.accelerate(function, skip="sibling_products")) == {"dot": 3}
    assert count(gm.accelerate(function, skip_scopes="query")) == {"siblings": 1}


def _linear_in_one(fn):
    def function(x, q, k, v):
        known, linear = jax.vjp(lambda k: fn(x, q, k, v), k)
        return linear(known), jax.linear_transpose(lambda x: fn(x, q, k, v), x)(known)

    return function


TRANSFORMATIONS = {
    "grad": gradient,
    "remat": lambda fn: gradient(jax.checkpoint(fn, policy=gm.dots_saveable)),
    "transposition": _linear_in_one,
    "vmap of the rows": mapped((1, None, None, None)),
    "vmap of one weight": mapped((None, None, 2, None)),
    "an unused result": lambda fn: lambda *xs: jax.jit(fn)(*xs)[1],
    "checkify": lambda fn: lambda *xs: checkify.checkify(fn, checkify.float_checks)(*xs)[1],
}


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("under", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_later_transformations(under):
    assert ours(gm.accelerate(project), *SMALL) == {"siblings": 1}
    compare(project, *SMALL, under=under, tolerance=2e-2)


@pytest.mark.usefixtures("any_size")
def test_a_tangent_s_product_beside_the_value_s_can_be_transposed():
    x, w, tangent = *SMALL[:2], SMALL[1] + 1

    def under(fn):
        return lambda x, w, t: jax.linear_transpose(lambda t: _product(*fn(x, w, t)), t)(x @ w)

    def _product(value, slope):
        return jnp.sign(value) * slope

    compare(project, x, w, tangent, under=under, tolerance=2e-2)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh(axis_type):
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])):
        compare(project, SMALL[0], *jax.device_put(SMALL[1:], jax.P(None, "x")))

"""What `accelerate` makes of norms. XLA runs the formulas here, and test_kernel.py the kernel."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType, Mesh, NamedSharding

import jax_gpumem as gm
from jax_gpumem._core.op import OPS as OPS_BY_PRIMITIVE
from jax_gpumem._ops.rows import rewrite
from jax_gpumem._ops.rows.cases import norms
from jax_gpumem._ops.rows.formula import Role
from jax_gpumem._ops.rows.primitive import read_by_kernel, rows_p
from jax_gpumem._ops.rows.rewrite.regions import RegionFinder
from tests.accelerate.checks import compare, decisions, ours
from tests.contract.checks import check
from tests.contract.op import LINEAR, SMOOTH, Op, signs
from tests.contract.transformations import TRANSFORMATIONS
from tests.helpers import BF16, F32, absent_cards, needs_cuda_tools, spec
from tests.rows.programs import NORMS, inputs, layer, random_program
from tests.sharding.stand_in import stand_in_for_kernels
from tests.sharding.sweep import traffic_of
from tests.test_compiled_programs import assert_only_launches, compiled

RMS = NORMS["flax's RMSNorm"]
MATRIX, VECTOR = jax.ShapeDtypeStruct((4, 1024, 1024), BF16), jax.ShapeDtypeStruct((1024,), F32)


@pytest.fixture
def any_size(monkeypatch):
    """XLA then runs each formula in its kernel's place, and not the caller's own steps."""

    def run_formula(*arguments, formula, request):
        return formula(*read_by_kernel(arguments, formula))

    monkeypatch.setattr(OPS_BY_PRIMITIVE[rows_p], "reference", run_formula)
    monkeypatch.setattr(rewrite, "FEWEST_ELEMENTS", 0)
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@needs_cuda_tools
@pytest.mark.parametrize("name", NORMS)
def test_each_pass_of_a_norm_is_one_kernel_that_leaves_xla_no_matrix(name):
    step, arguments = layer(NORMS[name]), (MATRIX, MATRIX, VECTOR, VECTOR)
    assert [x.implementation for x in decisions(step, *arguments)] == ["cuda"] * 2
    traced = jax.jit(gm.accelerate(step)).trace(*arguments)
    kernels = [x.params["formula"] for x in traced.jaxpr.eqns if x.primitive is rows_p]
    matrices = [(x.operands.count(Role.MATRIX), x.results.count(Role.MATRIX)) for x in kernels]
    assert matrices == [(2, 2), (3, 1)]
    card = NamedSharding(Mesh(absent_cards(9, 1), "x"), jax.P())
    on_card = [x.update(sharding=card) for x in arguments]
    with gm.options(arch="sm_90a"):
        text = traffic_of(jax.jit(gm.accelerate(step)), *on_card).text
    assert not re.search(r"\[4,1024,1024\]\S* (add|convert|multiply|subtract)\(", text)


def test_an_inner_accelerate_s_kernels_are_not_made_again():
    assert ours(gm.accelerate(gm.accelerate(RMS)), MATRIX, VECTOR) == {"rows": 1}


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, scale: jax.nn.softmax(x * scale), id="XLA's softmax is one pass"),
        pytest.param(lambda x, scale: (x * scale).sum(-1), id="nothing follows the sum"),
        pytest.param(lambda x, scale: RMS(x[:, :100], scale), id="small"),
        pytest.param(lambda x, scale: RMS(x[..., :1020], scale[:1020]), id="unaligned"),
        pytest.param(lambda x, scale: RMS(x[:, ::-1], scale), id="the operand is not stored"),
        pytest.param(lambda x, scale: RMS(x.mT, scale), id="the operand is transposed"),
        pytest.param(lambda x, scale: RMS(x, scale)[:, ::-1], id="the result need not be stored"),
        pytest.param(lambda x, scale: RMS(jnp.sin(x), scale), id="slow arithmetic"),
    ],
)
def test_what_would_not_gain_is_left_alone(function):
    assert ours(gm.accelerate(function), MATRIX, VECTOR) == {}


def _gemma(x, scale):
    return norms.norm("rms", x, 1 + scale.astype(F32), None)


@needs_cuda_tools
@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(1, 1, 4096), (1, 4096), (32, 1, 4096)], ids=str)
@pytest.mark.parametrize("function", [RMS, _gemma], ids=["flax", "gemma"])
def test_a_norm_of_a_few_rows_is_one_launch_with_the_work_on_its_scale(function, shape):
    assert_only_launches(compiled(gm.accelerate(function), spec(*shape), spec(4096)), 1)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, scale: RMS(x, scale[::-1]), id="XLA would prepare the scale"),
        pytest.param(lambda x, scale: RMS(x, scale)[::-1], id="the result need not be stored"),
        pytest.param(lambda x, s: (y := RMS(x, s), y.sum(0)), id="XLA would add up the parts"),
    ],
)
def test_a_few_rows_are_left_alone_unless_a_launch_is_saved(function):
    assert ours(gm.accelerate(function), spec(8, 4096), spec(4096)) == {}


@pytest.mark.usefixtures("any_size")
def test_a_broadcast_that_transposes_is_no_view():
    def function(x, scale):
        return RMS(x + lax.broadcast_in_dim(x[0], x.shape, (2, 1, 3)), scale)

    x, _, scale, _ = inputs(1, 4, 4, 16, dtype=F32)
    compare(function, x, scale, tolerance=0.01)


@pytest.mark.usefixtures("any_size")
def test_a_sum_over_a_few_rows_is_no_work_on_a_vector():
    x, _, scale, _ = inputs(4, 2048, dtype=F32)
    assert "rows" in compare(lambda x, scale: RMS(x - x.mean(0), scale), x, scale, tolerance=0.01)


@pytest.mark.sweep
@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("shape", [(8, 8), (2, 3, 16)], ids=str)
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 20), marks=pytest.mark.slow)])
def test_random_programs_and_their_gradients_equal_the_plain_ones(shape, seeds, monkeypatch):
    monkeypatch.setattr(RegionFinder, "saves_a_pass", lambda *_: True)
    found = [
        compare(random_program(seed, shape), *inputs(*shape, dtype=F32), tolerance=1e-4)
        for seed in seeds
    ]
    assert sum("rows" in x for x in found) > len(found) / 2


@pytest.mark.usefixtures("any_size")
def test_a_guarded_value_is_never_computed_twice():
    """XLA's `x * r` could pass the guard where the kernel's would not."""

    def function(x, scale):
        unit = x * lax.rsqrt((x * x).sum(-1, keepdims=True))
        return jnp.where(unit <= 1, unit, 0), jnp.flip(jnp.sqrt(1 - unit))

    x, _, scale, _ = inputs(4, 8, dtype=F32)
    assert compare(function, x, scale) == {}
    assert compare(lambda *xs: function(*xs)[0], x, scale) == {"rows": 1}


@pytest.mark.usefixtures("any_size")
def test_checkify_reports_the_same_error():
    def function(x):
        return x / jnp.sqrt(x.sum(-1, keepdims=True))

    x = -jnp.ones((4, 8))
    assert ours(gm.accelerate(function), x) == {"rows": 1}
    errors = (
        checkify.checkify(f, checkify.all_checks) for f in (function, gm.accelerate(function))
    )
    plain, fast = (jax.jit(f)(x)[0].get() for f in errors)
    assert fast == plain is not None


def _centred(x):
    return 8 * x - x.sum(-1, keepdims=True)


def _op(function, arguments, transformations):
    call = functools.partial(norms.accelerated, function)
    return Op("", arguments, call, function, transformations)


OPS = {
    "exact": _op(norms.exact, signs((2, 3, 8), (2, 3, 8), (8,), dtype=F32), SMOOTH),
    "linear": _op(
        _centred, signs((3, 8), dtype=F32), {*LINEAR} - {*SMOOTH} | {"vmap of each input"}
    ),
}


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    ("name", "transformation"),
    [
        pytest.param(name, x, marks=[pytest.mark.slow] * (x != "grad"))
        for name, op in OPS.items()
        for x in sorted(op.transformations)
    ],
)
def test_later_transformations(name, transformation):
    op = OPS[name]
    assert ours(functools.partial(op.call, implementation=None), *op.inputs) == {"rows": 1}
    check(op, TRANSFORMATIONS[transformation], None, jax.devices("cpu")[:2])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_each_device_runs_its_own_rows(axis_type, monkeypatch):
    launched = stand_in_for_kernels(monkeypatch)
    monkeypatch.setattr(rewrite, "FEWEST_ELEMENTS", 0)
    step, (x, y, *vectors) = layer(RMS), inputs(4, 6, 16, dtype=F32)
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        assert compare(step, *jax.device_put([x, y], jax.P("x", "y")), *vectors) == {"rows": 2}
    assert [shapes[0] for shapes in launched] == [(2, 3, 16)] * 2


@pytest.mark.usefixtures("any_size")
def test_an_unreduced_sum_stays_outside():
    def function(x, scale):
        y = RMS(x, scale)
        return y, jax.reshard(
            lax.reduce_sum(y, (0, 1), out_sharding=jax.P(unreduced={"x"})), jax.P()
        )

    x, _, scale, _ = inputs(4, 6, 16, dtype=F32)
    with jax.set_mesh(
        jax.make_mesh((4,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    ):
        assert compare(function, jax.device_put(x, jax.P("x")), scale) == {"rows": 1}

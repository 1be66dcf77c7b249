"""What the data-movement ops do under transformations, beyond the contract that all ops share."""

import functools

import jax
import numpy as np
import pytest

import jax_gpumem as gm
from tests.contract import checks
from tests.contract.families import movement
from tests.contract.families.movement import PICKS, TABLE, UPDATES
from tests.contract.ops import OPS
from tests.contract.transformations import TRANSFORMATIONS, everything, grad, stacked, vmap
from tests.helpers import F32, assert_same, launches_in, lower_for_hopper
from tests.movement.data import reduced_at

each_op = pytest.mark.parametrize("op", movement.OPS, ids=lambda op: op.name)


def batched(p, count=3):
    return vmap(p, everything(p), count=count)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["copy", "transpose"])
@pytest.mark.parametrize("name", ["grad", "jvp", "second order", "hessian", "checkpoint in scan"])
def test_batched_derivatives_on_pallas(op, name):
    text = checks.check(OPS[op], lambda p: batched(TRANSFORMATIONS[name](p)), "pallas")
    assert "@mosaic_gpu" in text


# The positions of the inputs that the inner vmap maps. The indices are the second.
INNER = {"all": (0, 1, 2), "the floats": (0, 2), "the indices": (1,)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "inner"),
    [
        pytest.param(op, inner, id=f"{op.name}-{name}")
        for op in movement.OPS
        for name, inner in INNER.items()
        if name == "all" or len(op.inputs) > 1
    ],
)
def test_gradient_of_nested_vmaps(implementation, op, inner):
    checks.check(op, lambda p: grad(batched(vmap(p, inner, count=3), 2)), implementation)
    checks.check(op, lambda p: vmap(vmap(p, inner, count=3), INNER["the floats"]), implementation)


@pytest.mark.parametrize("op", ["and", "or", "xor"])
def test_bitwise_reductions_under_vmap_and_beside_a_gradient(implementation, op):
    tables, indices, rows = (stacked(x.astype(np.int32), count=3) for x in (TABLE, PICKS, UPDATES))
    f = jax.vmap(functools.partial(gm.scatter_reduce, op=op, implementation=implementation))
    expected = np.stack([reduced_at(*args, op) for args in zip(tables, indices, rows, strict=True)])
    loss = jax.grad(lambda w, x: (w * f(x, indices, rows)).sum(), (0, 1), allow_int=True)
    assert_same(loss(np.ones(tables.shape, F32), tables)[0], expected.astype(F32))


def batch_of_gradients(p):
    return batched(grad(p), 4)


@pytest.mark.slow
@each_op
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("batch_spec", [jax.P(), jax.P("d")], ids=str)
def test_a_batch_on_a_mesh(op, kind, batch_spec):
    mesh = jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])
    program = checks.program_of(op, batch_of_gradients, None)
    with jax.set_mesh(mesh):
        found = jax.jit(program.function)(*jax.device_put(program.inputs, batch_spec))
    checks.assert_close(found, checks.expected(op, batch_of_gradients), op.tolerance)


@each_op
def test_a_named_kernel_runs_the_gradient_too(op):
    program = checks.program_of(op, grad, "cuda")
    text = lower_for_hopper(program.function, *program.inputs)
    assert launches_in(text) >= 2
    assert not [x for x in ("gather", "scatter", "transpose") if f"stablehlo.{x}" in text]

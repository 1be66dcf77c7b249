"""A user's kernel under JAX's transformations: lowered everywhere, and run where there is a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_gpumem as gm
from tests.contract import checks
from tests.contract.op import Op
from tests.contract.transformations import TRANSFORMATIONS
from tests.helpers import (
    F32,
    assert_same,
    integers,
    launches_in,
    lower_for_hopper,
    needs_cuda_tools,
    on_cpu,
)
from tests.simulator.in_jax import HAS_NO_GPU

pytestmark = needs_cuda_tools

SOURCE = """
__global__ void multiply(const float* x, const float* y, float* out, int n, float factor) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = factor * x[i] * y[i];
}

__global__ void add_in_place(float* x, const float* amount) { x[threadIdx.x] += *amount; }
"""


@jax.custom_vjp
def multiply(x, y):
    kernel = gm.cuda_kernel(SOURCE, "multiply", out_shape=x, grid=-(-x.size // 64), block=64)
    return kernel(x, y, x.size, 2)


multiply.defvjp(
    lambda x, y: (multiply(x, y), (x, y)),
    lambda saved, g: (multiply(g, saved[1]), multiply(g, saved[0])),
)


def add(x, amount):
    kernel = gm.cuda_kernel(
        SOURCE, "add_in_place", out_shape=x, grid=1, block=x.size, aliases={0: 0}
    )
    return kernel(x, amount)


X, Y = (integers((4, 3, 37), F32, seed) for seed in range(2))
MULTIPLY = Op(
    "cuda_kernel",
    (X, Y),
    lambda x, y, implementation: multiply(x, y),
    lambda x, y: 2 * x * y,
    (
        *("jit", "grad", "scan", "checkpoint", "shard_map of all inputs"),
        *("vmap of each input", "vmap of all inputs", "nested vmap", "grad of vmap"),
    ),
)
each_transformation = pytest.mark.parametrize("name", MULTIPLY.transformations)


@each_transformation
def test_it_lowers_to_launches(name):
    program = checks.program_of(MULTIPLY, TRANSFORMATIONS[name], "cuda", jax.devices()[:2])
    assert launches_in(lower_for_hopper(program.function, *program.inputs)) >= 1


@pytest.fixture
def on_any_machine():
    with gm.options(interpret=HAS_NO_GPU):
        yield


@each_transformation
def test_values(on_any_machine, name):
    if HAS_NO_GPU and name == "export":
        pytest.skip("the simulator is a host callback, which JAX cannot export")
    checks.check(MULTIPLY, TRANSFORMATIONS[name], "cuda")


def test_eager_calls_and_aliasing_leave_the_argument_alone(on_any_machine):
    x = jnp.asarray(X)
    assert_same(multiply(x, Y), 2 * X * Y)
    assert_same(multiply(x[:0], Y[:0]), X[:0])
    assert_same((add(x, 2.0), jax.jit(add)(x, 3.0), x), (X + 2, X + 3, X))
    amounts = np.arange(3, dtype=np.float32)
    assert_same(
        jax.vmap(add, (None, 0))(x, amounts), on_cpu(jax.vmap(jnp.add, (None, 0)), X, amounts)
    )


def test_a_result_varies_with_the_operands_under_shard_map():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "d")
    f = jax.shard_map(add, mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
    with pytest.raises(ValueError, match="require replication which can't be statically inferred"):
        jax.eval_shape(f, X, Y)


def test_explicit_meshes_gather_the_operands():
    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices("cpu")[:2])):
        x = jax.device_put(X, P("d"))
        assert jax.eval_shape(multiply, x, x).sharding.is_fully_replicated
        assert launches_in(lower_for_hopper(multiply, x, x)) == 1


def test_export_and_explain():
    with gm.options(arch="sm_90a"):
        exported = jax.export.export(
            jax.jit(multiply), platforms=["cuda"], disabled_checks=gm.EXPORT_DISABLED_CHECKS
        )(X, Y)
        (entry,) = gm.explain(multiply, X, Y)
    assert launches_in(jax.export.deserialize(exported.serialize()).mlir_module()) == 1
    assert (entry.op, entry.implementation) == ("cuda_kernel multiply", "cuda")


def test_no_derivative_and_no_gpu_are_errors_with_a_way_out():
    with pytest.raises(TypeError, match=r"add_in_place has no derivative; .* jax.custom_vjp"):
        jax.eval_shape(jax.grad(lambda *xs: add(*xs).sum(), (0, 1)), X, 1.0)
    with pytest.raises(gm.UnsupportedError, match="multiply cannot run: the platform is cpu"):
        on_cpu(multiply, X, Y)

    def portable(x, y):
        return jax.lax.platform_dependent(x, y, cuda=multiply, default=lambda x, y: 2 * x * y)

    assert_same(on_cpu(portable, X, Y), 2 * X * Y)

"""Each transformation of our product equals the same transformation of jnp.matmul."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_gpumem as gm
from tests.helpers import (
    BF16,
    F32,
    assert_same,
    integers,
    launches_in,
    lower_for_hopper,
    needs_cuda_tools,
    on_cpu,
)


def loss(mm):
    def weighted_sum(a, b):
        out = mm(a, b)
        return (out * integers(out.shape, out.dtype, seed=9, bound=1)).astype(F32).sum()

    return weighted_sum


def gradients(mm):
    return jax.grad(loss(mm), (0, 1))


def gradient_of_gradient(mm):
    return jax.grad(lambda a, b: (gradients(mm)(a, b)[0] * a).astype(F32).sum(), (0, 1))


def scanned(mm):
    return lambda x, layers: lax.scan(lambda x, w: (jnp.clip(mm(x, w), -1, 1), x), x, layers)[0]


def in_float32(mm):
    return functools.partial(mm, preferred_element_type=F32)


PLAIN = ((24, 16), (16, 40))
# By name: a function of the product, and its operands' shapes.
TRANSFORMS = {
    "jvp": (lambda mm: lambda a, b: jax.jvp(mm, (a, b), (-a, jnp.abs(b))), PLAIN),
    "grad": (gradients, PLAIN),
    "grad unaligned": (gradients, ((9, 7), (7, 5))),
    "grad vector": (gradients, ((16,), (16, 40))),
    "grad broadcast": (gradients, ((2, 1, 8, 16), (3, 16, 8))),
    "grad transposed": (lambda mm: gradients(lambda a, b: mm(a.T, b.T)), ((16, 24), (40, 16))),
    "grad float32 result": (lambda mm: gradients(in_float32(mm)), PLAIN),
    "grad of grad": (gradient_of_gradient, PLAIN),
    "hessian": (lambda mm: jax.hessian(lambda a, b: loss(mm)(mm(a, b), a.T)), ((2, 3), (3, 3))),
    "linear_transpose": (
        lambda mm: lambda a, b: jax.linear_transpose(lambda a: mm(a, b), a)(a),
        ((24, 16), (16, 16)),
    ),
    "vmap both": (jax.vmap, ((3, 24, 16), (3, 16, 40))),
    "vmap left": (lambda mm: jax.vmap(mm, (1, None)), ((24, 3, 16), (16, 40))),
    "vmap right": (lambda mm: jax.vmap(mm, (None, 0)), ((24, 16), (3, 16, 40))),
    "vmap last axes": (lambda mm: jax.vmap(mm, 2, 1), ((24, 16, 3), (16, 40, 3))),
    "vmap neither": (
        lambda mm: lambda a, b: jax.vmap(lambda s: s * mm(a, b))(jnp.arange(2, dtype=a.dtype)),
        PLAIN,
    ),
    "vmap nested": (
        lambda mm: jax.vmap(jax.vmap(mm, (0, None)), (None, 0)),
        ((2, 24, 16), (3, 16, 40)),
    ),
    "vmap of grad": (lambda mm: jax.vmap(gradients(mm), (0, None)), ((3, 24, 16), (16, 40))),
    "grad of vmap": (lambda mm: gradients(jax.vmap(mm, (None, 0))), ((24, 16), (3, 16, 40))),
    "scan": (scanned, ((24, 16), (3, 16, 16))),
    "grad of scan": (lambda mm: gradients(scanned(mm)), ((8, 8), (2, 8, 8))),
    "grad of remat": (
        lambda mm: gradients(jax.checkpoint(lambda a, b: jnp.abs(mm(a, b)))),
        PLAIN,
    ),
    "cond": (
        lambda mm: lambda a, b: lax.cond(a[0, 0] > 0, mm, lambda a, b: -mm(a, b), a, b),
        PLAIN,
    ),
}
each_transform = pytest.mark.parametrize(
    ("transform", "shapes"), TRANSFORMS.values(), ids=TRANSFORMS
)


def operands(shapes, dtype=BF16):
    # So small that every intermediate is exact in bfloat16, wherever XLA rounds.
    return [integers(shape, dtype, seed, bound=1) for seed, shape in enumerate(shapes)]


@each_transform
@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_values(implementation, transform, shapes, jit):
    args = operands(shapes)
    ours = transform(functools.partial(gm.matmul, implementation=implementation))
    assert_same(jit(ours)(*map(jnp.asarray, args)), on_cpu(transform(jnp.matmul), *args))


@needs_cuda_tools
@each_transform
def test_every_product_lowers_to_the_named_kernel(transform, shapes):
    ours = transform(functools.partial(gm.matmul, implementation="cuda"))
    text = lower_for_hopper(ours, *operands(shapes))
    assert launches_in(text) > 0
    assert "dot_general" not in text


@pytest.mark.parametrize(
    "dtypes", [(F32, jnp.complex64), (jnp.complex64, jnp.complex64), (BF16, F32)]
)
def test_gradients_of_mixed_and_complex_operands(dtypes):
    a, b = integers((4, 3), dtypes[0], seed=1), integers((3, 5), dtypes[1], seed=2)
    b = b * np.complex64(1 + 2j) if np.iscomplexobj(b) else b

    def grads(mm):
        return jax.grad(lambda a, b: (mm(a, b) ** 2).real.sum(), (0, 1))

    assert_same(on_cpu(grads(gm.matmul), a, b), on_cpu(grads(jnp.matmul), a, b))

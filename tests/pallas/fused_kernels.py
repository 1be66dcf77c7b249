"""The fused kernels that `compile_kernels` compiles."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm
from jax_gpumem._core.contraction import Contraction
from jax_gpumem._epilogue.expression import OPERAND, PRODUCT, Expression, Node
from jax_gpumem._gemm.arrangement import SWIZZLE_ATOM, Stack, arrange
from jax_gpumem._gemm.fusion import Fusion
from jax_gpumem._ops.dense.pallas import gemm as _gemm
from jax_gpumem.pallas._target import current_card
from tests.helpers import BF16, F32, spec
from tests.pallas.operations import accepted

SIZE = 4096
SQUARE = spec(SIZE, SIZE)


def each_kind_of_operand():
    def epilogue(x, scalar, row, column, matrix):
        x = x * scalar + row
        return jax.nn.gelu(x) * column + matrix, x

    def fn(a, b, *operands):
        return gm.fused_matmul(a, b, epilogue, *operands)

    return fn, SQUARE, SQUARE, spec(dtype=F32), spec(SIZE), spec(SIZE, 1, dtype=jnp.int8), SQUARE


def every_operation(dtypes=("float32", "int32"), on_product=False):
    """The sum of all that `plan` accepts, which is more than one epilogue may hold.

    They are applied to a scalar, unless `on_product`, which takes up to half a minute a dtype.
    """
    float32, nodes = np.dtype(F32), []

    def add(op, dtype, *arguments, numbers=()):
        nodes.append(Node(op, dtype, arguments, numbers))
        return len(nodes) - 1

    total, scalar = (add(op, float32, numbers=(0,)) for op in (PRODUCT, OPERAND))
    source = total if on_product else scalar
    sources = source, add("add", float32, source, scalar), add("mul", float32, source, scalar)
    for operation in accepted(dtypes):
        types = enumerate(operation.dtypes)
        arguments = [add("convert_element_type", dtype, sources[i % 3]) for i, dtype in types]
        op, dtype, _, numbers = operation.node
        value = add(op, dtype, *arguments, numbers=numbers)
        total = add("add", float32, total, add("convert_element_type", float32, value))

    fusion = Fusion(Expression(tuple(nodes), (total,), 1), (Stack((), float32, False, ()),))
    sizes, bfloat16 = dict.fromkeys(range(3), SIZE), np.dtype(BF16)
    problem = arrange(Contraction((0, 2), (2, 1), (0, 1)), sizes, bfloat16, bfloat16, SWIZZLE_ATOM)

    def fn(*arrays):
        config = gm.GemmConfig(tile_n=64, cluster_m=1)
        config = _gemm.plan(problem, config, current_card(), False, fusion)
        return _gemm.gemm(problem, config, fusion, *arrays)

    return fn, SQUARE, SQUARE, spec(dtype=F32)

"""The table of ops. Their inputs are so small that each result is exact, however it rounds."""

import dataclasses
from collections.abc import Callable, Collection
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_gpumem as gm
from tests.contract.transformations import BASIC, DERIVATIVES, Program
from tests.fp8 import reference as fp8
from tests.fused import reference as fused
from tests.helpers import BF16, F32, integers
from tests.movement.data import indices_around
from tests.ragged import reference as ragged

SMOOTH = (*BASIC, *DERIVATIVES)
LINEAR = (*SMOOTH, "linear_transpose")


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    name: str
    inputs: tuple
    call: Callable
    """It takes the inputs, and `implementation` by keyword."""
    reference: Callable
    transformations: Collection[str] = SMOOTH
    implementations: tuple = ("xla", "cuda")
    """Add None if "xla" never binds the op's own primitive, as it does not for fused ops."""
    differentiable: tuple[int, ...] | None = None
    """The positions of the inputs that have derivatives, if not those of all the floats."""
    unit: int = 1
    """The size of the tangents and cotangents for which it is exact."""
    tolerance: float = 0
    replaces: str = "dot_general|ragged_dot|convolution"
    """A pattern for the operations of XLA's that must be absent where a kernel is named."""

    def program(self, function, devices):
        floats = [i for i, x in enumerate(self.inputs) if jnp.issubdtype(x.dtype, jnp.floating)]
        differentiable = floats if self.differentiable is None else self.differentiable
        return Program(function, self.inputs, tuple(differentiable), devices, self.unit)


def signs(*shapes, dtype=BF16):
    return tuple(integers(shape, dtype, seed, bound=1) for seed, shape in enumerate(shapes))


def both(ours, theirs, *arguments, **keywords):
    """A call and its reference, with the same further arguments."""
    return (
        lambda *xs, f=f, **named: f(*xs, *arguments, **keywords, **named) for f in (ours, theirs)
    )


def written(formula, theirs):
    """A call and its reference, from a function of `ops` and the inputs."""

    def call(*xs, implementation):
        with gm.options(implementation=implementation):
            return formula(gm, *xs)

    return call, partial(formula, theirs)


WITH_PALLAS = "xla", "cuda", "pallas"
FUSED = "xla", None, "cuda"
PLAIN = ((1,), (0,)), ((), ())


def matmul(name, *shapes, transformations=("grad", "eager grad"), **keywords):
    pair = both(gm.matmul, jnp.matmul, **keywords)
    return Op(name, signs(*shapes), *pair, transformations, WITH_PALLAS)


FOR_MATMUL = (*LINEAR, "cond", "vmap of no input", "vmap of grad", "nested vmap")
EAGER = [
    f"eager {x}" for x in FOR_MATMUL if x not in ("jit", "grad", "export") and "eager" not in x
]
DENSE = [
    matmul("matmul", (24, 16), (16, 40), transformations=(*FOR_MATMUL, *EAGER)),
    matmul("matmul, unaligned", (9, 7), (7, 5)),
    matmul("matmul of a vector", (16,), (16, 40)),
    matmul("matmul, broadcast", (2, 1, 8, 16), (3, 16, 8)),
    matmul("matmul to float32", (24, 16), (16, 40), preferred_element_type=F32),
    matmul("matmul, tiny", (2, 3), (3, 3), transformations=["hessian", "eager hessian"]),
    Op(
        "matmul of transposes",
        signs((16, 24), (40, 16)),
        *written(lambda ops, a, b: ops.matmul(a.T, b.T), jnp),
        ("grad", "eager grad"),
        WITH_PALLAS,
    ),
    Op(
        "dot_general",
        signs((16, 24), (40, 16)),
        *both(gm.dot_general, lax.dot_general, (((0,), (1,)), ((), ()))),
        LINEAR,
    ),
    Op(
        "einsum",
        signs((24, 16), (16, 40)),
        *(partial(ops.einsum, "mk,kn->nm") for ops in (gm, jnp)),
        LINEAR,
    ),
]


def fused_matmul(epilogue):
    return (
        lambda a, b, *operands, f=ops.fused_matmul, **named: f(a, b, epilogue, *operands, **named)
        for ops in (gm, fused)
    )


WITH_EPILOGUES = [
    Op(
        "fused_matmul",
        signs((16, 8), (8, 24), (24,), dtype=F32),
        *fused_matmul(lambda acc, bias: jax.nn.relu(acc + bias) * acc),
        implementations=FUSED,
    ),
    Op(
        "fused_matmul with silu",
        signs((6, 5), (5, 8), (6, 8), (8,), dtype=F32),
        *fused_matmul(lambda acc, residual, bias: jax.nn.silu(acc + bias) + residual),
        (*SMOOTH, "jacfwd of the last input", "vmap of grad"),
        implementations=(None,),
        tolerance=1e-4,
    ),
    Op(
        "gated_matmul",
        signs((16, 8), (8, 24), (8, 24), dtype=F32),
        *both(gm.gated_matmul, fused.gated_matmul, activation=jax.nn.relu),
        implementations=FUSED,
    ),
    Op(
        "gated_matmul with silu",
        signs((6, 5), (5, 8), (5, 8), dtype=F32),
        gm.gated_matmul,
        fused.gated_matmul,
        ("vmap of grad", "vmap of grad, over the other inputs"),
        implementations=(None,),
        tolerance=1e-4,
    ),
]

TOKENS, ROWS = 6, 20
SIZES = np.int32([7, 0, 11])
INDICES = np.int32([*np.arange(ROWS - 4) * 5 % TOKENS, -1, TOKENS, 0, 1])
WEIGHTS = 3, 8, 16
TRANSPOSED_WEIGHTS = lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), (0,), (0,))


def expert_layer(ops, x, w_gate, w_up, w_down, factor, sizes, indices):
    """Its second derivative reaches each form of ragged product, with each side indexed."""

    def activation(gate):
        return jax.nn.relu(gate) * factor[:, None]

    hidden = ops.gated_ragged_dot(
        x, w_gate, w_up, sizes, activation=activation, lhs_indices=indices
    )
    return ops.summed_ragged_dot(hidden, w_down, sizes, indices, TOKENS)


RAGGED = [
    Op(
        "ragged_dot",
        (*signs((ROWS, 8), WEIGHTS, dtype=F32), SIZES),
        gm.ragged_dot,
        ragged.by_masks,
        (*LINEAR, "vmap of grad"),
        WITH_PALLAS,
    ),
    Op(
        "ragged_dot_general",
        (*signs((ROWS, 16), WEIGHTS, dtype=F32), SIZES),
        partial(gm.ragged_dot_general, ragged_dot_dimension_numbers=TRANSPOSED_WEIGHTS),
        lambda x, w, sizes: ragged.by_masks(x, w.mT, sizes),
        LINEAR,
    ),
    Op(
        "summed_ragged_dot",
        (*signs((ROWS, 8), WEIGHTS, dtype=F32), SIZES, INDICES),
        *both(gm.summed_ragged_dot, ragged.summed_ragged_dot, TOKENS),
        LINEAR,
    ),
    Op(
        "fused_ragged_dot",
        (*signs((ROWS, 8), WEIGHTS, dtype=F32), SIZES),
        *both(gm.fused_ragged_dot, ragged.fused_ragged_dot, jnp.square),
        implementations=FUSED,
    ),
    Op(
        "gated_ragged_dot",
        (*signs((ROWS, 8), WEIGHTS, WEIGHTS, dtype=F32), SIZES),
        *both(gm.gated_ragged_dot, ragged.gated_ragged_dot, activation=jax.nn.relu),
        implementations=FUSED,
    ),
    Op(
        "an expert layer",
        (*signs((TOKENS, 8), WEIGHTS, WEIGHTS, (3, 16, 8), (ROWS,), dtype=F32), SIZES, INDICES),
        *written(expert_layer, ragged),
        ("jvp", "checkpoint", "second order", "vmap of the whole numbers", "shard_map"),
        (*FUSED, "pallas"),
    ),
]


def dequantized(values, scales):
    return values.astype(F32) * jnp.repeat(scales, values.shape[-1] // scales.shape[-1], -1)


def quantized_rows(x):
    scales = abs(x).max(-1, keepdims=True) * np.float32(1 / 448)
    return (x / scales).astype(fp8.E4M3), scales


(A, A_SCALES), (B, B_SCALES) = (
    fp8.operand((5, 256), fp8.STRIP),
    fp8.operand((8, 256), fp8.ROW, seed=1),
)
EXPERTS, EXPERTS_SCALES = fp8.operand((3, 8, 256), fp8.STRIP, seed=2)
# The largest fp8 value is 7 * 64, so scaling sevens to it is exact.
SEVENS = tuple(7 * x for x in signs((16, 32), (32, 16), dtype=F32))
FP8 = [
    Op(
        "quantize",
        (SEVENS[0] * 2 ** integers((16, 1), F32),),
        partial(gm.quantize, block_shape=fp8.ROW),
        quantized_rows,
        BASIC,
        differentiable=(),
    ),
    Op(
        "scaled_matmul",
        (A, B, A_SCALES, B_SCALES),
        gm.scaled_matmul,
        lambda a, b, a_scales, b_scales: dequantized(a, a_scales) @ dequantized(b, b_scales).T,
        BASIC,
        differentiable=(),
    ),
    Op(
        "scaled_ragged_dot",
        (A, EXPERTS, A_SCALES, EXPERTS_SCALES, np.int32([1, 0, 3])),
        gm.scaled_ragged_dot,
        lambda a, b, a_scales, b_scales, sizes: ragged.by_masks(
            dequantized(a, a_scales), dequantized(b, b_scales).mT, sizes
        ),
        BASIC,
        differentiable=(),
    ),
    Op(
        "fp8_dot_general",
        SEVENS,
        *both(gm.fp8_dot_general, lax.dot_general, PLAIN),
        (*SMOOTH, "second order under checkpoint"),
        unit=7,
    ),
]

CONVOLUTION = Op(
    "conv_general_dilated",
    signs((2, 5, 8), (2, 8, 8)),
    *both(
        gm.conv_general_dilated,
        lax.conv_general_dilated,
        (1,),
        "SAME",
        dimension_numbers=("NWC", "WIO", "NWC"),
    ),
    LINEAR,
)

TABLE, UPDATES = (integers((6, 4), F32, seed, bound=2) for seed in range(2))
PICKS = indices_around(6, (6,))
FOR_MOVES = (*SMOOTH, "hessian", "checkpoint in scan")
FOR_INDEXED = (*FOR_MOVES, "shard_map of the other inputs")
FOR_SCATTERS = (*FOR_INDEXED, "grad of the last input", "vmap of all inputs but one")
moves = partial(Op, replaces="gather|scatter")
MOVEMENT = [
    moves("copy", (TABLE,), gm.copy, jnp.copy, (*FOR_MOVES, "linear_transpose")),
    moves(
        "transpose",
        (TABLE.reshape(3, 2, 4),),
        *both(gm.transpose, jnp.transpose, (2, 0, 1)),
        (*FOR_MOVES, "linear_transpose"),
    ),
    moves("take", (TABLE, PICKS), *both(gm.take, jnp.take, 0, fill_value=5), FOR_INDEXED),
    moves(
        "take of columns",
        (TABLE, PICKS.reshape(2, 3)),
        *both(gm.take, jnp.take, 1, mode="wrap"),
        (*FOR_INDEXED, "linear_transpose"),
    ),
    moves(
        "segment_sum",
        (UPDATES, PICKS),
        *both(gm.segment_sum, jax.ops.segment_sum, 5),
        (*FOR_INDEXED, "linear_transpose"),
    ),
    moves(
        "scatter_reduce",
        (TABLE, PICKS, UPDATES),
        partial(gm.scatter_reduce, op="add"),
        lambda x, i, rows: x.at[i].add(rows),
        FOR_SCATTERS,
    ),
    moves(
        "scatter_reduce of maxima",
        (TABLE, PICKS % 6, UPDATES),
        partial(gm.scatter_reduce, op="max"),
        lambda x, i, rows: x.at[i].max(rows),
        FOR_SCATTERS,
        tolerance=1e-5,  # Three values that tie each get a third.
    ),
]

OPS = {op.name: op for op in (*DENSE, *WITH_EPILOGUES, *RAGGED, *FP8, CONVOLUTION, *MOVEMENT)}

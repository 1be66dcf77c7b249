"""Our products in the place of JAX's own, unless XLA gains by seeing their neighbours."""

import functools
import math

import jax

from jax_gpumem._accelerate import kinds
from jax_gpumem._accelerate.candidate import Candidate
from jax_gpumem._accelerate.program import Step
from jax_gpumem._contraction import Contraction
from jax_gpumem._convolution import Convolution
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm.arrangement import nominal
from jax_gpumem._ops.ragged_dot import general
from jax_gpumem._ops.reroute import DEFAULT_PRECISION
from jax_gpumem._ragged import Side
from jax_gpumem._rules.conv import convolve
from jax_gpumem._rules.dot import dot_p, transposed_sharding
from jax_gpumem._rules.product import Product

_NUMERICS = ("precision", "preferred_element_type")
# Writing an operand out and reading it back takes as long as multiplying it by this many rows.
_ROWS_WORTH_A_PASS = 512
# Up to this, storing the result takes longer than computing it.
_SHORT_K = 128


def dot(candidate: Candidate) -> list[Step]:
    step, request = candidate.step, candidate.request
    candidate.check_parameters("dimension_numbers", "out_sharding", *_NUMERICS)
    product, sharding = _product_of(step), step.params["out_sharding"]
    lhs, labels = product.lhs, product.contraction
    product.arranged(request.implementation or "cuda")
    if candidate.must_gain:
        _check_neighbours(candidate, product)

    # The kernel writes its result in any order of axes. XLA could not undo that afterwards.
    follower, result, lhs_shape = candidate.follower, None, lhs.shape
    if follower and follower.name == "transpose":
        axes, (result,) = follower.params["permutation"], follower.results
        labels = Contraction(labels.lhs, labels.rhs, tuple(labels.out[axis] for axis in axes))
        sharding = transposed_sharding(sharding, axes)
    elif follower and _only_regroups_rows(follower, labels):
        (result,) = follower.results
        lhs_shape = (*result.aval.shape[:-1], lhs.shape[-1])
        rows = range(2, 1 + len(lhs_shape))
        columns = tuple(int(x in labels.out) for x in labels.rhs)
        labels = Contraction((*rows, 0), columns, (*rows, 1))

    def function(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return dot_p.bind(
            *(lhs.reshape(lhs_shape), rhs),
            contraction=labels,
            precision=product.precision,
            preferred_element_type=step.params["preferred_element_type"],
            out_sharding=sharding,
            request=request,
        )

    return candidate.steps_of(function, result)


def ragged_dot(candidate: Candidate) -> list[Step]:
    params = candidate.step.params
    candidate.check_parameters("ragged_dot_dimension_numbers", *_NUMERICS)
    numerics = {name: params[name] for name in _NUMERICS}
    numerics["precision"] = numerics["precision"] or DEFAULT_PRECISION
    numbers = params["ragged_dot_dimension_numbers"]
    return candidate.steps_of(lambda *xs: general(candidate.request, xs, numbers, numerics, {}))


def convolution(candidate: Candidate) -> list[Step]:
    step, follower = candidate.step, candidate.follower
    geometry, (out,) = Convolution.of(step.params), step.results
    candidate.check_parameters(*vars(geometry), "out_sharding", *_NUMERICS)
    if candidate.must_gain and follower and follower.name == "add":
        raise Obstacle("cuDNN can add what follows within its own kernel")
    function = functools.partial(
        convolve,
        convolution=geometry,
        result=Side.OUT,
        shape=out.aval.shape,
        request=candidate.request,
        precision=step.params["precision"] or DEFAULT_PRECISION,
        preferred_element_type=step.params["preferred_element_type"],
        out_sharding=step.params["out_sharding"],
    )
    return candidate.steps_of(function)


def _product_of(step: Step) -> Product:
    lhs, rhs, out = (x.aval for x in (*step.arguments, *step.results))
    numbers, precision = step.params["dimension_numbers"], step.params["precision"]
    labels = Contraction.from_dimension_numbers(numbers, lhs.ndim, rhs.ndim)
    return Product(lhs, rhs, out, labels, precision or DEFAULT_PRECISION)


def _check_neighbours(candidate: Candidate, product: Product) -> None:
    """Where memory is the limit, XLA gains by fusing into its own product what ours must store."""
    step, storage, labels = candidate.step, candidate.storage, product.contraction
    sizes = labels.sizes(*(x.aval.shape for x in step.arguments))
    m, n, k = (
        math.prod(nominal(sizes[x]) for x in kind)
        for kind in (labels.lhs_free, labels.rhs_free, labels.contracted)
    )
    if storage.fp8.issuperset(step.arguments):
        raise Obstacle("the operands hold fp8 values, which XLA can multiply at twice the rate")
    larger, side = (step.arguments[0], "left") if m > n else (step.arguments[1], "right")
    if min(m, n) < _ROWS_WORTH_A_PASS:
        if storage.is_made_on_demand(larger):
            raise Obstacle(f"XLA can compute or slice the {side} operand as it multiplies")
        if larger.aval.dtype != product.operand_dtype and storage.is_written(larger):
            raise Obstacle(f"XLA can convert the {side} operand as it multiplies")
    last = result = step.results[0]
    while (user := storage.only_user(last)) and kinds.is_elementwise(user.equation):
        last = user.results[0]
    is_wider = last.aval.dtype.itemsize > result.aval.dtype.itemsize
    if k <= _SHORT_K and is_wider and storage.is_demanded(last):
        raise Obstacle(f"K is short, and XLA can write {last.aval.dtype} as it multiplies")


def _only_regroups_rows(step: Step, labels: Contraction) -> bool:
    """As in `(x.reshape(-1, k) @ w).reshape(batch, time, n)`, which hides the work after it."""
    before, after = step.arguments[0].aval, step.results[0].aval
    return (
        step.name == "reshape"
        and step.params["dimensions"] is None
        and not before.sharding.mesh.explicit_axes
        and (len(labels.rhs), len(labels.rhs_free), labels.contracted) == (2, 1, labels.lhs[-1:])
        and after.shape[-1:] == before.shape[-1:]
    )
